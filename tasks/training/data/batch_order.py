"""Which samples make up each step's batch: a pure function of the seed, the data and the step."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from models.batching import batches_by_shape
from tasks.training.data.datasets import Dataset
from tasks.training.data.shuffle import WINDOW_SHARDS, Shuffle

_BUCKET_STREAM = 7


class BatchOrder:
    """Takes each batch from one bucket, such that every image counts equally.

    Each bucket is an endless shuffle of its own, so what one epoch leaves over begins the next, and
    nothing is dropped. The buckets take turns in proportion to their sizes, evenly spaced in time.

    A bucket that is smaller than a batch still has a turn in every epoch. Its images are repeated
    to fill the batch, each time with other noise, and the step's `weight` makes up for the repeats.
    """

    def __init__(self, dataset: Dataset, batch_size: int, seed: int) -> None:
        self._dataset = dataset
        self._batch_size = batch_size
        sizes = np.array(dataset.shard_sizes)
        groups = batches_by_shape(dataset.shard_buckets, len(sizes))
        self._shards = [np.array(group) for group in groups]
        self._shuffles = [
            # The buckets share the number of shards that must be at hand together.
            Shuffle(sizes[own].tolist(), seed, math.ceil(WINDOW_SHARDS * len(own) / len(sizes)))
            for own in self._shards
        ]
        counts = [each.num_samples for each in self._shuffles]
        least = min(batch_size, max(counts))
        self._rows_per_epoch = [max(count, least) for count in counts]
        self.num_samples = sum(self._rows_per_epoch)
        """The rows in the batches of one epoch, with the repeats."""
        # Batch number k of a bucket is due at (k + phase) * batch_size / rows_per_epoch epochs.
        phases = np.random.default_rng([seed, _BUCKET_STREAM]).random(len(counts))
        self._phases = [Fraction(phase) for phase in phases]

    def samples(self, step: int, rows: Sequence[int]) -> np.ndarray:
        """Return [rows, 2], the shard and the row of the sample at these places in a batch.

        This also starts to download the shards that will soon be needed.
        """
        bucket, num_taken = self._turn(step)
        upcoming = []
        for shards, shuffle, count in zip(self._shards, self._shuffles, num_taken, strict=True):
            upcoming += shards[shuffle.upcoming_shards(count * self._batch_size)].tolist()
        self._dataset.prefetch(upcoming)
        start = num_taken[bucket] * self._batch_size
        samples = self._shuffles[bucket][[start + row for row in rows]]
        samples[:, 0] = self._shards[bucket][samples[:, 0]]
        return samples

    def weight(self, step: int) -> float:
        """Return how much a step's gradient counts. It is 1 unless its bucket is a small one."""
        bucket, _ = self._turn(step)
        return self._shuffles[bucket].num_samples / self._rows_per_epoch[bucket]

    def _turn(self, step: int) -> tuple[int, list[int]]:
        """Return the bucket of a step, and how many batches each bucket has had before it."""
        buckets = range(len(self._shuffles))
        # Each bucket is within one batch of its share, so count those that are certainly past.
        earlier = Fraction(max(0, step - len(buckets)), self.num_samples)
        num_taken = [
            math.ceil(earlier * rows - phase)
            for rows, phase in zip(self._rows_per_epoch, self._phases, strict=True)
        ]

        def due(bucket: int) -> Fraction:
            return (num_taken[bucket] + self._phases[bucket]) / self._rows_per_epoch[bucket]

        for _ in range(step - sum(num_taken)):
            num_taken[min(buckets, key=due)] += 1
        return min(buckets, key=due), num_taken
