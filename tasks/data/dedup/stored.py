"""The thumbnails and descriptors of a tar's images, which are kept in two files beside the tar.

They are a cache, and so in no manifest. Where an earlier release wrote none, or they are damaged,
they are made again from the tar. They stay for as long as it does, so they outlive the source's
files: a model's training images can be recognised after they have been deleted.
"""

import contextlib
import io
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from infra import storage
from infra.errors import UserError
from infra.images import ImagePolicy
from infra.storage.manifest import File
from tasks.data.dedup.originals import originals_in
from tasks.data.dedup.thumbnails import UNKNOWN, Thumbnails, describe, from_bytes, shrink
from tasks.data.shards import iter_records

_VERSION = 1  # Raise it when `shrink` or `describe` would give other numbers.
_IMAGES_AT_ONCE = 64


@dataclass(frozen=True)
class StoredImages:
    """Some of the images in a tar."""

    tar: File
    policy: ImagePolicy
    records: Sequence[int] | np.ndarray


def store_thumbnails(tar: File, thumbnails: Thumbnails) -> None:
    """A search reads the descriptors of every tar, and thumbnails only where those are close."""
    _write(tar, "thumbnails", pixels=thumbnails.pixels, originals=thumbnails.originals)
    _write(tar, "descriptors", descriptors=describe(thumbnails).astype(np.float16))


def find_thumbnails(tar: File) -> Thumbnails | None:
    arrays = _read(tar, "thumbnails")
    return None if arrays is None else Thumbnails(**arrays)


def read_thumbnails(images: StoredImages) -> Thumbnails:
    whole = find_thumbnails(images.tar) or _make_thumbnails(images)
    return whole[np.asarray(images.records, np.int64)]


def find_descriptors(tar: File) -> np.ndarray | None:
    arrays = _read(tar, "descriptors")
    return None if arrays is None else arrays["descriptors"]


def make_descriptors(images: StoredImages) -> np.ndarray:
    """Make and store those of the whole tar."""
    return describe(_make_thumbnails(images)).astype(np.float16)


def _make_thumbnails(images: StoredImages) -> Thumbnails:
    """Make those of the whole tar, and store them if that is allowed."""
    thumbnails = find_thumbnails(images.tar)
    if thumbnails is None:
        batches = iter_records(images.tar, images.policy, _IMAGES_AT_ONCE)
        pixels = [shrink(image) for batch in batches for image in batch]
        known = originals_in(images.tar, max(images.policy.shape[:2]))
        thumbnails = from_bytes(pixels, [known.get(n, UNKNOWN) for n in range(len(pixels))])
    with contextlib.suppress(OSError, UserError):  # An ancestor may lie in read-only storage.
        store_thumbnails(images.tar, thumbnails)
    return thumbnails


def _url(tar: File, name: str) -> str:
    return f"{tar.url.removesuffix('.tar')}.{name}-{_VERSION}.npz"


def _write(tar: File, name: str, **arrays: np.ndarray) -> None:
    file = io.BytesIO()
    np.savez(file, **arrays)  # type: ignore[arg-type]
    storage.write_bytes(_url(tar, name), file.getvalue())


def _read(tar: File, name: str) -> dict[str, np.ndarray] | None:
    """Return None for a file that is missing, or that fails the checksums of its zip."""
    content = storage.read_if_there(_url(tar, name))
    if content is None:
        return None
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return {
                member.removesuffix(".npy"): np.load(io.BytesIO(archive.read(member)))
                for member in archive.namelist()
            }
    except (zipfile.BadZipFile, EOFError, NotImplementedError, RuntimeError, ValueError):
        return None
