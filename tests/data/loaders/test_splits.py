import collections

import pytest
from hypothesis import given
from hypothesis import strategies as st

from infra.errors import UserError
from tasks.data.loaders.splits import Share, split_rows
from tests.data.formats.support import seeded


@seeded
@given(st.integers(0, 10**10), st.none() | st.integers(0, 10**10), st.data())
def test_splits_are_disjoint_and_cover_the_request(total, num_samples, data):
    start = data.draw(st.integers(0, total))
    train_fraction = data.draw(st.floats(0, 1))
    eval_fraction = data.draw(st.floats(0, 1 - train_fraction))
    train, evaluation, test = split_rows(total, num_samples, start, train_fraction, eval_fraction)
    stop = total if num_samples is None else min(total, start + num_samples)
    assert start == train.start <= train.stop == evaluation.start
    assert evaluation.start <= evaluation.stop == test.start <= test.stop == stop
    count = stop - start
    slack = 1 + 2e-9 * count
    assert len(train) == pytest.approx(train_fraction * count, abs=slack)
    assert len(evaluation) == pytest.approx(eval_fraction * count, abs=slack)


def test_every_whole_percentage_is_exact():
    for train in range(101):
        for evaluation in range(101 - train):
            sizes = map(len, split_rows(100, None, 0, train / 100, evaluation / 100))
            assert list(sizes) == [train, evaluation, 100 - train - evaluation]


def test_a_request_past_the_end_shrinks_and_never_grows():
    assert split_rows(100, 50, 80, 0.5, 0.25) == (range(80, 90), range(90, 95), range(95, 100))
    with pytest.raises(UserError, match="only 100 rows"):
        split_rows(100, None, 101, 0.5, 0.25)
    for fractions in [(0.9, 0.2), (-0.1, 0.1), (float("nan"), 0)]:
        with pytest.raises(UserError, match="add up to 1"):
            split_rows(100, None, 0, *fractions)


def batches(count, world_size, batch_size, equal):
    shares = [Share(count, rank, world_size, batch_size, equal) for rank in range(world_size)]
    return [[share.batch(n).tolist() for n in range(len(share))] for share in shares]


@seeded
@given(st.integers(0, 200), st.integers(1, 12), st.integers(1, 9), st.booleans())
def test_ranks_cover_a_split(count, world_size, batch_size, equal):
    ranks = batches(count, world_size, batch_size, equal)
    assert all(0 < len(batch) <= batch_size for rank in ranks for batch in rank)
    seen = collections.Counter(row for rank in ranks for batch in rank for row in batch)
    assert sorted(seen) == list(range(count))
    if equal:
        assert len({len(rank) for rank in ranks}) == 1
    # A row repeats only where there would otherwise be fewer rows than batches.
    assert seen.total() == max(count, sum(map(len, ranks)))


def test_the_cases_that_hang_dalle2_pytorch():
    assert batches(9, 4, 3, True) == [[[0, 1]], [[2, 3]], [[4, 5]], [[6, 7, 8]]]
    assert batches(10, 4, 2, True) == [[[0], [1]], [[2, 3], [4]], [[5], [6]], [[7, 8], [9]]]
