"""Tables with a row for each sample, kept on disk so that memory stays flat as the data grow.

SQLite holds them while they are worked on, and Parquet holds them in storage.
"""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

Rows = Iterable[Sequence[Any]]

BATCH_ROWS = 8192
_CACHE_KIB = 32 * 1024


def scratch_database() -> sqlite3.Connection:
    """Open a database in a temporary file, which goes when it is closed or the process dies."""
    # The first write opens a transaction that is never committed. Commits would dominate the time.
    db = sqlite3.connect("")
    db.execute("PRAGMA journal_mode = OFF")
    db.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
    return db


def insert(db: sqlite3.Connection, table: str, rows: Rows) -> None:
    """Add whole rows to a table. Of rows with the same primary key, the first stays."""
    columns = db.execute(f"SELECT * FROM {table} LIMIT 0").description
    placeholders = ",".join("?" for _ in columns)
    db.executemany(f"INSERT OR IGNORE INTO {table} VALUES ({placeholders})", rows)


def rank(text: str) -> int:
    """Hash a text to an evenly spread number below 2**60, to sample and shuffle without a seed."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) >> 4


def is_among(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """Say of each value whether a sorted array has it, in a fraction of `np.isin`'s memory."""
    if not len(ordered):
        return np.zeros(len(values), bool)
    return ordered[ordered.searchsorted(values).clip(max=len(ordered) - 1)] == values


def printable(text: str) -> str:
    """Escape the bytes of a file's name that are not UTF-8, so that the name can be stored."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


class ParquetRows:
    """Writes a Parquet file row by row."""

    def __init__(self, path: Path, schema: pa.Schema) -> None:
        self._writer = pq.ParquetWriter(path, schema, compression="zstd")
        self._pending: list[Sequence[Any]] = []
        self.path = path
        self.is_empty = True

    def add(self, row: Sequence[Any]) -> None:
        self._pending.append(row)
        self.is_empty = False
        if len(self._pending) == BATCH_ROWS:
            self._flush()

    def close(self) -> None:
        self._flush()
        self._writer.close()

    def _flush(self) -> None:
        if self._pending:
            self._writer.write_table(table_of(self._pending, self._writer.schema))
            self._pending = []


def write_rows(path: Path, schema: pa.Schema, rows: Rows) -> Path:
    """Write rows to a Parquet file, holding only a batch of them in memory."""
    writer = ParquetRows(path, schema)
    for row in rows:
        writer.add(row)
    writer.close()
    return path


def write_table(path: Path, table: pa.Table) -> Path:
    """Write a table to a Parquet file, with the bytes that `write_rows` makes of the same rows."""
    with pq.ParquetWriter(path, table.schema, compression="zstd") as writer:
        for batch in table.combine_chunks().to_batches(BATCH_ROWS):
            writer.write_batch(batch)
    return path


def read_rows(path: Path) -> Iterator[tuple[Any, ...]]:
    """Yield the rows of a Parquet file, holding only a batch of them in memory."""
    with pq.ParquetFile(path, pre_buffer=False) as file:
        for batch in file.iter_batches(BATCH_ROWS, use_threads=False):
            yield from rows_of(batch)


def rows_of(table: pa.Table | pa.RecordBatch) -> Iterator[tuple[Any, ...]]:
    return zip(*(column.to_pylist() for column in table.columns), strict=True)


def table_of(rows: Rows, schema: pa.Schema) -> pa.Table:
    columns = list(zip(*rows, strict=True))
    return pa.table(columns, schema=schema) if columns else schema.empty_table()
