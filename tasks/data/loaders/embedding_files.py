"""Reading rows of numbered `.npy` and Parquet files, by fetching only their ranges of bytes."""

import functools
import io
import itertools
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.spec import AbstractBufferedFile

from infra import storage
from infra.errors import UserError
from infra.storage import fetch

_NPY_HEADER_BYTES = 4096
_CACHED_ROW_GROUPS = 8


@dataclass(frozen=True)
class _File:
    url: str
    size: int
    num_rows: int

    @property
    def numbers(self) -> tuple[int, ...]:
        """The last number in the name, which pairs `img_emb_07.npy` with `metadata_07.parquet`."""
        return tuple(map(int, re.findall(r"\d+", posixpath.basename(self.url))))[-1:]


@dataclass(frozen=True)
class _Array(_File):
    width: int
    dtype: np.dtype[Any]
    offset: int
    """The byte at which the first row starts."""


@dataclass(frozen=True)
class _Table(_File):
    group_starts: tuple[int, ...]
    """The first row of each row group, and then the number of rows."""


class _Rows:
    """Several files as one table. Empty files keep their place, so that pairs do not shift."""

    def __init__(self, files: Sequence[_File]) -> None:
        self.files = files
        # The first row of each file, and then the number of rows.
        self.starts = np.cumsum([0, *(file.num_rows for file in files)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def _runs(self, rows: np.ndarray) -> Iterator[tuple[Any, int, int]]:
        """Cut ascending rows into runs without gaps. Yield each one's file, start and stop."""
        owners = np.searchsorted(self.starts, rows, side="right") - 1
        breaks = np.flatnonzero((np.diff(rows) != 1) | (np.diff(owners) != 0)) + 1
        for first, stop in itertools.pairwise([0, *breaks.tolist(), len(rows)]):
            start = int(rows[first] - self.starts[owners[first]])
            yield self.files[owners[first]], start, start + stop - first


class Embeddings(_Rows):
    """The `.npy` files of a folder, as one array of [rows, width]."""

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
        """Fetch ascending rows as float32 [len(rows), width]."""
        return np.concatenate(
            list(fetch.concurrently(self._read, self._runs(rows))), dtype=np.float32
        )

    def _read(self, run: tuple[_Array, int, int]) -> np.ndarray:
        file, start, stop = run
        row_bytes = self.width * file.dtype.itemsize
        data = _read_range(
            file.url, file.offset + start * row_bytes, file.offset + stop * row_bytes
        )
        return np.frombuffer(data, file.dtype).reshape(-1, self.width)


class Captions(_Rows):
    """One column of text in the Parquet files of a folder."""

    def __init__(self, url: str, column: str) -> None:
        super().__init__(_describe(url, ".parquet", functools.partial(_describe_table, column)))
        self.column = column

    def take(self, rows: np.ndarray) -> list[str]:
        """Fetch the captions of ascending rows. A null is an empty caption."""
        captions: list[str] = []
        for file, start, stop in self._runs(rows):
            for group, (first, end) in enumerate(itertools.pairwise(file.group_starts)):
                if max(start, first) < min(stop, end):
                    values = _row_group(self, file, group)[max(0, start - first) : stop - first]
                    captions += (each or "" for each in values.to_pylist())
        return captions


@functools.lru_cache(_CACHED_ROW_GROUPS)
def _row_group(captions: Captions, file: _Table, group: int) -> pa.ChunkedArray:
    """Fetch a row group's captions. The key has `captions`, so a new loader reads files anew."""
    table = _parquet(file.url, file.size).read_row_group(
        group, [captions.column], use_threads=False
    )
    return table.column(0)


def check_pairs(images: Embeddings, others: Embeddings | Captions) -> None:
    """Check that two folders agree file by file, since their rows are paired by position."""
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


def _describe(url: str, suffix: str, describe: Callable[[str, int], _File]) -> list[_File]:
    """Call `describe` with the URL and the size of each file in a folder, in order."""
    url = storage.absolute(url)
    sizes = {}
    for name, info in storage.find(url).items():
        file = storage.join(url, name)  # `url` may name one file, and `name` is then empty.
        hidden = any(part.startswith((".", "__MACOSX")) for part in name.split("/"))
        if file.lower().endswith(suffix) and not hidden:
            # A web server's listing has no sizes.
            sizes[file] = info["size"] or storage.filesystem(file)[0].size(file)
    if not sizes:
        raise UserError(f"There is no {suffix} file in {url}. Name the folder that holds them.")
    urls = sorted(sizes)
    _check_order(urls)
    return list(fetch.concurrently(lambda each: describe(each, sizes[each]), urls))


def _check_order(urls: list[str]) -> None:
    """Refuse names such as `2.npy` and `10.npy`, whose order depends on who sorts them."""

    def by_number(url: str) -> list[str | int]:
        return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d+)", url))]

    for first, second in itertools.pairwise(urls):
        if not by_number(first) < by_number(second):
            raise UserError(
                f"The order of {first} and {second} depends on whether their names are read as "
                "text or as numbers. Pad every file's number with zeros to the same width."
            )


def _describe_array(url: str, size: int) -> _Array:
    """Read a `.npy` file's header, and check that the file holds whole rows of floats."""
    header = io.BytesIO(_read_range(url, 0, min(size, _NPY_HEADER_BYTES)))
    try:
        major, _ = np.lib.format.read_magic(header)
        # Version 3 differs from version 2 only in the encoding of field names.
        read_header = getattr(np.lib.format, f"read_array_header_{min(major, 2)}_0")
        shape, is_fortran, dtype = read_header(header)
    except (ValueError, AttributeError, SyntaxError) as error:
        raise UserError(f"{url} is not a NumPy file ({error}). Restore or remove it.") from None
    if shape == (0,):  # An empty list of embeddings was saved.
        shape = (0, 0)
    if len(shape) != 2 or dtype.kind != "f" or is_fortran:
        order = " in Fortran order" if is_fortran else ""
        raise UserError(
            f"{url} holds {dtype} {shape}{order}. Save embeddings as floats of shape "
            "(rows, width) in C order."
        )
    num_rows, width = shape
    needed = header.tell() + num_rows * width * dtype.itemsize
    if size < needed:
        raise UserError(f"{url} is cut short: it has {size} of {needed} bytes. Restore it.")
    return _Array(url, size, num_rows, width, dtype, header.tell())


def _describe_table(column: str, url: str, size: int) -> _Table:
    """Read a Parquet file's footer, and check that the file has a column of captions."""
    try:
        file = _parquet(url, size)
    except pa.ArrowInvalid as error:
        raise UserError(f"{url} is cut short or is not Parquet ({error}). Restore it.") from None
    metadata = file.metadata
    text_columns = [field.name for field in file.schema_arrow if _is_text(field.type)]
    if metadata.num_rows and column not in text_columns:
        raise UserError(
            f"{url} has no column of text called {column}. Set caption_column to one of: "
            + ", ".join(text_columns)
        )
    counts = (metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
    return _Table(url, size, metadata.num_rows, tuple(itertools.accumulate(counts, initial=0)))


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return kind in (pa.string(), pa.large_string(), pa.string_view(), pa.null())


def _parquet(url: str, size: int) -> pq.ParquetFile:
    return pq.ParquetFile(_RangedFile(None, url, size=size, cache_type="none"), pre_buffer=False)


class _RangedFile(AbstractBufferedFile):
    """A file that fetches what is asked for and no more, and leaves nothing open across a fork."""

    def _fetch_range(self, start: int, end: int) -> bytes:
        return _read_range(self.path, start, min(end, self.size))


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
