"""TFRecord files as a source. A caption is text, or GPT-2 ids as in DALLE-mtf."""

from collections.abc import Iterator
from typing import Any

from tasks.data.config import DataConfig
from tasks.data.formats import gpt2, tfrecord
from tasks.data.formats.columns import image_column, with_alternatives
from tasks.data.sources import fields
from tasks.data.sources.base import (
    IMAGE_SUFFIXES,
    MALFORMED,
    NO_IMAGE,
    Container,
    Listing,
    Record,
    Reject,
    SourceFile,
)

_SUFFIXES = (".tfrecords", ".tfrecord", ".tfrec")
SUFFIXES = (*_SUFFIXES, *(f"{suffix}.gz" for suffix in _SUFFIXES))
# TensorFlow's own tools put the shard's number last: train.tfrecord-00000-of-00016.
_NUMBERED = ".tfrecord-"


def matches(listing: Listing) -> bool:
    return next(_files(listing), None) is not None


def scan(listing: Listing, config: DataConfig) -> Iterator[Container]:
    for file in _files(listing):
        yield Container(file, read)


def read(file: SourceFile, config: DataConfig) -> Iterator[Record | Reject]:
    with file.open() as stream:
        for item in tfrecord.read(stream, file.name, max_bytes=config.max_record_bytes):
            yield item if isinstance(item, Reject) else _record(item, config)


def _files(listing: Listing) -> Iterator[SourceFile]:
    yield from listing.files(*SUFFIXES)
    if not listing.count(*IMAGE_SUFFIXES):  # No index serves this search: spare large folders.
        yield from (each for each in listing.files(*"0123456789") if _NUMBERED in each.name.lower())


def _record(record: tfrecord.Row, config: DataConfig) -> Record | Reject:
    row: dict[str, Any] = dict(record.features)
    binary = [name for name, values in row.items() if values and isinstance(values[0], bytes)]
    image = image_column({name: row[name][0] for name in binary}, config)
    if image is None:
        return Reject(record.where, NO_IMAGE, fields.describe(row))
    caption = fields.caption_field(row, config)
    if caption and row[caption] and isinstance(row[caption][0], int):
        try:
            row[caption] = gpt2.decode(row[caption])
        except OverflowError as error:
            return Reject(record.where, MALFORMED, f"{caption} is not a caption: {error}")
    if caption == "caption" and not config.caption_column:
        row[caption] = with_alternatives(row[caption], row.get("captions"))
    return fields.to_record(record.where, row[image][0], row, config)
