from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tasks.training.data.batch_order import BatchOrder
from tasks.training.data.datasets import Dataset
from tasks.training.data.shuffle import WINDOW_SHARDS, Shuffle


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=200).filter(any), st.integers(0, 99))
def test_every_epoch_visits_every_sample_once(sizes, epoch):
    total = sum(sizes)
    visited = Shuffle(sizes, seed=1)[range(epoch * total, (epoch + 1) * total)].tolist()
    assert sorted(visited) == [[shard, row] for shard, n in enumerate(sizes) for row in range(n)]


def test_a_position_does_not_depend_on_those_asked_before_it():
    sizes = [7] * 150
    positions = np.random.default_rng(0).permutation(5000)[:300]
    assert np.array_equal(Shuffle(sizes, 3)[positions], Shuffle(sizes, 3)[range(5000)][positions])


def test_seeds_and_epochs_have_orders_of_their_own():
    orders = [Shuffle([50], seed)[range(at, at + 50)] for seed, at in [(0, 0), (0, 50), (1, 0)]]
    assert len(np.unique(orders, axis=0)) == 3


def test_data_sorted_by_class_give_mixed_batches_from_few_shards():
    shards = Shuffle([100] * 1000, seed=0)[range(6000)][:, 0]
    assert len(set(shards)) <= WINDOW_SHARDS
    assert min(len(set(batch // 100)) for batch in shards.reshape(-1, 60)) >= 8


def test_the_upcoming_shards_are_those_of_this_window_and_the_next():
    order = Shuffle([2] * 192, seed=3)  # Three windows of 128 samples.
    for position in (0, 127, 128, 383):
        start = position // 128 * 128
        upcoming = order.upcoming_shards(position)
        for window in range(2):
            read = order[range(start + 128 * window, start + 128 * (window + 1))][:, 0]
            assert set(upcoming[64 * window : 64 * (window + 1)]) == set(read)


def in_buckets(*buckets):
    """A dataset whose buckets have shards of these sizes."""
    dataset = Dataset()
    dataset.shard_sizes = [size for sizes in buckets for size in sizes]
    dataset.shard_buckets = [(n, n) for n, sizes in enumerate(buckets) for _ in sizes]
    dataset.files = lambda shard: []
    return dataset


@pytest.mark.parametrize("batch_size", [1, 8, 32, 500])
def test_every_image_counts_equally_however_rare_its_bucket(batch_size):
    dataset = in_buckets([100, 57], [41], [3], [1], [9, 8])
    order = BatchOrder(dataset, batch_size, seed=1)
    weights = Counter()
    for step in range(20 * order.num_samples // min(batch_size, 157)):
        samples = order.samples(step, range(batch_size))
        assert len(set(dataset.buckets_of(samples))) == 1
        weight = order.weight(step)
        for sample in samples.tolist():
            weights[*sample] += weight
    assert len(weights) == len(dataset)
    assert min(weights.values()) >= 0.9 * max(weights.values())


def test_a_bucket_smaller_than_a_batch_has_its_turn_in_the_first_epoch():
    dataset = in_buckets([640], [3])
    for seed in range(10):
        order = BatchOrder(dataset, 32, seed)
        shards = [order.samples(step, [0])[0, 0] for step in range(21)]
        assert shards.count(1) == 1
        assert order.weight(shards.index(1)) == 3 / 32
        assert order.weight(shards.index(0)) == 1


def test_a_batch_needs_no_earlier_one_and_no_other_rows():
    dataset = in_buckets([30, 20], [11], [2])
    in_turn = BatchOrder(dataset, 8, seed=2)
    batches = [in_turn.samples(step, range(8)) for step in range(200)]
    for step in (199, 3, 77):
        assert np.array_equal(BatchOrder(dataset, 8, 2).samples(step, [5, 6]), batches[step][5:7])
    assert BatchOrder(dataset, 8, 2).samples(10**12, range(8)).shape == (8, 2)


@pytest.mark.parametrize("sizes", [[5], [30] * 70])
def test_one_bucket_is_the_plain_shuffle(sizes):
    order = BatchOrder(in_buckets(sizes), 8, seed=3)
    batches = np.concatenate([order.samples(step, range(8)) for step in range(40)])
    assert np.array_equal(batches, Shuffle(sizes, 3)[range(320)])
    assert (order.num_samples, order.weight(7)) == (sum(sizes), 1)


def test_buckets_share_the_shards_that_are_at_hand():
    dataset = in_buckets([2] * 500, [2] * 300, [2] * 200)
    wanted = []
    dataset.prefetch = wanted.extend
    samples = BatchOrder(dataset, 4, seed=0).samples(50, range(4))
    assert set(samples[:, 0]) <= set(wanted)
    assert len(wanted) <= 2 * (WINDOW_SHARDS + 3)
