"""Parquet files with the images inside, as Hugging Face stores them, or with paths to them."""

import contextlib
import hashlib
import itertools
import json
from collections.abc import Generator, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from tasks.data.config import DataConfig
from tasks.data.sources.base import (
    BAD_CHECKSUM,
    NO_IMAGE,
    TRUNCATED,
    Container,
    Listing,
    Record,
    Reject,
    SourceFile,
)
from tasks.data.sources.fields import describe, image_field, to_record
from tasks.data.sources.json_rows import Row
from tasks.data.sources.paths import locate_images

_SUFFIXES = (".parquet", ".pq")
_BATCH_ROWS = 64
_SAMPLED_FILES = 3


def matches(listing: Listing) -> bool:
    return listing.count(*_SUFFIXES) > 0


def scan(listing: Listing, config: DataConfig) -> Iterator[Record | Reject | Container]:
    files = list(listing.files(*_SUFFIXES))
    answers = (_holds_images(file, config) for file in files[:_SAMPLED_FILES])
    embedded = next((answer for answer in answers if answer is not None), True)
    for file in files:
        if embedded:
            yield Container(file, read)
        else:
            yield from locate_images(_rows(file), listing, file, config)


def read(file: SourceFile, config: DataConfig) -> Iterator[Record | Reject]:
    for row in _rows(file):
        if isinstance(row, Reject):
            yield row
            continue
        where, fields = row
        if (image := _embedded(fields, config)) is None:
            yield Reject(where, NO_IMAGE, f"no field holds an image's bytes; {describe(fields)}")
        else:
            data, path = image
            yield to_record(where, data, fields, config, path or hashlib.sha256(data).hexdigest())


def _embedded(fields: dict[str, Any], config: DataConfig) -> tuple[bytes, str | None] | None:
    """An image's bytes, and the path that they came from."""
    found = {}
    for name, value in fields.items():
        data, path = (
            (value.get("bytes"), value.get("path")) if type(value) is dict else (value, None)
        )
        if isinstance(data, bytes):
            found[name] = data, path
    chosen = image_field(found, config)
    if chosen is None and len(found) == 1 and not config.image_column:
        chosen = next(iter(found)) if image_field(fields, config) is None else None
    return found.get(chosen or "")


def _holds_images(file: SourceFile, config: DataConfig) -> bool | None:
    """Whether the first rows have bytes rather than paths; None if they cannot be read."""
    with contextlib.closing(_rows(file)) as rows:
        first = [row[1] for row in itertools.islice(rows, _BATCH_ROWS) if isinstance(row, tuple)]
    return any(_embedded(fields, config) for fields in first) if first else None


def _rows(file: SourceFile) -> Generator[Row | Reject, None, None]:
    number = 0
    with file.open() as stream:
        watched = _Watched(stream)
        try:
            table = pq.ParquetFile(
                watched, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
            )
            labels = _class_names(table.schema_arrow)
            for batch in table.iter_batches(_BATCH_ROWS, use_threads=False):
                for fields in batch.to_pylist():
                    number += 1
                    for column, names in labels.items():
                        fields[column] = names.get(fields.get(column))
                    yield f"{file.name}:{number}", fields
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            if watched.failed:
                raise
            detail = f"unreadable after row {number} ({str(error).splitlines()[0]})"
            yield Reject(file.name, BAD_CHECKSUM if "CRC" in detail else TRUNCATED, detail)


class _Watched:
    """Arrow reports a damaged file and a broken connection alike. This tells them apart."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.failed = stream, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def read(self, size: int = -1) -> bytes:
        self.failed = True
        data = self._stream.read(size)
        self.failed = False
        return data


def _class_names(schema: pa.Schema) -> dict[str, dict[Any, str]]:
    """Hugging Face stores a class as a number, and its name in the file's metadata."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {
            column: {n: name.replace("_", " ") for n, name in enumerate(feature["names"])}
            for column, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    except (KeyError, ValueError, TypeError, AttributeError):
        return {}
