"""Working out what the images in an earlier release's tar were decoded from.

Without this, images that are merely alike would all be allowed the blur and the shift of a smaller
copy. The tables that sharding keeps have each file's name and dimensions.
"""

import contextlib
import math
import posixpath
from collections.abc import Collection, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from infra import storage
from infra.storage.manifest import DamagedError, File, Manifest
from tasks.data.dedup.thumbnails import Original
from tasks.data.shards import read_index

_LOSSLESS_SUFFIXES = (".png", ".bmp", ".tif", ".tiff", ".ppm", ".pgm")
_JPEG_REDUCTIONS = (8, 4, 2)


def originals_in(tar: File, size: int) -> dict[int, Original]:
    """Describe the file of each record that can be traced. `size` is that of the stored images."""
    for folder in _folders_with_tables(tar):
        with contextlib.suppress(DamagedError):
            manifest = Manifest.find(folder)
            if manifest and (originals := _look_in(manifest, tar, size)):
                return originals
    return {}


def _folders_with_tables(tar: File) -> Iterator[str]:
    """A tar's own part has them, unless it was merged from others. Its source's history may too."""
    part = posixpath.dirname(tar.url)
    yield part
    histories = storage.join(part, "../../sources")
    for name in storage.list_names(histories):
        yield storage.join(histories, name)


def _look_in(manifest: Manifest, tar: File, size: int) -> dict[int, Original]:
    names = [name for name, file in manifest.files.items() if file == tar]
    rows = list(_select(manifest, "contents", "tar", names))
    contents = [row["content"] for row in rows]
    lossless = {
        row["content"]
        for table, column in [("seen", "url"), ("packed", "name")]
        for row in _select(manifest, table, "content", contents)
        if row[column].lower().endswith(_LOSSLESS_SUFFIXES)
    }
    originals = {}
    for row in rows:
        is_lossless = row["content"] in lossless
        # A JPEG is decoded at a fraction of its size, if that leaves enough pixels.
        spare = 1 if is_lossless else min(row["width"], row["height"]) // size
        reduction = next((each for each in _JPEG_REDUCTIONS if each <= spare), 1)
        width = math.ceil(row["width"] / reduction)
        height = math.ceil(row["height"] / reduction)
        originals[row["record"]] = width, height, is_lossless
    return originals


def _select(
    manifest: Manifest, table: str, column: str, values: Collection[str]
) -> Iterator[dict[str, Any]]:
    wanted = pa.array(values, pa.string())
    for name, file in manifest.files.items():
        if values and name.partition("/")[0] == table:
            piece = read_index(file)
            yield from piece.filter(pc.is_in(piece[column], wanted)).to_pylist()
