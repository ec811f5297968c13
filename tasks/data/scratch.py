"""Tables with a row per sample live on disk, so that memory stays flat as the data grow."""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

_BATCH_ROWS = 8192
_CACHE_KIB = 32 * 1024


def scratch_database() -> sqlite3.Connection:
    """A database in a temporary file, which is gone when it is closed or the process is killed."""
    # The first write opens a transaction that is never committed. Commits would dominate the time.
    db = sqlite3.connect("")
    db.execute("PRAGMA journal_mode = OFF")
    db.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
    return db


def insert(db: sqlite3.Connection, table: str, rows: Iterable[Sequence[Any]]) -> None:
    """Add whole rows. Of rows with the same primary key, the first stays."""
    num_columns = len(db.execute(f"SELECT * FROM {table} LIMIT 0").description)
    db.executemany(f"INSERT OR IGNORE INTO {table} VALUES ({','.join('?' * num_columns)})", rows)


def rank(text: str) -> int:
    """A stable, evenly spread number below 2**60, for drawing and mixing without a seed."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) >> 4


def printable(text: str) -> str:
    """Text that can be stored, from a name that may hold bytes that are not UTF-8."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


class ParquetRows:
    """Writes a Parquet file row by row."""

    def __init__(self, path: Path, schema: pa.Schema) -> None:
        self._path = path
        self._schema = schema
        self._writer = pq.ParquetWriter(path, schema, compression="zstd")
        self._rows: list[Sequence[Any]] = []
        self.count = 0

    def add(self, *row: Any) -> None:
        self._rows.append(row)
        self.count += 1
        if len(self._rows) == _BATCH_ROWS:
            self._flush()

    def close(self) -> Path:
        self._flush()
        self._writer.close()
        return self._path

    def _flush(self) -> None:
        if self._rows:
            columns = list(zip(*self._rows, strict=True))
            self._writer.write_batch(pa.record_batch(columns, schema=self._schema))
            self._rows = []


def write_rows(path: Path, schema: pa.Schema, rows: Iterable[Sequence[Any]]) -> Path:
    writer = ParquetRows(path, schema)
    for row in rows:
        writer.add(*row)
    return writer.close()


def read_rows(path: Path) -> Iterator[tuple[Any, ...]]:
    with pq.ParquetFile(path, pre_buffer=False) as file:
        for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
            yield from rows_of(batch)


def write_table(path: Path, table: pa.Table) -> Path:
    """The same bytes as `write_rows` makes of the same rows."""
    with pq.ParquetWriter(path, table.schema, compression="zstd") as writer:
        for batch in table.combine_chunks().to_batches(_BATCH_ROWS):
            writer.write_batch(batch)
    return path


def rows_of(table: pa.Table | pa.RecordBatch) -> Iterator[tuple[Any, ...]]:
    return zip(*(column.to_pylist() for column in table.columns), strict=True)
