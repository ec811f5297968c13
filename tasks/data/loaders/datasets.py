"""The text-to-image datasets, which yield whole batches."""

import copy
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import cv2
import torch
from torch.utils.data import IterableDataset, get_worker_info

from infra.runtime.memory import keep_freed_memory
from tasks.data.loaders import streams
from tasks.data.loaders.common import find_worker, generator
from tasks.data.loaders.images import Batch, Batcher, ImageInput
from tasks.data.loaders.streams import Cursor, Lane, Piece
from tasks.data.sources.base import Reject

_AUGMENTATION = 2  # Beside the two uses of the seed in `streams`.
_MAX_FAILURES_IN_A_ROW = 1000
_MAX_REMEMBERED_REJECTS = 10_000

_log = logging.getLogger("tessera.loaders")


class Report(NamedTuple):
    """A batch with what a worker tells the loader about it. The last may bring only rejects."""

    batch: Batch | None
    rejects: list[Reject]
    cursor: Cursor = Cursor()


class Rejects(dict[str, str]):
    """Why each sample or shard was left out, by its place. Each is logged when first met."""

    def note(self, rejects: Iterable[Reject]) -> None:
        for reject in rejects:
            if reject.where not in self:
                _log.warning("Skipped %s: %s (%s)", reject.where, reject.reason, reject.detail)
                if len(self) < _MAX_REMEMBERED_REJECTS:
                    self[reject.where] = reject.reason


class Batches(IterableDataset[Batch]):
    def reports(self) -> Iterator[Report]:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Batch]:
        rejects = Rejects()
        for report in self.reports():
            rejects.note(report.rejects)
            if report.batch is not None:
                yield report.batch


class TrainDataset(Batches):
    """One epoch of one rank's endless stream. Step n comes from worker n modulo their number."""

    def __init__(
        self,
        urls: Sequence[str],
        batcher: Batcher,
        *,
        batch_size: int,
        num_batches: int,
        shuffle_buffer_size: int,
        seed: int,
        rank: int,
        world_size: int,
        num_workers: int,
    ) -> None:
        self._urls = tuple(urls)
        self._batcher = batcher
        self._batch_size = batch_size
        self._num_batches = num_batches
        self._buffer_size = max(1, shuffle_buffer_size)
        self._seed = seed
        self._rank = rank
        self._world_size = world_size
        # Shared, because persistent workers have their copy of the dataset from long before.
        self._steps = torch.tensor([0, num_batches]).share_memory_()
        self._cursors = torch.zeros(max(1, num_workers), 2, dtype=torch.int64).share_memory_()

    def __len__(self) -> int:
        return self._num_batches

    def set_epoch(self, epoch: int) -> None:
        """For a DataLoader of your own. The stream is read, but not decoded, up to that epoch."""
        self.seek(epoch * len(self), (epoch + 1) * len(self), [Cursor()] * len(self._cursors))

    def seek(self, start: int, stop: int, cursors: Sequence[Cursor]) -> None:
        """Make the next pass give these steps. The cursors, one a worker, only save time."""
        self._steps.copy_(torch.tensor([start, stop]))
        self._cursors.copy_(torch.tensor(cursors))

    def reports(self) -> Iterator[Report]:
        worker, num_workers = _start_worker()
        start, stop = self._steps.tolist()
        # A DataLoader asks worker 0 first, wherever in the round the stream was left.
        steps = range(start + worker, stop, num_workers)
        done, turn = divmod(steps.start, num_workers)
        known = num_workers == len(self._cursors)
        cursor = Cursor(*self._cursors[turn].tolist()) if known else Cursor()
        number = turn * self._world_size + self._rank
        num_lanes = num_workers * self._world_size
        lane = Lane(self._urls, self._seed, number, num_lanes, self._buffer_size)
        return self._batches(lane, steps, done * self._batch_size, cursor)

    def _batches(self, lane: Lane, steps: range, start: int, cursor: Cursor) -> Iterator[Report]:
        rejects: list[Reject] = []
        (stream,) = itertools.tee(lane.shuffled(start, cursor, rejects.append), 1)
        for step in steps:
            random = generator(self._seed, _AUGMENTATION, self._rank, step)
            drawn = list(itertools.islice(stream, self._batch_size))
            images: list[ImageInput] = []
            failures = 0
            # An image that does not decode is stood in for by one borrowed from the next batch.
            # Were that one taken for good, finding step n would mean decoding all before it.
            for record, _ in itertools.chain(drawn, copy.copy(stream)):
                image = self._batcher.image(record, random)
                if isinstance(image, Reject):
                    rejects.append(image)
                    if (failures := failures + 1) == _MAX_FAILURES_IN_A_ROW:
                        raise streams.nothing_usable(self._urls[0], image)
                    continue
                images.append(image)
                failures = 0
                if len(images) == self._batch_size:
                    break
            yield Report(self._batcher.batch(images), rejects.copy(), drawn[-1][1])
            rejects.clear()


class EvalDataset(Batches):
    """One rank's share of the samples, in order. Each worker's last batch may be short."""

    def __init__(
        self, urls: Sequence[str], batcher: Batcher, *, batch_size: int, rank: int, world_size: int
    ) -> None:
        self._pieces = streams.share([Piece(url) for url in urls], rank, world_size)
        self._batcher = batcher
        self._batch_size = batch_size

    def reports(self) -> Iterator[Report]:
        rejects: list[Reject] = []
        images: list[ImageInput] = []
        for piece in streams.share(self._pieces, *_start_worker()):
            for item in streams.read_piece(piece):
                image = item if isinstance(item, Reject) else self._batcher.image(item, None)
                if isinstance(image, Reject):
                    rejects.append(image)
                    continue
                images.append(image)
                if len(images) == self._batch_size:
                    yield Report(self._batcher.batch(images), rejects)
                    images = []
                    rejects = []
        yield Report(self._batcher.batch(images) if images else None, rejects)


def _start_worker() -> tuple[int, int]:
    if get_worker_info() is not None:
        cv2.setNumThreads(0)  # The workers are the parallelism, and a forked pool can hang.
        keep_freed_memory()
    return find_worker()
