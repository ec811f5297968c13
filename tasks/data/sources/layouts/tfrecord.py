"""TFRecord files as a source. A caption is text, or GPT-2 ids as in DALLE-mtf."""

from collections.abc import Iterator
from typing import Any

from infra.text import TextError
from tasks.data.config import DataConfig
from tasks.data.formats import gpt2, tfrecord
from tasks.data.sources import base, fields
from tasks.data.sources.base import Container, Record, Reject, SourceFile
from tasks.data.sources.listing import Listing

_SUFFIXES = (".tfrecords", ".tfrecord", ".tfrec")
SUFFIXES = (*_SUFFIXES, *(f"{suffix}.gz" for suffix in _SUFFIXES))
# TensorFlow's own tools put the shard's number last: train.tfrecord-00000-of-00016.
_NUMBERED = ".tfrecord-"


def matches(listing: Listing, config: DataConfig) -> bool:
    return any(_files(listing))


def scan(listing: Listing, config: DataConfig) -> Iterator[Container]:
    return (Container(file, read) for file in _files(listing))


def read(file: SourceFile, config: DataConfig) -> Iterator[Record | Reject]:
    with file.open() as stream:
        for item in tfrecord.read(stream, file.name, max_bytes=config.max_record_bytes):
            yield item if isinstance(item, Reject) else _record(item, config)


def _files(listing: Listing) -> Iterator[SourceFile]:
    """Yield the files with a TFRecord's suffix, and those that end in a shard's number."""
    yield from listing.files(*SUFFIXES)
    if not listing.num_images:  # No index serves this search: spare large folders.
        yield from (each for each in listing.files(*"0123456789") if _NUMBERED in each.name.lower())


def _record(record: tfrecord.Features, config: DataConfig) -> Record | Reject:
    """Make a record from a `tf.train.Example`, each of whose features is a list."""
    row: dict[str, Any] = dict(record.features)
    binary = {name: each[0] for name, each in row.items() if each and isinstance(each[0], bytes)}
    image = fields.binary_image_field(binary, config)
    if image is None:
        return Reject(record.where, base.NO_IMAGE, fields.describe(row))
    caption = fields.caption_field(row, config)
    try:
        if caption and row[caption] and isinstance(row[caption][0], int):
            row[caption] = gpt2.decode(row[caption])
        if caption == "caption" and not config.caption_column:
            row[caption] = fields.with_alternatives(row[caption], row.get("captions"), config)
    except (OverflowError, TextError) as error:
        return Reject(record.where, base.MALFORMED, f"{caption} is not a caption: {error}")
    return fields.to_record(record.where, binary[image], row, config)
