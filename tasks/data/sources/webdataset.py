"""WebDataset tars as a source."""

from collections.abc import Iterator
from typing import Any, cast

from tasks.data.config import DataConfig
from tasks.data.formats import grouping, webdataset
from tasks.data.formats.columns import with_alternatives
from tasks.data.sources import fields
from tasks.data.sources.base import (
    IMAGE_SUFFIXES,
    NO_IMAGE,
    Container,
    Listing,
    Record,
    Reject,
    SourceFile,
)
from tasks.data.sources.text import decode_text

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_TEXT_EXTENSIONS = (*grouping.TEXT_EXTENSIONS, "cls", "label", "prompt")


def matches(listing: Listing) -> bool:
    # Loose pictures beside an archive are that archive unpacked.
    num_tars = listing.count(*SUFFIXES)
    return num_tars > 0 and num_tars >= listing.count(*IMAGE_SUFFIXES)


def scan(listing: Listing, config: DataConfig) -> Iterator[Container]:
    for file in listing.files(*SUFFIXES):
        yield Container(file, read)


def read(file: SourceFile, config: DataConfig) -> Iterator[Record | Reject]:
    with file.open() as stream:
        for item in webdataset.read(stream, file.name, max_bytes=config.max_record_bytes):
            yield item if isinstance(item, Reject) else to_record(item, config)


def to_record(
    sample: webdataset.Sample, config: DataConfig, *, caption_per_line: bool = True
) -> Record | Reject:
    """A sample's fields are its files and the entries of its JSON file."""
    if config.image_column:
        image = fields.image_field(sample.files, config)
    else:
        image = webdataset.image_field(sample.files)
    if image is None:
        return Reject(sample.where, NO_IMAGE, fields.describe(sample.files))
    metadata = webdataset.metadata(sample)
    row: dict[str, Any] = {**sample.files, **metadata}
    listed = fields.texts(metadata.get("captions") or metadata.get("caption"))
    for name, data in sample.files.items():
        if name.rpartition(".")[2] in _TEXT_EXTENSIONS or name == config.caption_column:
            row[name] = text = _text(data, config)
            # As in a folder, unless the JSON file shows that the lines are one caption.
            if caption_per_line and "\n" in text and fields.texts(text) != listed[:1]:
                row[name] = text.split("\n")
    if "cls" in row:
        row.setdefault("label", row["cls"])
    # The caption file comes first, since that is the one that people edit.
    if (main := webdataset.text_field(sample.files)) and not config.caption_column:
        row["caption"] = with_alternatives(row[main], listed)
    return fields.to_record(sample.where, sample.files[image], row, config, sample.key)


class _Unheard:
    """Stands in for the listing, which a worker does not have, when an encoding is guessed."""

    def note(self, text: str) -> None:
        pass


def _text(data: bytes, config: DataConfig) -> str:
    if data.isascii() and b"\0" not in data and b"\r" not in data:
        return data.decode()
    return decode_text(data, cast(Listing, _Unheard()), config)
