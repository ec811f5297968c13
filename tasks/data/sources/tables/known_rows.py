"""Passing over the rows of a large table that an earlier run has read.

Parsing a row, finding its file and tidying its captions cost some fifty times as much as hashing
its text. A source's history therefore keeps a hash of each row, beside a hash of its image's path
and stamp. A row is passed over if both are met again, wherever in the table it now lies.

Only a row that gave a usable image, by that image's exact path, is kept. All others are read on
every run, since a change to any other file could change what they mean.
"""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from infra.storage import fetch
from tasks.data.scratch import is_among
from tasks.data.sources.base import SourceFile
from tasks.data.sources.catalog import Catalog, file_hash
from tasks.data.sources.splits import Claim, Hints
from tasks.data.sources.tables import RawRow

# `row` hashes the row's content and how its table is read, and `file` is given by `hash_of_file`.
# `key` and `rank` are the columns of its row in the ledger. `hints` is the number of what it says
# of the source's own split, and `side` is where that put it: 0 nowhere, 1 training, 2 held out.
ENTRY = np.dtype(
    [*((name, "<i8") for name in ("row", "file", "key", "rank")), ("hints", "<i4"), ("side", "i1")]
)
_ON_THE_WEB = 0
_BATCH_ROWS = 1024


class RowsNeededError(Exception):
    """A change bears on rows that were passed over, so the source must be read again in full."""


class KnownRows:
    """The rows that the last run read, and those that this run will hand on."""

    def __init__(self, entries: np.ndarray | None = None, hints: Sequence[Hints] = ()) -> None:
        self._entries = np.empty(0, ENTRY) if entries is None else entries
        self._order = np.argsort(self._entries["row"])
        self._row_hashes = self._entries["row"][self._order]
        self._is_current: np.ndarray | None = None
        self._hits: list[np.ndarray] = []
        self.hint_numbers = {each: number for number, each in enumerate(hints)}
        self.passed: dict[int, np.ndarray] = {}
        """For each source, an entry for each row that was passed over."""
        self.read: list[np.ndarray] = []
        """The entries of rows that were read, and could be passed over next time."""

    @classmethod
    def load(cls, path: Path) -> "KnownRows":
        with np.load(path) as arrays:
            hints = [
                tuple(Claim(tuple(family), is_held_out) for family, is_held_out in each)
                for each in json.loads(arrays["hints"].item())
            ]
            return cls(np.concatenate([arrays[name] for name in arrays if name != "hints"]), hints)

    def save(self, path: Path, usable_keys: np.ndarray) -> Path:
        """Move this run's entries to a file, for the rows with one of the sorted `usable_keys`."""
        groups = [np.empty(0, ENTRY), *self.passed.values(), *self.read]
        self.passed.clear()
        self.read.clear()
        for number, entries in enumerate(groups):
            is_usable = is_among(entries["key"], usable_keys)
            groups[number] = entries if is_usable.all() else entries[is_usable]
        np.savez(path, *groups, hints=json.dumps(list(self.hint_numbers)))
        return path

    def sift(
        self, raw_rows: Iterator[RawRow], context: object, catalog: Catalog
    ) -> Iterator[tuple[Any, Any, int]]:
        """Yield the place, the content and the hash of each row that has to be read.

        `context` is all that decides what becomes of a row, beside its content and its file.
        """
        if self._is_current is None and len(self._entries):
            files = self._entries["file"]
            self._is_current = is_among(files, catalog.file_hashes()) | (files == _ON_THE_WEB)
        salt = hashlib.sha256(ascii(context).encode()).digest()
        while batch := list(itertools.islice(raw_rows, _BATCH_ROWS)):
            digests = [hashlib.sha256(salt + ascii(row[1]).encode()).digest() for row in batch]
            hashes = np.frombuffer(b"".join(digests), "<i8")[::4]  # The first 8 bytes of each.
            is_known = np.zeros(len(batch), bool)
            if self._is_current is not None:
                places = self._row_hashes.searchsorted(hashes).clip(max=len(self._entries) - 1)
                found = self._order[places]
                is_known = (self._row_hashes[places] == hashes) & self._is_current[found]
                self._hits.append(found[is_known])
            for number in np.flatnonzero(~is_known).tolist():
                yield *batch[number], int(hashes[number])

    def take_passed(self, source: int) -> np.ndarray:
        """Return the entries of the rows passed over since the last call, which are a source's."""
        entries = self._entries[np.concatenate([np.empty(0, np.int64), *self._hits])]
        self._hits = []
        earlier = self.passed.get(source)
        self.passed[source] = entries if earlier is None else np.concatenate([earlier, entries])
        return entries

    def end_scan(self) -> None:
        """Let go of the last run's entries."""
        self._entries = np.empty(0, ENTRY)
        self._order = self._row_hashes = np.empty(0, np.int64)
        self._is_current = None

    def count_unread_images(self, source: int, ranks_read: Iterable[int]) -> int:
        """Count the images of a source that only rows which were passed over name."""
        passed = np.sort(self.passed[source]["rank"])
        if not len(passed):
            return 0
        num_distinct = 1 + np.count_nonzero(np.diff(passed))
        return int(num_distinct - is_among(np.fromiter(ranks_read, np.int64), passed).sum())

    def passed_keys(self) -> np.ndarray:
        keys = (entries["key"] for entries in self.passed.values())
        return np.concatenate([np.empty(0, np.int64), *keys])


def hash_of_file(file: SourceFile) -> int:
    """Hash an image's file as the catalog does. One on the web is in no listing."""
    return _ON_THE_WEB if fetch.is_web(file.url) else file_hash(file.path, file.stamp)
