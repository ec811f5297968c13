"""The thumbnails and descriptors of a tar's images, which are kept in two files beside the tar.

They are a cache, and so in no manifest. Where they are missing or damaged, they are made again from
the tar. They stay for as long as it does, so they outlive the source's files: a model's training
images can be recognised after they have been deleted.
"""

import contextlib
import io
import math
import posixpath
import zipfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from infra import storage
from infra.errors import UserError
from infra.images import ImagePolicy
from infra.storage.manifest import DamagedError, File, Manifest
from tasks.data.dedup.thumbnails import UNKNOWN, Original, Thumbnails, describe, from_bytes, shrink
from tasks.data.shards import iter_records, read_index

_VERSION = 1  # Raise it when `shrink` or `describe` would give other numbers.
_IMAGES_AT_ONCE = 64
_LOSSLESS_SUFFIXES = (".png", ".bmp", ".tif", ".tiff", ".ppm", ".pgm")
_JPEG_REDUCTIONS = (8, 4, 2)


@dataclass(frozen=True)
class StoredImages:
    """Some of the images in a tar."""

    tar: File
    policy: ImagePolicy
    records: Sequence[int] | np.ndarray


def store_thumbnails(tar: File, thumbnails: Thumbnails) -> None:
    """Write both files. A search reads every tar's descriptors, and few tars' thumbnails."""
    _write(tar, "thumbnails", pixels=thumbnails.pixels, originals=thumbnails.originals)
    _write(tar, "descriptors", descriptors=describe(thumbnails).astype(np.float16))


def find_thumbnails(tar: File) -> Thumbnails | None:
    arrays = _read(tar, "thumbnails")
    return Thumbnails(**arrays) if arrays else None


def find_descriptors(tar: File) -> np.ndarray | None:
    return _read(tar, "descriptors").get("descriptors")


def read_thumbnails(images: StoredImages) -> Thumbnails:
    """Return the thumbnails of some stored images, making them first if their tar has none."""
    of_whole_tar = find_thumbnails(images.tar) or _make_thumbnails(images)
    return of_whole_tar[np.asarray(images.records, np.int64)]


def make_descriptors(images: StoredImages) -> np.ndarray:
    """Make and store the descriptors of the whole tar that these images are in."""
    return describe(_make_thumbnails(images)).astype(np.float16)


def _make_thumbnails(images: StoredImages) -> Thumbnails:
    """Make the thumbnails of the whole tar, and store both files if that is allowed."""
    thumbnails = find_thumbnails(images.tar)
    if thumbnails is None:
        batches = iter_records(images.tar, images.policy, _IMAGES_AT_ONCE)
        pixels = [shrink(image) for batch in batches for image in batch]
        originals = _trace_originals(images)
        thumbnails = from_bytes(pixels, [originals.get(n, UNKNOWN) for n in range(len(pixels))])
    with contextlib.suppress(OSError, UserError):  # An ancestor may lie in read-only storage.
        store_thumbnails(images.tar, thumbnails)
    return thumbnails


def _trace_originals(images: StoredImages) -> dict[int, Original]:
    """Work out what each record of a tar was decoded from, by the tables that sharding keeps.

    Without this, images that are merely alike would all be allowed the blur and the shift of a
    smaller copy. A tar's own part has the tables, unless it was merged. So may a history.
    """
    part = posixpath.dirname(images.tar.url)
    histories = storage.join(part, "../../sources")
    for folder in [
        part,
        *(storage.join(histories, name) for name in storage.list_names(histories)),
    ]:
        with contextlib.suppress(DamagedError):
            manifest = Manifest.find(folder)
            if manifest and (originals := _originals_in(manifest, images)):
                return originals
    return {}


def _originals_in(manifest: Manifest, images: StoredImages) -> dict[int, Original]:
    tar_names = [name for name, file in manifest.files.items() if file == images.tar]
    rows = list(_select(manifest, "contents", "tar", tar_names))
    contents = [row["content"] for row in rows]
    lossless = {
        row["content"]
        for table, name_column in [("seen", "url"), ("packed", "name")]
        for row in _select(manifest, table, "content", contents)
        if row[name_column].lower().endswith(_LOSSLESS_SUFFIXES)
    }
    needed_side = max(images.policy.shape[:2])
    originals = {}
    for row in rows:
        is_lossless = row["content"] in lossless
        # A JPEG is decoded at a fraction of its size, if that leaves enough pixels.
        spare = 1 if is_lossless else min(row["width"], row["height"]) // needed_side
        reduction = next((each for each in _JPEG_REDUCTIONS if each <= spare), 1)
        width = math.ceil(row["width"] / reduction)
        height = math.ceil(row["height"] / reduction)
        originals[row["record"]] = width, height, is_lossless
    return originals


def _select(
    manifest: Manifest, table: str, column: str, values: Collection[str]
) -> Iterator[dict[str, Any]]:
    """Yield the rows of one of a manifest's tables in which a column has one of these values."""
    for name, file in manifest.files.items():
        if values and name.partition("/")[0] == table:
            piece = read_index(file)
            yield from piece.filter(pc.is_in(piece[column], pa.array(values))).to_pylist()


def _url(tar: File, name: str) -> str:
    return f"{tar.url.removesuffix('.tar')}.{name}-{_VERSION}.npz"


def _write(tar: File, name: str, **arrays: np.ndarray) -> None:
    file = io.BytesIO()
    np.savez(file, **arrays)  # type: ignore[arg-type]
    storage.write_bytes(_url(tar, name), file.getvalue())


def _read(tar: File, name: str) -> dict[str, np.ndarray]:
    """Read a file's arrays. It has none if it is missing, or fails the checksums of its zip."""
    content = storage.read_if_there(_url(tar, name)) or b""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return {
                member.removesuffix(".npy"): np.load(io.BytesIO(archive.read(member)))
                for member in archive.namelist()
            }
    except (zipfile.BadZipFile, EOFError, NotImplementedError, RuntimeError, ValueError):
        return {}
