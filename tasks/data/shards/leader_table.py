"""For each image that is a copy, its leader: the id that decides its side of the split.

In a large dataset most of these were chosen by earlier runs, and few are looked at again. They stay
in sorted arrays, which take a fraction of a dictionary's memory and no time to fill.
"""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from infra.storage.cache import local_path
from infra.storage.manifest import File
from tasks.data.scratch import BATCH_ROWS, is_among
from tasks.data.shards import HASH_DIGITS

LEADERS = "leaders"
"""The name of the table among the files of shards, and of their source's history. The choices
cannot be made again from the data, so both keep them. Data without copies have no such table."""
_SCHEMA = pa.schema({"image": pa.string(), "leader": pa.string()})
_ID = np.dtype(f"S{HASH_DIGITS}")
_ARROW_ID = pa.binary(HASH_DIGITS)


class LeaderTable:
    def __init__(self, stored: File | None = None) -> None:
        self.clear()
        if stored:
            self._read(local_path(stored, verify=True))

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
        for start in range(0, len(self._images) if len(wanted) else 0, BATCH_ROWS):
            for column in (self._images, self._leaders):
                ids = column[start : start + BATCH_ROWS]
                found.update(each.decode() for each in np.unique(ids[is_among(ids, wanted)]))
        return found

    def write(self, path: Path) -> Path:
        """Write the table to a Parquet file, in the order of the images."""
        images = np.array(sorted(self._added), _ID)
        leaders = np.array([self._added[each.decode()] for each in images], _ID)
        places = self._images.searchsorted(images)
        self._images = np.insert(self._images, places, images)
        self._leaders = np.insert(self._leaders, places, leaders)
        self._added = {}
        with pq.ParquetWriter(path, _SCHEMA, compression="zstd") as writer:
            for start in range(0, len(self._images), BATCH_ROWS):
                columns = [
                    pa.array(ids[start : start + BATCH_ROWS], _ARROW_ID).cast(pa.string())
                    for ids in (self._images, self._leaders)
                ]
                writer.write_batch(pa.record_batch(columns, schema=_SCHEMA))
        return path

    def _read(self, path: Path) -> None:
        with pq.ParquetFile(path, pre_buffer=False) as file:
            self._images = np.empty(file.metadata.num_rows, _ID)
            self._leaders = np.empty_like(self._images)
            start = 0
            for batch in file.iter_batches(BATCH_ROWS, use_threads=False):
                for ids, column in zip((self._images, self._leaders), batch.columns, strict=True):
                    data = column.cast(_ARROW_ID).buffers()[1]
                    ids[start : start + len(batch)] = np.frombuffer(data, _ID, len(batch))
                start += len(batch)
