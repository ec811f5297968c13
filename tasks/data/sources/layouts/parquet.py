"""Parquet and Arrow files with images inside, as Hugging Face stores them, or paths to them."""

import contextlib
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Generator, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tasks.data.config import DataConfig
from tasks.data.formats.compression import WatchedStream
from tasks.data.sources import base
from tasks.data.sources.base import Container, Record, Reject, SourceFile, TableRow
from tasks.data.sources.fields import caption_field, describe, image_field, to_record
from tasks.data.sources.listing import Listing
from tasks.data.sources.tables import Table
from tasks.data.sources.tables.paths import locate_images

_SUFFIXES = (".parquet", ".pq", ".arrow")
_BATCH_ROWS = 64
_SAMPLED_FILES = 3


def matches(listing: Listing, config: DataConfig) -> bool:
    return listing.count(*_SUFFIXES) > 0


def has_image_column(listing: Listing, config: DataConfig) -> bool:
    """Return whether the first Parquet or Arrow files have the column for images."""
    files = itertools.islice(listing.files(*_SUFFIXES), _SAMPLED_FILES)
    return any(image_field(row, config) for file in files for row in _first_rows(file, config))


def scan(listing: Listing, config: DataConfig) -> Iterator[Record | Reject | Container]:
    """Yield a container for each file with images inside, or the records of files of paths."""
    # Hugging Face leaves the results of `map` and `filter` beside a saved dataset.
    files = [f for f in listing.files(*_SUFFIXES) if not re.search(r"\bcache-.*\.arrow", f.name)]
    first = next(filter(None, (_first_rows(file, config) for file in files[:_SAMPLED_FILES])), [])
    # Files that give no row are left to the workers, whose rejects then say why.
    has_images_inside = not first or any(_embedded_image(fields, config) for fields in first)
    for file in files:
        info = listing.beside(file, "dataset_info.json") if file.name.endswith(".arrow") else None
        features = info.read() if info else b""
        if has_images_inside:
            yield Container(file, functools.partial(read, features))
        else:
            table = Table.of(_rows(file, config, features))
            yield from locate_images(table, listing, file, config)


def read(features: bytes, file: SourceFile, config: DataConfig) -> Iterator[Record | Reject]:
    """Yield the records of a file with images inside. `features` is its `dataset_info.json`."""
    for row in _rows(file, config, features):
        if isinstance(row, Reject):
            yield row
            continue
        where, fields = row
        if image := _embedded_image(fields, config):
            data, path = image
            yield to_record(where, data, fields, config, path or hashlib.sha256(data).hexdigest())
        else:
            yield Reject(
                where, base.NO_IMAGE, f"no field holds an image's bytes; {describe(fields)}"
            )


def _embedded_image(fields: dict[str, Any], config: DataConfig) -> tuple[bytes, str | None] | None:
    """Return the bytes of a row's image and the path that they came from, if it holds one."""
    binary: dict[str, tuple[bytes, str | None]] = {}
    for name, value in fields.items():
        if isinstance(value, bytes):
            binary[name] = value, None
        elif isinstance(value, dict) and isinstance(value.get("bytes"), bytes):
            binary[name] = value["bytes"], value.get("path")
    # A lone column of bytes is the image, unless the user or a usual name points elsewhere.
    if len(binary) == 1 and not config.image_column and image_field(fields, config) is None:
        return binary.popitem()[1]
    return binary.get(image_field(binary, config) or "")


def _first_rows(file: SourceFile, config: DataConfig) -> list[dict[str, Any]]:
    with contextlib.closing(_rows(file, config, b"")) as rows:
        return [row[1] for row in itertools.islice(rows, _BATCH_ROWS) if isinstance(row, tuple)]


def _rows(
    file: SourceFile, config: DataConfig, features: bytes
) -> Generator[TableRow | Reject, None, None]:
    """Yield a file's rows with their classes named, and a reject if the rest is unreadable."""
    number = 0
    with file.open() as stream:
        is_arrow_file = stream.read(6) == b"ARROW1"
        stream.seek(0)
        watched = WatchedStream(stream)  # Arrow reports damage and a broken connection alike.
        try:
            for batch in _batches(watched, file, is_arrow_file):
                labels = _class_names((batch.schema.metadata or {}).get(b"huggingface", features))
                for fields in batch.to_pylist():
                    number += 1
                    for column, names in labels.items():
                        fields[column] = names.get(fields.get(column))
                        if len(labels) == 1 and not caption_field(fields, config):
                            fields["label"] = fields[column]
                    # img2dataset keeps a row for each URL that failed. Its tars leave them out.
                    if fields.get("status") not in ("failed_to_download", "failed_to_resize"):
                        yield f"{file.name}:{number}", fields
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            if watched.failed:
                raise
            detail = f"unreadable after row {number} ({str(error).splitlines()[0]})"
            reason = base.BAD_CHECKSUM if "CRC" in detail else base.TRUNCATED
            yield Reject(file.name, reason, detail)


def _batches(
    stream: WatchedStream, file: SourceFile, is_arrow_file: bool
) -> Iterator[pa.RecordBatch]:
    """Open Parquet, or either of Arrow's formats: the one for files and the one for streams."""
    if is_arrow_file:
        table = pa.ipc.open_file(stream)
        return map(table.get_batch, range(table.num_record_batches))
    if file.has_suffix(".arrow"):
        return pa.ipc.open_stream(stream)
    table = pq.ParquetFile(
        stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
    )
    return table.iter_batches(_BATCH_ROWS, use_threads=False)


@functools.lru_cache(maxsize=4)
def _class_names(described: bytes) -> dict[str, dict[Any, str]]:
    """Return the name of each class number, by column, from Hugging Face's description.

    That description is in a file's metadata, or in a `dataset_info.json` beside it.
    """
    with contextlib.suppress(KeyError, ValueError, TypeError, AttributeError):
        info = json.loads(described)
        return {
            column: {n: name.replace("_", " ") for n, name in enumerate(feature["names"])}
            for column, feature in info.get("info", info)["features"].items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    return {}
