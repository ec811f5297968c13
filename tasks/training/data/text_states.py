"""Captions' stored states: what a frozen text encoder made of each, found by the caption's hash."""

import functools
import hashlib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from infra.storage.cache import local_path
from infra.storage.manifest import File, Manifest
from tasks.artifacts.bundles import locator
from tasks.artifacts.kinds import source

if TYPE_CHECKING:
    from models.interfaces import TextEncoder

INDEX = "index.npy"
ENTRY = np.dtype([("hash", "<u8"), ("part", "<u4"), ("start", "<u4"), ("count", "<u2")])
"""Where a caption's states lie: in which part, from which row, and how many."""
_OPEN_PARTS = 256


def caption_hashes(captions: Iterable[str]) -> np.ndarray:
    digests = (hashlib.blake2b(each.encode(errors="replace"), digest_size=8) for each in captions)
    return np.frombuffer(b"".join(each.digest() for each in digests), "<u8")


def part_name(number: int) -> str:
    return f"{number:06}.npy"


def read_array(file: File) -> np.ndarray:
    return np.load(local_path(file, verify=True), mmap_mode="r", allow_pickle=False)


class StoredStates:
    """Gives a caption's [states, width] array, or None if it was not stored."""

    def __init__(self, files: Mapping[str, File]) -> None:
        self._index = read_array(files[INDEX])
        self._hashes = np.ascontiguousarray(self._index["hash"])
        self._part = functools.lru_cache(_OPEN_PARTS)(lambda n: read_array(files[part_name(n)]))

    def __call__(self, caption: str) -> np.ndarray | None:
        return self.by_hash(caption_hashes([caption])[0])

    def by_hash(self, wanted: np.uint64) -> np.ndarray | None:
        place = np.searchsorted(self._hashes, wanted)
        if place == len(self._hashes) or self._hashes[place] != wanted:
            return None
        _, part, start, count = self._index[place].tolist()
        return self._part(part)[start : start + count]


def tokenizer_of(model: Manifest, sources: Mapping[str, str]) -> "TextEncoder":
    """Load a model's text encoder, which looks up stored states before it computes any.

    Those are the "text" among a job's `sources`, or else the ones of the model's training.
    """
    from models.io.loading import ModelFiles  # The flow's own process does not import torch.

    states = Manifest.load(sources["text"]) if "text" in sources else source(model, "text")
    lookup = StoredStates(states.files) if states else None
    return ModelFiles(locator(model.files)).load_tokenizer(lookup=lookup)
