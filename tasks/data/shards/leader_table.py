"""For each image that is a copy, its leader: the id that decides its side of the split.

In a large dataset most of these were chosen by earlier runs, and few are looked at again. They stay
in sorted arrays, which take a fraction of a dictionary's memory and no time to fill.
"""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import pyarrow as pa

from infra.storage.manifest import File
from tasks.data.scratch import write_table
from tasks.data.shards import HASH_DIGITS, read_index

LEADERS = "leaders"
"""The name of the table among the files of shards, and of their source's history. The choices
cannot be made again from the data, so both keep them. Data without copies have no such table."""
_SCHEMA = pa.schema({"image": pa.string(), "leader": pa.string()})
_ID = np.dtype(f"S{HASH_DIGITS}")


class LeaderTable:
    def __init__(self, stored: File | None = None) -> None:
        self.clear()
        if stored:
            self._images, self._leaders = map(_as_ids, read_index(stored).columns)

    def __bool__(self) -> bool:
        return bool(len(self._images) or self._added)

    def clear(self) -> None:
        self._images = np.empty(0, _ID)
        self._leaders = np.empty(0, _ID)
        self._added: dict[str, str] = {}

    def of(self, image_id: str) -> str:
        """Return an image's leader, which is its own id if it follows no other."""
        if len(self._images):
            wanted = image_id.encode()
            place = self._images.searchsorted(wanted)
            if place < len(self._images) and self._images[place] == wanted:
                return self._leaders[place].decode()
        return self._added.get(image_id, image_id)

    def add(self, image_id: str, leader: str) -> None:
        """Give an image a leader, unless it has one."""
        if leader != image_id and self.of(image_id) == image_id:
            self._added[image_id] = leader

    def among(self, image_ids: Collection[str]) -> set[str]:
        """Pick the images that follow another, or lead one."""
        found = {each for pair in self._added.items() for each in pair if each in image_ids}
        wanted = np.array(sorted(image_ids), _ID)
        for column in (self._images, self._leaders) if len(wanted) else ():
            nearest = wanted[wanted.searchsorted(column).clip(max=len(wanted) - 1)]
            found.update(each.decode() for each in np.unique(column[nearest == column]))
        return found

    def write(self, path: Path) -> Path:
        """Write the table to a Parquet file, in the order of the images."""
        images = np.array(sorted(self._added), _ID)
        leaders = np.array([self._added[each.decode()] for each in images], _ID)
        places = self._images.searchsorted(images)
        columns = [
            pa.array(np.insert(old, places, new), pa.binary(HASH_DIGITS)).cast(pa.string())
            for old, new in [(self._images, images), (self._leaders, leaders)]
        ]
        return write_table(path, pa.table(columns, schema=_SCHEMA))


def _as_ids(column: pa.ChunkedArray) -> np.ndarray:
    fixed = column.cast(pa.binary(HASH_DIGITS)).combine_chunks()
    return np.frombuffer(fixed.buffers()[1], _ID, len(fixed), fixed.offset * HASH_DIGITS)
