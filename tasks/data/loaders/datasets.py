"""The text-to-image datasets, which run in a DataLoader's workers and yield whole batches."""

import copy
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import torch
from torch.utils.data import IterableDataset, get_worker_info

from infra.runtime.memory import keep_freed_memory
from tasks.data.loaders import streams
from tasks.data.loaders.common import find_worker, seeded_rng
from tasks.data.loaders.images import Batch, Batcher, DecodedSample
from tasks.data.loaders.streams import Cursor, Piece, TrainStream
from tasks.data.sources.base import Reject

_MAX_FAILURES_IN_A_ROW = 1000
_MAX_REMEMBERED_REJECTS = 10_000

_log = logging.getLogger("tessera.loaders")


class Report(NamedTuple):
    """A batch with what a worker tells the loader about it. The last may have only rejects."""

    batch: Batch | None
    rejects: list[Reject]
    cursor: Cursor = Cursor()


class Rejects(dict[str, str]):
    """The reason why each sample or shard was left out, by its place."""

    def note(self, rejects: Iterable[Reject]) -> None:
        """Log and remember the rejects that are new."""
        for reject in rejects:
            if reject.where not in self:
                _log.warning("Skipped %s: %s (%s)", reject.where, reject.reason, reject.detail)
                if len(self) < _MAX_REMEMBERED_REJECTS:
                    self[reject.where] = reject.reason


class ReportingDataset(IterableDataset[Batch]):
    """A dataset that gives reports to our loaders, and bare batches to any other."""

    def reports(self) -> Iterator[Report]:
        """Yield this worker's reports for one pass."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Batch]:
        rejects = Rejects()
        for report in self.reports():
            rejects.note(report.rejects)
            if report.batch is not None:
                yield report.batch


@dataclass(eq=False, repr=False)
class TrainDataset(ReportingDataset):
    """One epoch of one rank's endless stream. Step n comes from worker n modulo their number."""

    urls: Sequence[str]
    batcher: Batcher
    batch_size: int
    num_batches: int
    shuffle_buffer_size: int
    seed: int
    rank: int
    world_size: int
    num_workers: int
    """At least 1: a loader without workers reads as a single worker would."""

    def __post_init__(self) -> None:
        # In shared memory, because persistent workers got their copy of the dataset long before.
        self._steps = torch.tensor([0, self.num_batches]).share_memory_()
        self._cursors = torch.zeros(self.num_workers, 2, dtype=torch.int64).share_memory_()

    def __len__(self) -> int:
        return self.num_batches

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, in a DataLoader of your own. Earlier ones are read but not decoded."""
        start = epoch * self.num_batches
        self.seek(start, start + self.num_batches, [Cursor()] * self.num_workers)

    def seek(self, start: int, stop: int, cursors: Sequence[Cursor]) -> None:
        """Make the next pass give these steps. The cursors, one a worker, only save time."""
        self._steps.copy_(torch.tensor([start, stop]))
        self._cursors.copy_(torch.tensor(cursors))

    def reports(self) -> Iterator[Report]:
        worker, num_workers = _start_worker()
        start, stop = self._steps.tolist()
        # A DataLoader asks worker 0 first, wherever in the round the last pass stopped. So this
        # worker takes over the stream whose turn it is at its first step.
        steps = range(start + worker, stop, num_workers)
        num_done, turn = divmod(steps.start, num_workers)
        cursor = Cursor()
        if num_workers == self.num_workers:  # Someone else's loader may have another number.
            cursor = Cursor(*self._cursors[turn].tolist())
        stream = TrainStream(
            self.urls,
            self.seed,
            reader=turn * self.world_size + self.rank,
            num_readers=num_workers * self.world_size,
            buffer_size=max(1, self.shuffle_buffer_size),
        )
        return self._batches(stream, steps, num_done * self.batch_size, cursor)

    def _batches(
        self, stream: TrainStream, steps: range, start: int, cursor: Cursor
    ) -> Iterator[Report]:
        """Yield a report for each step, from the stream's `start`th record on."""
        rejects: list[Reject] = []
        # A copy of a tee can read ahead without moving the original.
        (records,) = itertools.tee(stream.shuffled(start, cursor, rejects.append), 1)
        for step in steps:
            rng = seeded_rng(self.seed, streams.AUGMENTATION, self.rank, step)
            drawn = list(itertools.islice(records, self.batch_size))
            samples: list[DecodedSample] = []
            num_failures = 0
            # An image that does not decode is replaced by one that the next batch also keeps.
            # Were that one taken for good, finding step n would mean decoding all before it.
            for record, _ in itertools.chain(drawn, copy.copy(records)):
                sample = self.batcher.decode(record, rng)
                if isinstance(sample, Reject):
                    rejects.append(sample)
                    num_failures += 1
                    if num_failures == _MAX_FAILURES_IN_A_ROW:
                        raise streams.nothing_usable(self.urls[0], sample)
                    continue
                samples.append(sample)
                num_failures = 0
                if len(samples) == self.batch_size:
                    break
            yield Report(self.batcher.batch(samples), rejects.copy(), cursor=drawn[-1][1])
            rejects.clear()


@dataclass(eq=False, repr=False)
class EvalDataset(ReportingDataset):
    """One rank's share of the samples, in order. Each worker's last batch may be short."""

    urls: Sequence[str]
    batcher: Batcher
    batch_size: int
    rank: int
    world_size: int

    def reports(self) -> Iterator[Report]:
        rejects: list[Reject] = []
        samples: list[DecodedSample] = []
        of_rank = streams.share([Piece(url) for url in self.urls], self.rank, self.world_size)
        for piece in streams.share(of_rank, *_start_worker()):
            for item in streams.read_piece(piece):
                sample = item if isinstance(item, Reject) else self.batcher.decode(item, None)
                if isinstance(sample, Reject):
                    rejects.append(sample)
                    continue
                samples.append(sample)
                if len(samples) == self.batch_size:
                    yield Report(self.batcher.batch(samples), rejects)
                    samples = []
                    rejects = []
        yield Report(self.batcher.batch(samples) if samples else None, rejects)


def _start_worker() -> tuple[int, int]:
    """Tune this process if it is a worker. Return its number, and how many there are."""
    if get_worker_info() is not None:
        cv2.setNumThreads(0)  # The workers are the parallelism, and a forked pool can hang.
        keep_freed_memory()
    return find_worker()
