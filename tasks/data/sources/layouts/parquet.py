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
from tasks.data.formats.compression import Watched
from tasks.data.sources import base
from tasks.data.sources.base import Container, Record, Reject, SourceFile, TableRow
from tasks.data.sources.fields import caption_field, describe, image_field, to_record
from tasks.data.sources.listing import Listing
from tasks.data.sources.paths import locate_images

_SUFFIXES = (".parquet", ".pq", ".arrow")
_BATCH_ROWS = 64
_SAMPLED_FILES = 3


def matches(listing: Listing, config: DataConfig) -> bool:
    return listing.count(*_SUFFIXES) > 0


def has_image_column(listing: Listing, config: DataConfig) -> bool:
    files = itertools.islice(listing.files(*_SUFFIXES), _SAMPLED_FILES)
    return any(image_field(row, config) for file in files for row in _first_rows(file, config))


def scan(listing: Listing, config: DataConfig) -> Iterator[Record | Reject | Container]:
    # Hugging Face leaves the results of `map` and `filter` beside a saved dataset.
    files = [f for f in listing.files(*_SUFFIXES) if not re.search(r"\bcache-.*\.arrow", f.name)]
    first = next(filter(None, (_first_rows(file, config) for file in files[:_SAMPLED_FILES])), [])
    for file in files:
        info = listing.beside(file, "dataset_info.json") if file.name.endswith(".arrow") else None
        features = info.read() if info else b""
        if not first or any(_embedded(fields, config) for fields in first):
            yield Container(file, functools.partial(read, features))
        else:
            listing.credit(file)
            yield from locate_images(_rows(file, config, features), listing, file, config)


def read(features: bytes, file: SourceFile, config: DataConfig) -> Iterator[Record | Reject]:
    for row in _rows(file, config, features):
        if isinstance(row, Reject):
            yield row
        elif image := _embedded(row[1], config):
            data, path = image
            yield to_record(row[0], data, row[1], config, path or hashlib.sha256(data).hexdigest())
        else:
            detail = f"no field holds an image's bytes; {describe(row[1])}"
            yield Reject(row[0], base.NO_IMAGE, detail)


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


def _first_rows(file: SourceFile, config: DataConfig) -> list[dict[str, Any]]:
    with contextlib.closing(_rows(file, config, b"")) as rows:
        return [row[1] for row in itertools.islice(rows, _BATCH_ROWS) if isinstance(row, tuple)]


def _rows(
    file: SourceFile, config: DataConfig, features: bytes
) -> Generator[TableRow | Reject, None, None]:
    number = 0
    with file.open() as stream:
        is_arrow_file = stream.read(6) == b"ARROW1"
        stream.seek(0)
        watched = Watched(stream)  # Arrow reports a damaged file and a broken connection alike.
        try:
            if is_arrow_file:
                table = pa.ipc.open_file(watched)
                batches = map(table.get_batch, range(table.num_record_batches))
            elif file.name.lower().endswith(".arrow"):
                batches = pa.ipc.open_stream(watched)
            else:
                batches = pq.ParquetFile(
                    watched, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
                ).iter_batches(_BATCH_ROWS, use_threads=False)
            for batch in batches:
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


@functools.lru_cache(maxsize=4)
def _class_names(described: bytes) -> dict[str, dict[Any, str]]:
    """Hugging Face stores a class as a number, and its name in the file's metadata or beside it."""
    with contextlib.suppress(KeyError, ValueError, TypeError, AttributeError):
        info = json.loads(described)
        return {
            column: {n: name.replace("_", " ") for n, name in enumerate(feature["names"])}
            for column, feature in info.get("info", info)["features"].items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    return {}
