"""A part is what one unit of work leaves in storage: tars, and tables of what it read."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from infra.storage import integrity
from infra.storage.manifest import File, Manifest

PART_KIND = "shard-part"

_TEXT = pa.string()
_NUMBER = pa.int64()
TABLES = {
    # What a file held when it had this stamp. `content` is a hash of its bytes.
    "seen": pa.schema({"url": _TEXT, "stamp": _TEXT, "content": _TEXT}),
    # The records of a container. `captions` is a JSON list.
    "packed": pa.schema(
        {"unit": _TEXT, "place": _TEXT, "name": _TEXT, "captions": _TEXT, "cut": _NUMBER}
        | {"grp": _TEXT, "content": _TEXT, "reason": _TEXT, "detail": _TEXT, "split": _NUMBER}
    ),
    # What some bytes decoded to: an image in a tar, or a reject. `picture` and `srgb` are the
    # `id` and the `srgb` of a `Picture`.
    "contents": pa.schema(
        {"content": _TEXT, "picture": _TEXT, "width": _NUMBER, "height": _NUMBER, "tar": _TEXT}
        | {"record": _NUMBER, "offset": _NUMBER, "size": _NUMBER, "reason": _TEXT, "detail": _TEXT}
        | {"srgb": _TEXT}
    ),
}
# Only `tessera check` has these made, and no history holds them.
FINGERPRINTS = "fingerprints"
FINGERPRINTS_SCHEMA = pa.schema({"picture": _TEXT, "fingerprint": pa.binary()})


@dataclass(frozen=True)
class Tar:
    """`name` is what `contents` calls it. It is given before the tar's hash is known."""

    name: str
    file: File
    num_records: int
    held_out: bool = False
    """The split that its images were in when it was written. The indexes decide."""


def describe_tars(tars: Iterable[Tar]) -> tuple[dict[str, File], list[dict[str, Any]]]:
    """The files, and the `tars` detail, for a part's manifest."""
    tars = list(tars)
    details = [
        {"name": tar.name, "records": tar.num_records, "held_out": tar.held_out} for tar in tars
    ]
    return {tar.name: tar.file for tar in tars}, details


def tars_of(part: Manifest) -> list[Tar]:
    return [
        Tar(e["name"], part.files[e["name"]], e["records"], e.get("held_out", False))
        for e in part.details["tars"]
    ]


def lost_files(files: Iterable[File]) -> set[File]:
    """Those that are gone or damaged."""
    return set(integrity.damaged(files))
