"""A source as rows of MDS that keep all their original columns."""

import base64
import dataclasses
import json
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from infra.errors import UserError
from tasks.data.config import DataConfig
from tasks.data.formats import mds
from tasks.data.sources import fields
from tasks.data.sources.base import MALFORMED, Reject
from tasks.data.sources.layouts import mds as mds_source
from tasks.precompute.inputs import PAIR_COLUMNS, ImageInput, Inputs, MdsSample

_SCRIPT_CAPTION = "DESCRIPTION"  # The column that MosaicML's script reads.
_OUR_COLUMNS = {column.name for column in PAIR_COLUMNS}
_ABSENT = {"json": b"null", "bytes": b""}


def original_rows(inputs: Inputs, subdirs: Sequence[str]) -> Iterator[MdsSample | Reject]:
    """Yield the rows of MDS as they are stored, or a row for each caption of another source."""
    for listing, name in inputs.listings:
        if name == "mds":
            for each in mds_source.shards(listing):
                inputs.row_counts.num_rows += 1 if isinstance(each, Reject) else each.shard.num_rows
        elif subdirs:
            raise UserError("Subdirectories can be chosen only in MDS. Name them in the source.")
        else:
            inputs.count(listing, name)
    yield from inputs.missing
    encodings: dict[str, str] = {}
    for listing, name in inputs.listings:
        for item in mds_source.shards(listing) if name == "mds" else inputs.images(listing, name):
            if isinstance(item, Reject):
                yield item
            elif isinstance(item, ImageInput):
                yield from _image_rows(item, encodings)
            else:
                yield from _mds_rows(item, _folder(item, subdirs), inputs.config)


def _image_rows(image: ImageInput, encodings: dict[str, str]) -> Iterator[MdsSample]:
    """Yield a row for each of an image's captions, with the record's other fields as columns.

    `encodings` gathers the columns met so far, so that a gap in one does not end a shard.
    """
    values = {}
    for field, value in image.record.fields.items():
        is_caption = field == "caption" and fields.texts(value) == image.record.captions
        if value is None or is_caption or _holds(value, image.image):
            continue
        name = f"original_{field}" if field in _OUR_COLUMNS else str(field)
        binary = isinstance(value, bytes)
        encodings[name] = "bytes" if binary else "json"
        values[name] = value if binary else json.dumps(value, default=_as_text).encode()
    values = {name: _ABSENT[encoding] for name, encoding in encodings.items()} | values
    for row in image.rows():
        columns = (*row.columns, *(mds.Column(*each) for each in encodings.items()))
        yield dataclasses.replace(row, values=row.values | values, columns=columns)


def _holds(value: Any, image: bytes) -> bool:
    """Tell whether a field is the image: bare, in a TFRecord's list, or in a Parquet struct."""
    if isinstance(value, Mapping):
        value = list(value.values())
    return any(each is image for each in value) if isinstance(value, list) else value is image


def _as_text(value: Any) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _folder(stored: mds_source.Stored, subdirs: Sequence[str]) -> str:
    """Return a shard's folder within the source. A listing's names start inside what was listed."""
    shared = posixpath.commonpath(subdirs) if subdirs else ""
    folder = posixpath.join(shared, posixpath.dirname(stored.name)).rstrip("/")
    if posixpath.isabs(folder) or "://" in folder or ".." in folder.split("/"):
        raise UserError(f"{stored.name} lies outside the source's folder. Name its own folder.")
    return folder


def _mds_rows(
    stored: mds_source.Stored, folder: str, config: DataConfig
) -> Iterator[MdsSample | Reject]:
    column = None if config.caption_template else _caption_column(stored, config)
    for row in mds_source.rows(stored, config):
        if isinstance(row, Reject):
            yield row
        elif isinstance(caption := _caption(row, stored.shard, column, config), Reject):
            yield caption
        else:
            yield MdsSample(row.where, caption, row.values, stored.shard.columns, folder)


def _caption_column(stored: mds_source.Stored, config: DataConfig) -> str:
    names = [column.name for column in stored.shard.columns]
    if _SCRIPT_CAPTION in names and not config.caption_column:
        return _SCRIPT_CAPTION
    if (found := fields.caption_field(names, config)) is None:
        raise UserError(
            f"{stored.name} has no {config.caption_column or 'caption'} column: "
            f"{fields.describe(names)}. Name the right one with --caption-column."
        )
    return found


def _caption(
    row: mds.EncodedSample, shard: mds.Shard, column: str | None, config: DataConfig
) -> str | Reject:
    """Return the caption as it is stored, even if empty: every row of MDS keeps its place."""
    values = mds_source.Values(row, shard, config)
    try:
        if column is None:
            record = fields.to_record(row.where, b"", values, config)
            return record if isinstance(record, Reject) else record.captions[0]
        value = values.decode(column)
    except mds_source.BadValueError as error:
        return Reject(row.where, MALFORMED, str(error))
    if values.encodings[column] == "str":
        return value
    return next(iter(fields.texts(value)), "")
