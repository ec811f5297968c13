"""Loaders of precomputed embeddings, for training a prior from text to image embeddings."""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from infra import storage
from infra.errors import UserError
from infra.storage.manifest import MANIFEST
from tasks.data.formats.common import PARTS
from tasks.data.loaders.common import (
    Tokenize,
    find_rank,
    find_worker,
    loader_options,
    require_at_least,
    seeded_rng,
)
from tasks.data.loaders.embedding_files import Captions, Embeddings, check_pairs
from tasks.data.loaders.splits import Share, split_rows

# Rows are fetched a window at a time. Shuffled, a window is made of stretches from a few files,
# since each stretch costs a request and each file's captions come a row group at a time.
_WINDOW_ROWS = 8192
_STRETCH_ROWS = 128
_FILES_AT_ONCE = 4


class PriorBatch(NamedTuple):
    image_embedding: torch.Tensor
    """float32 [batch, width]."""
    text: torch.Tensor | list[str]
    """Text embeddings like the image's, int64 [batch, max_length] tokens, or bare captions."""


@dataclass(eq=False, repr=False)
class PriorDataset(IterableDataset[PriorBatch]):
    """One rank's batches of one split. Its `len` counts batches."""

    images: Embeddings
    texts: Embeddings | Captions
    tokenize: Tokenize | None
    rows: range
    """The whole split, over all ranks."""
    share: Share
    seed: int | None
    """None leaves the rows in order."""

    def __post_init__(self) -> None:
        # In shared memory, because persistent workers got their copy of the dataset long before.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()

    def __len__(self) -> int:
        return len(self.share)

    def set_epoch(self, epoch: int) -> None:
        self._epoch.fill_(epoch)

    def __iter__(self) -> Iterator[PriorBatch]:
        for batches in self._windows(*find_worker()):
            # Fetch the window's rows in ascending order. `places` says where each one then lies.
            wanted, places = np.unique(np.concatenate(batches), return_inverse=True)
            images = self.images.take(wanted)
            texts = self.texts.take(wanted)
            for chosen in _cut_like(places, batches):
                text: torch.Tensor | list[str]
                if isinstance(texts, np.ndarray):
                    text = torch.from_numpy(texts[chosen])
                else:
                    captions = [texts[each] for each in chosen]
                    text = self.tokenize(captions) if self.tokenize else captions
                yield PriorBatch(torch.from_numpy(images[chosen]), text)

    def _windows(self, worker: int, num_workers: int) -> Iterator[list[np.ndarray]]:
        """Yield this worker's batches of row numbers, in the groups that are fetched together."""
        size = max(1, _WINDOW_ROWS // self.share.batch_size)
        numbers = range(len(self))
        if self.seed is None:
            own = numbers[worker::num_workers]  # A DataLoader asks in turn, so order is kept.
            for first in range(0, len(own), size):
                yield [self.rows.start + self.share.batch(n) for n in own[first : first + size]]
            return
        # Workers take whole windows in turn. A window's positions in the epoch are looked up in
        # the shuffled stretches, and the rows found there are shuffled again among themselves.
        epoch = int(self._epoch)
        starts, positions = self._stretches(seeded_rng(self.seed, epoch))
        for first in numbers[worker * size :: num_workers * size]:
            batches = [self.share.batch(n) for n in numbers[first : first + size]]
            wanted = np.concatenate(batches)
            stretch = np.searchsorted(positions, wanted, side="right") - 1
            rows = starts[stretch] + wanted - positions[stretch]
            rng = seeded_rng(self.seed, epoch, self.share.rank, first)
            yield _cut_like(rng.permutation(rows), batches)

    def _stretches(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Shuffle the split in stretches. Return each one's first row, and its position."""
        edges = np.unique(self.images.starts.clip(self.rows.start, self.rows.stop))
        files = rng.permutation(len(edges) - 1)
        groups = [np.empty((0, 2), np.int64)]  # Each is [stretches, 2]: a first row and a length.
        for first in range(0, len(files), _FILES_AT_ONCE):
            stretches = []
            for file in files[first : first + _FILES_AT_ONCE]:
                starts = np.arange(edges[file], edges[file + 1], _STRETCH_ROWS)
                lengths = np.diff(starts, append=edges[file + 1])
                stretches.append(np.stack([starts, lengths], axis=1))
            groups.append(rng.permutation(np.concatenate(stretches)))
        starts, lengths = np.concatenate(groups).T
        return starts, np.cumsum(lengths) - lengths


def _cut_like(values: np.ndarray, batches: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Cut an array into pieces with the lengths of these batches."""
    return np.split(values, list(itertools.accumulate(map(len, batches[:-1]))))


class PriorLoader(DataLoader[PriorBatch]):
    """A DataLoader each of whose passes is the next epoch, which matters only when shuffling."""

    dataset: PriorDataset
    _next_epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, as when resuming."""
        self._next_epoch = epoch

    def __iter__(self) -> Any:
        self.dataset.set_epoch(self._next_epoch)
        self._next_epoch += 1
        return super().__iter__()


class PriorLoaders(NamedTuple):
    train: PriorLoader
    eval: PriorLoader
    test: PriorLoader


def prior_loaders(
    image_embeddings: str | os.PathLike[str],
    *,
    text_embeddings: str | os.PathLike[str] | None = None,
    metadata: str | os.PathLike[str] | None = None,
    tokenizer: Any = None,
    max_length: int = 77,
    caption_column: str = "caption",
    batch_size: int,
    num_samples: int | None = None,
    start: int = 0,
    train_fraction: float = 0.9,
    eval_fraction: float = 0.05,
    shuffle: bool = False,
    seed: int = 0,
    rank: int | None = None,
    world_size: int | None = None,
    num_workers: int = 0,
    pin_memory: bool = False,
    persistent_workers: bool = False,
) -> PriorLoaders:
    """Make train, eval and test DataLoaders of `(image_embedding, text)`.

    The URLs are folders in clip-retrieval's layout. With `text_embeddings`, `text` is an
    embedding too. With `metadata` it is the caption, as tokens if there is a `tokenizer`. The
    `num_samples` rows from `start` on are split in order, and only training is shuffled.
    """
    rank, world_size = find_rank(rank, world_size)
    require_at_least(1, batch_size=batch_size)
    require_at_least(0, seed=seed)
    if (text_embeddings is None) == (metadata is None):
        raise UserError("Give either text_embeddings, or metadata for captions, and not both.")
    if tokenizer is not None and metadata is None:
        raise UserError("A tokenizer needs captions. Give metadata in place of text_embeddings.")
    _require_finished(os.fspath(image_embeddings))
    images = Embeddings(os.fspath(image_embeddings))
    texts: Embeddings | Captions
    if text_embeddings is not None:
        texts = Embeddings(os.fspath(text_embeddings))
    else:
        texts = Captions(os.fspath(metadata or ""), caption_column)
    check_pairs(images, texts)
    tokenize = None if tokenizer is None else Tokenize(tokenizer, max_length)

    def loader(rows: range, training: bool) -> PriorLoader:
        share = Share(len(rows), rank, world_size, batch_size, equal=training)
        order = seed if shuffle and training else None
        dataset = PriorDataset(images, texts, tokenize, rows, share, order)
        return PriorLoader(dataset, **loader_options(num_workers, pin_memory, persistent_workers))

    train, evaluation, test = split_rows(
        len(images), num_samples, start, train_fraction, eval_fraction
    )
    return PriorLoaders(loader(train, True), loader(evaluation, False), loader(test, False))


def _require_finished(url: str) -> None:
    """Refuse a folder that `tessera embed` has begun and not finished, since rows are missing."""
    root = storage.join(storage.absolute(url), "..")
    is_ours = storage.exists(storage.join(root, PARTS))
    if is_ours and not storage.exists(storage.join(root, MANIFEST)):
        raise UserError(f"`tessera embed` has not finished writing {root}. Run it again first.")
