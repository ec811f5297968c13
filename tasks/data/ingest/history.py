"""A source's history: what its files were when they were last read, and what became of them.

Each table is stored in pieces, so that a change rewrites only those that it touches, and so that
searching them can be spread over workers.
"""

import dataclasses
import functools
import itertools
import tempfile
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from infra import storage
from infra.runtime.mapping import map_once_it_pays
from infra.storage.cache import local_path
from infra.storage.manifest import File, Manifest, store
from tasks.data.ingest.dataset_counts import Tally
from tasks.data.ingest.unit_outputs import TABLES, Tar, tars_of
from tasks.data.scratch import read_rows, rows_of, write_rows, write_table
from tasks.data.shards import ShardSet

KIND = "shard-source"
LISTING = "listing.npy"
"""The keys of a large source's containers, and of its rows whose files were kept."""

_TEXTS = ("place", "name", "captions", "grp", "url", "stamp", "unit", "content", "reason", "detail")
_COLUMNS = (
    *("held_out", "rank", "place", "name", "captions", "cut", "grp", "url", "stamp", "size"),
    *("unit", "content", "reason", "detail", "split", "source", "key"),
)
# A large source also has the ledger's rows, each with its image's id, which is empty for a reject.
ROWS_SCHEMA = pa.schema(
    {name: pa.string() if name in _TEXTS else pa.int64() for name in _COLUMNS}
    | {"picture": pa.string()}
)
_SCHEMAS = TABLES | {"rows": ROWS_SCHEMA}
_PIECE_ROWS = 2**16
_SMALL_PIECE_BYTES = 2**19

Rows = Iterable[Sequence[Any]]
Wanted = Mapping[str, Collection[Any]]
"""A row is wanted if any of these columns has one of its values."""


@dataclass(frozen=True)
class History:
    manifest: Manifest
    output: Manifest
    """The shards that were made then."""

    @classmethod
    def find(cls, uri: str) -> "History | None":
        manifest = Manifest.find(uri)
        output = manifest and Manifest.find(storage.join(uri, "../..", manifest.details["output"]))
        return cls(manifest, output) if manifest and output else None

    @property
    def tally(self) -> Tally | None:
        stored = self.manifest.details.get("tally")
        return stored and Tally(Counter(stored["counts"]), stored["examples"])

    def tars(self) -> dict[str, Tar]:
        tars = tars_of(self.manifest)
        if self.manifest.format == 1:  # It does not say which split a tar was written for.
            trained = {each.tar for each in ShardSet(self.output).shards("train")}
            tars = [dataclasses.replace(tar, held_out=tar.file not in trained) for tar in tars]
        return {tar.name: tar for tar in tars}

    def pieces(self, table: str) -> list[File]:
        files = sorted(self.manifest.files.items(), key=lambda each: each[0])
        return [file for name, file in files if name.partition("/")[0] == table]

    def tables(self) -> set[File]:
        return {file for name in (*_SCHEMAS, LISTING) for file in self.pieces(name)}

    def select(self, table: str, **wanted: Collection[Any]) -> list[tuple[Any, ...]]:
        pieces = self.pieces(table) if any(wanted.values()) else []
        found = map_once_it_pays(functools.partial(_Search, table, wanted), pieces)
        return [row for each in found for row in rows_of(each)]

    def images_at(self, places: Collection[tuple[str, int]]) -> dict[tuple[str, int], str]:
        """Look up the ids of stored images, each given by its tar's name and its record."""
        wanted = {"tar": {tar for tar, _ in places}}
        records = pa.array({record for _, record in places}, pa.int64())
        pieces = self.pieces("contents") if places else []
        images = {}
        for table in map_once_it_pays(functools.partial(_Search, "contents", wanted), pieces):
            likely = table.filter(pc.is_in(table["record"], records))
            for tar, record, image in rows_of(likely.select(["tar", "record", "picture"])):
                if (tar, record) in places:
                    images[tar, record] = image
        return images

    def edit(self, table: str, without: Wanted, added: Rows) -> list[File]:
        """The pieces of a table once some rows have gone and others have come."""
        uri = self.manifest.uri
        pieces = self.pieces(table)
        if any(without.values()):
            make = functools.partial(_Removal, table, without, uri)
            pieces = list(filter(None, map_once_it_pays(make, pieces)))
        if pieces and pieces[-1].size < _SMALL_PIECE_BYTES:
            added = itertools.chain(read_rows(local_path(pieces.pop(), verify=True)), added)
        return pieces + store_pieces(uri, table, added)


def store_pieces(uri: str, table: str, rows: Rows) -> list[File]:
    rows = iter(rows)
    files = []
    with tempfile.TemporaryDirectory() as temp:
        path = Path(temp, f"{table}.parquet")
        for first in rows:
            some = itertools.chain([first], itertools.islice(rows, _PIECE_ROWS - 1))
            files.append(store(uri, path.name, write_rows(path, _SCHEMAS[table], some)))
    return files


def named(pieces: Mapping[str, Sequence[File]]) -> dict[str, File]:
    """Each table's pieces, as a manifest's files."""
    return {f"{name}/{n:06}": file for name in pieces for n, file in enumerate(pieces[name])}


class _Filter:
    def __init__(self, table: str, wanted: Wanted) -> None:
        self._schema = schema = _SCHEMAS[table]
        self._wanted = {n: pa.array(list(v), schema.field(n).type) for n, v in wanted.items() if v}

    def _read(self, piece: File) -> tuple[pa.Table, pa.ChunkedArray] | None:
        """A piece and which of its rows are wanted, if any is."""
        with pq.ParquetFile(local_path(piece, verify=True)) as file:
            keys = file.read(list(self._wanted), use_threads=False)
            hits = (pc.is_in(keys[name], values) for name, values in self._wanted.items())
            mask = functools.reduce(pc.or_, hits)
            return (file.read(use_threads=False), mask) if pc.any(mask).as_py() else None


class _Search(_Filter):
    def __call__(self, piece: File) -> pa.Table:
        found = self._read(piece)
        return found[0].filter(found[1]) if found else self._schema.empty_table()


class _Removal(_Filter):
    def __init__(self, table: str, wanted: Wanted, uri: str) -> None:
        super().__init__(table, wanted)
        self._name = f"{table}.parquet"
        self._uri = uri

    def __call__(self, piece: File) -> File | None:
        if (found := self._read(piece)) is None:
            return piece
        if not len(rest := found[0].filter(pc.invert(found[1]))):
            return None
        with tempfile.TemporaryDirectory() as temp:
            return store(self._uri, self._name, write_table(Path(temp, self._name), rest))
