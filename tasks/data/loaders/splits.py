"""The arithmetic of the prior loader: splits, each rank's part of one, and its batches."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from infra.errors import UserError
from tasks.data.loaders.common import require_at_least


def split_rows(
    total: int, num_samples: int | None, start: int, train_fraction: float, eval_fraction: float
) -> tuple[range, range, range]:
    """Train, eval and test rows: `num_samples` from `start` on, or as many as there are."""
    require_at_least(0, start=start, num_samples=0 if num_samples is None else num_samples)
    if start > total:
        raise UserError(f"start is {start}, and there are only {total} rows. Lower it.")
    if not all(0 <= each <= 1 for each in (train_fraction, eval_fraction)) or (
        train_fraction + eval_fraction > 1 + 1e-9
    ):
        raise UserError(
            f"train_fraction is {train_fraction} and eval_fraction is {eval_fraction}. "
            "Give shares that add up to 1 at most: the test split is the rest."
        )
    count = total - start if num_samples is None else min(num_samples, total - start)
    # As the fractions that were meant: in floating point, 0.29 of 100 is 28.999...
    train, evaluation = (
        Fraction(float(each)).limit_denominator(10**9) for each in (train_fraction, eval_fraction)
    )
    ends = [start + min(count, math.floor(share * count)) for share in (train, train + evaluation)]
    if train_fraction + eval_fraction >= 1 - 1e-12:
        ends[1] = start + count
    return range(start, ends[0]), range(*ends), range(ends[1], start + count)


@dataclass(frozen=True)
class Share:
    """One rank's part of `count` positions, cut into batches.

    With `equal`, every rank has the same number of batches, and none is empty. A rank one
    position short gets there with a smaller batch. Only one that has fewer positions than
    batches borrows a position, which another rank then has too.
    """

    count: int
    rank: int
    world_size: int
    batch_size: int
    equal: bool

    @property
    def _own(self) -> range:
        low, high = (self.count * each // self.world_size for each in (self.rank, self.rank + 1))
        return range(low, high)

    def __len__(self) -> int:
        size = -(-self.count // self.world_size) if self.equal else len(self._own)
        return -(-size // self.batch_size)

    def batch(self, number: int) -> np.ndarray:
        own = self._own
        num_batches = len(self)
        size = max(len(own), num_batches)
        low, high = (
            min(each * self.batch_size, size - (num_batches - each))
            for each in (number, number + 1)
        )
        return np.arange(own.start + low, own.start + high) % self.count
