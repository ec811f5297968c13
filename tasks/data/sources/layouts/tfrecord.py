"""TFRecord files as a source. A caption is text, or GPT-2 ids as in DALLE-mtf."""

from collections.abc import Iterator
from typing import Any

from infra.text import TextError
from tasks.data.config import DataConfig
from tasks.data.formats import gpt2, tfrecord
from tasks.data.formats.columns import image_column, with_alternatives
from tasks.data.sources import base, fields
from tasks.data.sources.base import IMAGE_SUFFIXES, Container, Record, Reject, SourceFile
from tasks.data.sources.listing import Listing

_SUFFIXES = (".tfrecords", ".tfrecord", ".tfrec")
SUFFIXES = (*_SUFFIXES, *(f"{suffix}.gz" for suffix in _SUFFIXES))
# TensorFlow's own tools put the shard's number last: train.tfrecord-00000-of-00016.
_NUMBERED = ".tfrecord-"


def matches(listing: Listing, config: DataConfig) -> bool:
    return next(_files(listing), None) is not None


def scan(listing: Listing, config: DataConfig) -> Iterator[Container]:
    return (Container(file, read) for file in _files(listing))


def read(file: SourceFile, config: DataConfig) -> Iterator[Record | Reject]:
    with file.open() as stream:
        for item in tfrecord.read(stream, file.name, max_bytes=config.max_record_bytes):
            yield item if isinstance(item, Reject) else _record(item, config)


def _files(listing: Listing) -> Iterator[SourceFile]:
    yield from listing.files(*SUFFIXES)
    if not listing.count(*IMAGE_SUFFIXES):  # No index serves this search: spare large folders.
        yield from (each for each in listing.files(*"0123456789") if _NUMBERED in each.name.lower())


def _record(record: tfrecord.Features, config: DataConfig) -> Record | Reject:
    row: dict[str, Any] = dict(record.features)
    binary = [name for name, values in row.items() if values and isinstance(values[0], bytes)]
    image = image_column({name: row[name][0] for name in binary}, config)
    if image is None:
        return Reject(record.where, base.NO_IMAGE, fields.describe(row))
    caption = fields.caption_field(row, config)
    try:
        if caption and row[caption] and isinstance(row[caption][0], int):
            row[caption] = gpt2.decode(row[caption])
        if caption == "caption" and not config.caption_column:
            row[caption] = with_alternatives(row[caption], row.get("captions"), config)
    except (OverflowError, TextError) as error:
        return Reject(record.where, base.MALFORMED, f"{caption} is not a caption: {error}")
    return fields.to_record(record.where, row[image][0], row, config)
