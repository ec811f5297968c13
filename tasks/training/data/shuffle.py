"""The order of samples: a pure function of the seed, the shards' sizes and a position."""

import functools
import math
from collections.abc import Sequence

import numpy as np

WINDOW_SHARDS = 64
"""Shards whose samples are mixed together, and so must be at hand together."""


class Shuffle:
    """An endless sequence of epochs, each visiting every sample once.

    Each epoch deals the shards at random into windows, then shuffles the samples of each window.
    Any position is found without replaying those before it.
    """

    def __init__(self, shard_sizes: Sequence[int], seed: int, window: int = WINDOW_SHARDS) -> None:
        self._sizes = np.asarray(shard_sizes, np.int64)
        self._seed = seed
        self._window = window
        self.num_samples = int(self._sizes.sum())
        self._windows = functools.lru_cache(maxsize=4)(self._deal)
        self._samples = functools.lru_cache(maxsize=4)(self._shuffle)

    def __getitem__(self, positions: Sequence[int]) -> np.ndarray:
        """Return [positions, 2], the shard and the row of the sample at each position."""
        found = np.empty((len(positions), 2), np.int64)
        for n, position in enumerate(positions):
            epoch, window, place = self._locate(position)
            found[n] = self._samples(epoch, window)[place]
        return found

    def upcoming_shards(self, position: int) -> list[int]:
        """List the shards of the window at `position`, and then those of the next window."""
        epoch, window, _ = self._locate(position)
        windows = [*self._windows(epoch)[0], self._windows(epoch + 1)[0][0]]
        return np.concatenate(windows[window : window + 2]).tolist()

    def _locate(self, position: int) -> tuple[int, int, int]:
        """Find the epoch of a position, the window in that epoch, and the place in the window."""
        epoch, place = divmod(position, self.num_samples)
        starts = self._windows(epoch)[1]
        window = int(np.searchsorted(starts, place, side="right")) - 1
        return epoch, window, place - starts[window]

    def _deal(self, epoch: int) -> tuple[list[np.ndarray], np.ndarray]:
        """Return each window's shards, and the place in the epoch at which each starts."""
        shards = np.random.default_rng([self._seed, 0, epoch]).permutation(len(self._sizes))
        windows = np.array_split(shards, math.ceil(len(shards) / self._window))
        return windows, np.cumsum([0] + [self._sizes[window].sum() for window in windows])

    def _shuffle(self, epoch: int, window: int) -> np.ndarray:
        shards = self._windows(epoch)[0][window]
        rows = np.concatenate([np.arange(size) for size in self._sizes[shards]])
        samples = np.stack([np.repeat(shards, self._sizes[shards]), rows], 1)
        shuffle = np.random.default_rng([self._seed, 1, epoch, window]).permutation(len(samples))
        return samples[shuffle]


def spread(shard_sizes: Sequence[int], count: int) -> np.ndarray:
    """Choose up to `count` samples from across the shards, the same whatever a run's seed."""
    return Shuffle(shard_sizes, seed=0)[range(min(count, sum(shard_sizes)))]
