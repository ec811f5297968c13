import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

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
