"""The prior loader's arithmetic: the splits, each rank's part of one, and its batches."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from infra.errors import UserError
from tasks.data.loaders.common import require_at_least


def split_rows(
    total: int, num_samples: int | None, start: int, train_fraction: float, eval_fraction: float
) -> tuple[range, range, range]:
    """Split `num_samples` rows from `start` on, or as many as there are, into train, eval, test."""
    require_at_least(0, start=start, num_samples=0 if num_samples is None else num_samples)
    if start > total:
        raise UserError(f"start is {start}, and there are only {total} rows. Lower it.")
    both = train_fraction + eval_fraction
    if not (0 <= train_fraction <= 1 and 0 <= eval_fraction <= 1 and both <= 1 + 1e-9):
        raise UserError(
            f"train_fraction is {train_fraction} and eval_fraction is {eval_fraction}. "
            "Give shares that add up to 1 at most: the test split is the rest."
        )
    rows = range(start, total)[:num_samples]
    train = _as_meant(train_fraction)
    train_end = math.floor(train * len(rows))
    eval_end = math.floor((train + _as_meant(eval_fraction)) * len(rows))
    if both >= 1 - 1e-12:  # Rounding must leave no row to a test split that was meant to be empty.
        eval_end = len(rows)
    return rows[:train_end], rows[train_end:eval_end], rows[eval_end:]


def _as_meant(fraction: float) -> Fraction:
    """Recover the fraction that was typed: in floating point, 0.29 of 100 is 28.999..."""
    return Fraction(float(fraction)).limit_denominator(10**9)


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
        """The positions that are this rank's."""
        start = self.count * self.rank // self.world_size
        stop = self.count * (self.rank + 1) // self.world_size
        return range(start, stop)

    def __len__(self) -> int:
        size = math.ceil(self.count / self.world_size) if self.equal else len(self._own)
        return math.ceil(size / self.batch_size)

    def batch(self, number: int) -> np.ndarray:
        """Return the positions in one of this rank's batches."""
        own = self._own
        num_batches = len(self)
        size = max(len(own), num_batches)

        def start_of(batch: int) -> int:
            # Early enough to leave a position for this batch and for each later one.
            return own.start + min(batch * self.batch_size, size - (num_batches - batch))

        return np.arange(start_of(number), start_of(number + 1)) % self.count
