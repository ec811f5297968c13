"""The rows of the tables that sharding keeps, and the rules for a row's captions and split.

The names of the fields are those of stored columns.
"""

import json
from typing import Any, NamedTuple

import pyarrow as pa

from tasks.data.scratch import printable, rank

RANKS = 2**60  # Every rank and every split score is below this.
# The groups of the rows that a source's own split has placed. A column's value has no line feed.
TRAINED_ON = "\ntrain"
HELD_OUT = "\neval"
SIDES = (TRAINED_ON, HELD_OUT)


class Row(NamedTuple):
    """One mention of an image in a source. It ends with either a `content` or a `reason`."""

    held_out: int
    """1 if it comes from `data.eval_source`."""
    rank: int
    """A hash of its name. `data.max_samples` keeps the lowest."""
    place: str
    """Where a person would look for it, such as "captions.jsonl:12"."""
    name: str
    captions: str | None = None
    """A JSON list."""
    cut: int = 0
    """How many of its captions were too long."""
    grp: str | None = None
    """Its value of `data.group_column`, or one of `SIDES`."""
    url: str | None = None
    stamp: str | None = None
    size: int | None = None
    unit: str | None = None
    """The unit that read its container, for a row that has no file of its own."""
    content: str | None = None
    reason: str | None = None
    detail: str | None = None
    split: int = 0
    """1 if its captions are the lines of one file, and 2 if its lines were taken for one text."""
    source: int = 0
    """Its source's place in `Ledger.sources`."""
    key: int | None = None
    """A hash of all that the source says of it but its place, or a hash of its container."""


class SeenFile(NamedTuple):
    """What a file held when it had this stamp."""

    url: str
    stamp: str
    content: str


class PackedRecord(NamedTuple):
    """A record of a container, such as a WebDataset tar. Its fields become those of a `Row`."""

    unit: str
    place: str
    name: str
    captions: str | None = None
    cut: int = 0
    grp: str | None = None
    content: str | None = None
    reason: str | None = None
    detail: str | None = None
    split: int = 0


class Content(NamedTuple):
    """What the bytes of a file decoded to: an image in a tar, or a reject."""

    content: str
    """A hash of the bytes."""
    picture: str | None = None
    """The image's id."""
    width: int | None = None
    height: int | None = None
    tar: str | None = None
    record: int | None = None
    offset: int | None = None
    size: int | None = None
    reason: str | None = None
    detail: str | None = None
    srgb: str | None = None
    """The image's `DecodedImage.srgb_id`."""


def schema_of(row_type: Any) -> pa.Schema:
    """Make the Parquet schema for one of the kinds of row above."""
    fields = row_type.__annotations__.items()
    return pa.schema(
        {name: pa.string() if issubclass(str, t) else pa.int64() for name, t in fields}
    )


# What workers find out. A source's history keeps these, so that no file is read twice.
TABLES = {
    "seen": schema_of(SeenFile),
    "packed": schema_of(PackedRecord),
    "contents": schema_of(Content),
}


def stored_captions(captions: tuple[str, ...], max_length: int) -> tuple[str, int]:
    """Return a record's captions as a JSON list, and how many of them had to be cut."""
    kept = [printable(cut_caption(caption, max_length)) for caption in captions]
    return json.dumps(kept), sum(len(caption) > max_length for caption in captions)


def cut_caption(caption: str, max_length: int) -> str:
    """Shorten a caption that is too long, at a space if there is one in the second half."""
    if len(caption) <= max_length:
        return caption
    space = caption.rfind(" ", max_length // 2, max_length + 1)
    return caption[: space if space > 0 else max_length]


def split_score(image_id: str, group: str | None) -> int:
    """Score an image. It is held out if this is below `eval_fraction * RANKS`, with no seed."""
    if group in SIDES:  # The scores stay apart, so that one image can move if a side is empty.
        offset = int(image_id[:7], 16)
        return offset if group == HELD_OUT else RANKS - 1 - offset
    return int(image_id[:15], 16) if group is None else rank(group)
