"""A source's history: what its files were when they were last read, and what became of them.

It holds the ledger's tables. Each is stored in pieces, so that a change rewrites only those that it
touches, and so that searching them can be spread over workers.
"""

import collections
import functools
import itertools
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from infra import storage
from infra.runtime.mapping import map_once_it_pays
from infra.storage import integrity
from infra.storage.cache import local_path
from infra.storage.manifest import File, Manifest, store
from tasks.data.ingest.dataset_counts import DatasetCounts
from tasks.data.ingest.rows import TABLES, Row, schema_of
from tasks.data.scratch import Rows, read_rows, rows_of, write_rows, write_table
from tasks.data.shards import format1
from tasks.data.shards.tars import Tar, tars_of

KIND = "shard-source"
LISTING = "listing.npy"
"""The keys of a large source's containers, and of its rows whose files were kept."""
KNOWN_ROWS = "known-rows.npz"
"""The hashes by which those rows are recognised in its tables, without being parsed."""

# A large source also has the ledger's rows, each with its image's id, which is empty for a reject.
_SCHEMAS = TABLES | {"rows": schema_of(Row).append(pa.field("picture", pa.string()))}
_PIECE_ROWS = 2**16
_SMALL_PIECE_BYTES = 2**19

Wanted = Mapping[str, Collection[Any]]
"""A row is wanted if any of these columns has one of its values."""


@dataclass(frozen=True)
class History:
    manifest: Manifest
    output: Manifest
    """The shards that the last run made."""
    lost: set[File]
    """The files of those two that are gone or damaged."""

    @classmethod
    def find(cls, uri: str) -> "History | None":
        manifest = Manifest.find(uri)
        output = manifest and Manifest.find(storage.join(uri, "../..", manifest.details["output"]))
        if manifest is None or output is None:
            return None
        lost = set(integrity.damaged([*manifest.files.values(), *output.files.values()]))
        return cls(format1.upgrade_history(manifest, output), output, lost)

    @property
    def counts(self) -> DatasetCounts | None:
        stored = self.manifest.details["tally"]
        return stored and DatasetCounts(collections.Counter(stored["counts"]), stored["examples"])

    @property
    def tars(self) -> dict[str, Tar]:
        return tars_of(self.manifest)

    @property
    def has_intact_tables(self) -> bool:
        return all(self.lost.isdisjoint(self._pieces(table)) for table in (*_SCHEMAS, LISTING))

    def read(self, table: str) -> Rows:
        """Yield all the rows of a table."""
        for piece in self._pieces(table):
            rows = read_rows(local_path(piece, verify=True))
            yield from format1.upgrade_rows(rows, len(_SCHEMAS[table]))

    def select(self, table: str, **wanted: Collection[Any]) -> list[Any]:
        """List, as named tuples, the rows in which any of these columns has one of its values."""
        row_type = collections.namedtuple("row_type", _SCHEMAS[table].names)  # type: ignore[misc]
        return [
            row_type._make(row) for each in self._search(table, wanted) for row in rows_of(each)
        ]

    def image_ids_at(self, places: Collection[tuple[str, int]]) -> dict[tuple[str, int], str]:
        """Look up the ids of stored images, each given by its tar's name and its record."""
        records = pa.array({record for _, record in places}, pa.int64())
        image_ids = {}
        for found in self._search("contents", {"tar": {tar for tar, _ in places}}):
            likely = found.filter(pc.is_in(found["record"], records))
            for tar, record, image_id in rows_of(likely.select(["tar", "record", "picture"])):
                if (tar, record) in places:
                    image_ids[tar, record] = image_id
        return image_ids

    def edit(self, table: str, removed: Wanted, added: Rows) -> list[File]:
        """Remove some rows from a table and add others, and return the pieces that it then has."""
        uri = self.manifest.uri
        pieces = self._pieces(table)
        if any(removed.values()):
            remove = functools.partial(_store_without, uri, table)
            pieces = list(filter(None, self._map_pieces(remove, table, removed)))
        if pieces and pieces[-1].size < _SMALL_PIECE_BYTES:  # Or every night would leave one.
            added = itertools.chain(read_rows(local_path(pieces.pop(), verify=True)), added)
        return pieces + store_pieces(uri, table, added)

    def _pieces(self, table: str) -> list[File]:
        files = self.manifest.files
        return [files[name] for name in sorted(files) if name.partition("/")[0] == table]

    def _search(self, table: str, wanted: Wanted) -> Iterator[pa.Table]:
        if any(wanted.values()):
            yield from filter(None, self._map_pieces(_read_wanted, table, wanted))

    def _map_pieces(self, work: Callable[..., Any], table: str, wanted: Wanted) -> Iterator[Any]:
        """Call `work(values, piece)` for each piece, with the wanted values as Arrow arrays."""
        values = {
            column: pa.array(list(own), _SCHEMAS[table].field(column).type)
            for column, own in wanted.items()
            if own
        }
        return map_once_it_pays(lambda: functools.partial(work, values), self._pieces(table))


def store_pieces(uri: str, table: str, rows: Rows) -> list[File]:
    """Store the rows of a table in the history's folder, in as many pieces as they need."""
    rows = iter(rows)
    pieces = []
    with tempfile.TemporaryDirectory() as temp:
        path = Path(temp, f"{table}.parquet")
        for first in rows:
            batch = itertools.chain([first], itertools.islice(rows, _PIECE_ROWS - 1))
            pieces.append(store(uri, path.name, write_rows(path, _SCHEMAS[table], batch)))
    return pieces


def name_pieces(tables: Mapping[str, Sequence[File]]) -> dict[str, File]:
    """Name the pieces of each table as the files of a history's manifest."""
    return {
        f"{table}/{number:06}": piece
        for table, pieces in tables.items()
        for number, piece in enumerate(pieces)
    }


def _match(values: dict[str, pa.Array], piece: File) -> tuple[pa.Table, pa.ChunkedArray] | None:
    """Return a piece's table and a mask of its wanted rows. Most have none, and are not read."""
    with pq.ParquetFile(local_path(piece, verify=True)) as file:
        columns = file.read(list(values), use_threads=False)
        masks = (pc.is_in(columns[name], wanted) for name, wanted in values.items())
        mask = functools.reduce(pc.or_, masks)
        return (file.read(use_threads=False), mask) if pc.any(mask).as_py() else None


def _read_wanted(values: dict[str, pa.Array], piece: File) -> pa.Table | None:
    if (found := _match(values, piece)) is None:
        return None
    rows, is_wanted = found
    return rows.filter(is_wanted)


def _store_without(uri: str, table: str, values: dict[str, pa.Array], piece: File) -> File | None:
    """Return a piece that lacks the rows with these values, or None if no row would be left."""
    if (found := _match(values, piece)) is None:
        return piece
    rows, is_removed = found
    rest = rows.filter(pc.invert(is_removed))
    with tempfile.TemporaryDirectory() as temp:
        path = Path(temp, f"{table}.parquet")
        return store(uri, path.name, write_table(path, rest)) if len(rest) else None
