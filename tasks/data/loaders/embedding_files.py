"""Rows of numbered `.npy` and Parquet files, fetched by ranged reads."""

import functools
import io
import itertools
import posixpath
import re
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from infra import storage
from infra.errors import UserError
from infra.storage import fetch

_NPY_HEADER_BYTES = 4096
_CACHED_ROW_GROUPS = 8


@dataclass(frozen=True)
class File:
    url: str
    size: int
    num_rows: int

    @property
    def numbers(self) -> tuple[int, ...]:
        """What pairs `img_emb_07.npy` with `metadata_07.parquet`."""
        return tuple(map(int, re.findall(r"\d+", posixpath.basename(self.url))))[-1:]


@dataclass(frozen=True)
class _Array(File):
    width: int
    dtype: np.dtype[Any]
    offset: int


@dataclass(frozen=True)
class _Table(File):
    group_starts: tuple[int, ...]


class _Rows:
    """Several files as one table. Empty files keep their place, so that pairs do not shift."""

    def __init__(self, files: Sequence[File]) -> None:
        self.files = files
        self.starts = np.cumsum([0, *(file.num_rows for file in files)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def _runs(self, rows: np.ndarray) -> Iterator[tuple[Any, int, int]]:
        """Ascending rows as stretches of single files: the file, the start and the stop."""
        owners = np.searchsorted(self.starts, rows, side="right") - 1
        breaks = np.flatnonzero((np.diff(rows) != 1) | (np.diff(owners) != 0)) + 1
        for first, stop in itertools.pairwise([0, *breaks.tolist(), len(rows)]):
            start = int(rows[first] - self.starts[owners[first]])
            yield self.files[owners[first]], start, start + stop - first


class Embeddings(_Rows):
    files: Sequence[_Array]

    def __init__(self, url: str) -> None:
        super().__init__(_describe(url, ".npy", _describe_array))
        filled = [file for file in self.files if file.num_rows] or self.files
        self.width = filled[0].width
        for file in filled:
            if file.width != self.width:
                raise UserError(
                    f"{file.url} has rows of {file.width} numbers, and {filled[0].url} of "
                    f"{self.width}. They come from different models: keep them in separate folders."
                )

    def take(self, rows: np.ndarray) -> np.ndarray:
        """float32 [rows, width] for ascending rows."""
        return np.concatenate(
            list(fetch.concurrently(self._read, self._runs(rows))), dtype=np.float32
        )

    def _read(self, run: tuple[_Array, int, int]) -> np.ndarray:
        file, start, stop = run
        first, last = (
            file.offset + row * self.width * file.dtype.itemsize for row in (start, stop)
        )
        data = _read_range(file.url, first, last)
        return np.frombuffer(data, file.dtype).reshape(-1, self.width)


class Captions(_Rows):
    def __init__(self, url: str, column: str) -> None:
        super().__init__(_describe(url, ".parquet", functools.partial(_describe_table, column)))
        self._column = column
        self._groups: OrderedDict[tuple[str, int], pa.ChunkedArray] = OrderedDict()

    def take(self, rows: np.ndarray) -> list[str]:
        """The captions of ascending rows. A null is an empty caption."""
        captions: list[str] = []
        for file, start, stop in self._runs(rows):
            for group, (first, last) in enumerate(itertools.pairwise(file.group_starts)):
                if (low := max(start, first)) < (high := min(stop, last)):
                    values = self._group(file, group)[low - first : high - first]
                    captions += (each or "" for each in values.to_pylist())
        return captions

    def _group(self, file: _Table, group: int) -> pa.ChunkedArray:
        key = file.url, group
        if key not in self._groups:
            table = _parquet(file.url, file.size).read_row_group(group, [self._column], False)
            self._groups[key] = table.column(0)
            if len(self._groups) > _CACHED_ROW_GROUPS:
                self._groups.popitem(last=False)
        self._groups.move_to_end(key)
        return self._groups[key]


def check_pairs(images: Embeddings, others: Embeddings | Captions) -> None:
    """Rows are paired by position, so the two folders must agree file by file."""
    remedy = "Rows are paired by position: restore the file, or embed the data again."
    for image, other in itertools.zip_longest(images.files, others.files):
        if image is None or other is None:
            raise UserError(f"{(image or other).url} has no counterpart. {remedy}")
        if len(images.files) > 1 and image.numbers != other.numbers:
            raise UserError(f"{image.url} would be paired with {other.url}. {remedy}")
        if image.num_rows != other.num_rows:
            raise UserError(
                f"{image.url} has {image.num_rows} rows, and {other.url} has {other.num_rows}. "
                + remedy
            )


def _describe(url: str, suffix: str, describe: Callable[[str, int], File]) -> list[File]:
    fs, root = storage.filesystem(url := storage.absolute(url))
    sizes = {}
    for path, info in fs.find(root, detail=True).items():
        name = path[len(root) :].strip("/")
        hidden = any(part.startswith((".", "__MACOSX")) for part in name.split("/"))
        if path.lower().endswith(suffix) and not hidden:
            # A web server's listing has no sizes.
            sizes[storage.join(url, name) if name else url] = info["size"] or fs.size(path)
    if not sizes:
        raise UserError(f"There is no {suffix} file in {url}. Name the folder that holds them.")
    _check_order(urls := sorted(sizes))
    return list(fetch.concurrently(lambda each: describe(each, sizes[each]), urls))


def _check_order(urls: list[str]) -> None:
    def by_number(url: str) -> list[str | int]:
        return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d+)", url))]

    for first, second in itertools.pairwise(urls):
        if not by_number(first) < by_number(second):
            raise UserError(
                f"The order of {first} and {second} depends on whether their names are read as "
                "text or as numbers. Pad every file's number with zeros to the same width."
            )


def _describe_array(url: str, size: int) -> _Array:
    header = io.BytesIO(_read_range(url, 0, min(size, _NPY_HEADER_BYTES)))
    try:
        version = np.lib.format.read_magic(header)
        read = getattr(np.lib.format, f"read_array_header_{min(version[0], 2)}_0")
        shape, fortran, dtype = read(header)
    except (ValueError, AttributeError, SyntaxError) as error:
        raise UserError(f"{url} is not a NumPy file ({error}). Restore or remove it.") from None
    shape = (0, 0) if shape == (0,) else shape
    if len(shape) != 2 or dtype.kind != "f" or fortran:
        raise UserError(
            f"{url} holds {dtype} {shape}{' in Fortran order' * fortran}. Save embeddings as "
            "floats of shape (rows, width) in C order."
        )
    if size < (needed := header.tell() + shape[0] * shape[1] * dtype.itemsize):
        raise UserError(f"{url} is cut short: it has {size} of {needed} bytes. Restore it.")
    return _Array(url, size, shape[0], shape[1], dtype, header.tell())


def _describe_table(column: str, url: str, size: int) -> _Table:
    try:
        file = _parquet(url, size)
    except pa.ArrowInvalid as error:
        raise UserError(f"{url} is cut short or is not Parquet ({error}). Restore it.") from None
    schema = file.schema_arrow
    metadata = file.metadata
    if metadata.num_rows and (
        column not in schema.names or not _is_text(schema.field(column).type)
    ):
        raise UserError(
            f"{url} has no column of text called {column}. Set caption_column to one of: "
            + ", ".join(field.name for field in schema if _is_text(field.type))
        )
    counts = (metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
    return _Table(url, size, metadata.num_rows, tuple(itertools.accumulate(counts, initial=0)))


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return kind in (pa.string(), pa.large_string(), pa.string_view(), pa.null())


def _parquet(url: str, size: int) -> pq.ParquetFile:
    return pq.ParquetFile(_RangedFile(url, size), pre_buffer=False)


class _RangedFile(io.RawIOBase):
    """Fetches what is asked for and no more, and leaves nothing open across a fork."""

    def __init__(self, url: str, size: int) -> None:
        self._url = url
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        self._position = self._size if size < 0 else min(self._size, start + size)
        return _read_range(self._url, start, self._position)


def _read_range(url: str, start: int, stop: int) -> bytes:
    if start >= stop:
        return b""
    data = fetch.retrying(url, lambda: storage.read_bytes(url, start, stop))
    if len(data) != stop - start:
        raise UserError(
            f"{url} gave {len(data)} bytes for a range of {stop - start}. Either it changed while "
            "it was being read, or its server ignores ranges: use a copy that stays as it is."
        )
    return data
