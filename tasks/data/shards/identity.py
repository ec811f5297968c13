"""An image's id, which decides its side of the held-out split and tells its copies."""

import contextlib
import hashlib
from typing import Literal

from PIL import ExifTags, Image

from infra import storage
from tasks.data.config import DataConfig

HASH_DIGITS = 24
_MARK = "ids-of-originals"
_JPEG_METADATA = {bytes([0xFF, marker]) for marker in (*range(0xE0, 0xF0), 0xFE)}


def short_hash(*pieces: bytes) -> str:
    found = hashlib.sha256()
    for piece in pieces:
        found.update(piece)
    return found.hexdigest()[:HASH_DIGITS]


def ids_under(root: str, config: DataConfig, *, claim: bool) -> Literal["original", "resized"]:
    """What `data.image_ids` means in a storage root. With `claim`, an empty one is marked as new.

    It goes by the root and not by the source, since a source that has moved or grown must not hold
    out what the root's models were trained on.
    """
    names = storage.list_names(storage.join(root, "shards"))
    found: Literal["original", "resized"] = (
        "resized" if names and _MARK not in names else "original"
    )
    chosen = found if config.image_ids == "auto" else config.image_ids
    if claim and not names and chosen == "original":
        storage.write_bytes(storage.join(root, "shards", _MARK), b"")
    return chosen


def id_of_jpeg(data: bytes, opened: Image.Image) -> str:
    """A hash of the compressed picture and its rotation, which editing its tags leaves alone."""
    start = 2
    orientation = 1
    while data[start : start + 2] in _JPEG_METADATA:
        start += 2 + int.from_bytes(data[start + 2 : start + 4])
    with contextlib.suppress(Exception):  # As in decoding, broken EXIF means no rotation.
        orientation = "exif" in opened.info and opened.getexif()[ExifTags.Base.Orientation]
    return short_hash(b"%d" % orientation if orientation in range(2, 9) else b"", data[start:])


def id_of_pixels(decoded: Image.Image) -> str:
    return short_hash(f"{decoded.size}".encode(), decoded.tobytes())
