"""What `tessera check` shows and says of the images. Curation is what removes copies and junk.

All of it comes from the pixels and the thumbnails that sharding stores, so no file is read again.
"""

import itertools
import json
import posixpath
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from infra import storage
from infra.images import to_pillow
from infra.progress import Progress, no_progress
from infra.sheets import SheetRow, contact_sheet
from tasks.data.dedup import fingerprints
from tasks.data.dedup.search import first_copies
from tasks.data.dedup.thumbnails import Thumbnails
from tasks.data.ingest.leaders import thumbnails_of
from tasks.data.ingest.ledger import Ledger
from tasks.data.scratch import insert
from tasks.data.shards import codecs

# For each kind of junk, the SQL that finds it and the setting of curation that drops it.
_JUNK = {
    "Blank images": ("rowid IN blank", "blank=true"),
    "Images under 16 pixels on a side": ("min(width, height) < 16", "min_side=16"),
    "Images over 5 times as long as wide": (
        "max(width, height) > 5 * min(width, height)",
        "max_aspect=5",
    ),
}
# The best of a group of copies comes first. An image's place is its rowid less one.
_SURVEYED = """
CREATE TABLE surveyed AS SELECT origin, width, height, tar, record, offset, size FROM samples
ORDER BY width * height DESC, file_size DESC, length(origin), origin
"""
MOST_ALIGNED = 2000
"""Curation's search for copies takes about eight seconds for this many images."""
_FLAT_RANGE = 24  # Levels of 255 that the thumbnail of a blank image can span.
_BATCH = 4096
_IMAGES_ON_THE_SHEET = 48
_WIDTH_OF_A_CAPTION = 200  # Pixels.
# One folder stands out if it has a large share of the images, and three times the average.
_MANY_FOLDERS = 10
_LARGE_SHARE = 0.1


def finds_cropped_copies(ledger: Ledger) -> bool:
    """Say whether the survey uses curation's search for copies, and not sharding's quicker one."""
    count = ledger.scalar("SELECT count(*) FROM samples")
    return count <= MOST_ALIGNED and ledger.config.image_size >= fingerprints.SIDE


class Survey:
    """The copies and the junk among a ledger's samples, which were read as `pixels`."""

    def __init__(self, ledger: Ledger, temp: Path, progress: Progress = no_progress) -> None:
        self._ledger = ledger
        self._db = db = ledger.db
        progress(0, None, "finding copies")
        db.execute(_SURVEYED)
        thumbnails = thumbnails_of(ledger, "surveyed", temp)
        db.execute("CREATE TABLE copies (copy INT PRIMARY KEY, original INT)")
        insert(db, "copies", self._copies(thumbnails))
        db.execute("CREATE TABLE blank (number INT PRIMARY KEY)")
        insert(db, "blank", zip(self._blank(thumbnails)))

    def sheet(self) -> Image.Image | None:
        """Draw some images as a model would get them, each under its first caption."""
        _, width, _ = self._ledger.config.policy.shape
        gap = [None] if width < _WIDTH_OF_A_CAPTION else []
        # Ids are hashes, so the lowest are a fair sample.
        query = "SELECT captions, tar, offset, size FROM samples ORDER BY id LIMIT ?"
        rows: list[SheetRow] = [
            ("".join(json.loads(captions)[:1]), [self._pixels(*place), *gap])
            for captions, *place in self._db.execute(query, [_IMAGES_ON_THE_SHEET])
        ]
        return contact_sheet(rows, columns=6) if rows else None

    def duplicate_groups(self) -> Iterator[list[str]]:
        """Yield the groups of copies, largest first, each headed by the one that curation keeps."""
        rows = self._db.execute(
            "SELECT original, first.origin, other.origin FROM copies "
            "JOIN surveyed AS first ON first.rowid = original "
            "JOIN surveyed AS other ON other.rowid = copy "
            "ORDER BY count(*) OVER (PARTITION BY original) DESC, 2, 1, 3"
        )
        for (_, original), group in itertools.groupby(rows, lambda row: row[:2]):
            yield [original, *(copy for *_, copy in group)]

    def warnings(self) -> Iterator[str]:
        db = self._db
        query = "SELECT count(*), count(DISTINCT original) FROM copies"
        num_copies, num_originals = db.execute(query).fetchone()
        if num_copies:
            yield (
                f"Images that are copies of others: at least {num_copies:,}, of "
                f"{num_originals:,} originals. curate.near_duplicates=true drops them."
            )

        for name, (condition, setting) in _JUNK.items():
            query = f"SELECT count(*), min(origin) FROM surveyed WHERE {condition}"
            count, example = db.execute(query).fetchone()
            if count:
                yield f"{name}: {count:,}, such as {example}. curate.{setting} drops them."

        db.create_function("folder_of", 1, posixpath.dirname)
        largest_folder = db.execute(
            "SELECT folder_of(origin), 1.0 * count(*) / sum(count(*)) OVER (), count(*) OVER () "
            "FROM samples GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 1"
        )
        for folder, share, num_folders in largest_folder:
            if num_folders >= _MANY_FOLDERS and share >= max(_LARGE_SHARE, 3 / num_folders):
                yield (
                    f"{share:.0%} of the images are in {folder or '.'}, one of {num_folders:,} "
                    "folders. curate.drop_paths leaves a folder out."
                )

    def _copies(self, thumbnails: Thumbnails) -> list[tuple[int, int]]:
        """Pair the rowid of each copy with that of its original."""
        count = len(thumbnails)
        if finds_cropped_copies(self._ledger):
            from tasks.data.dedup.duplicates import find_copies  # It is slow to import.

            images = ((n, *self._fingerprint(n)) for n in range(1, count + 1))
            return list(find_copies(self._db, images))
        firsts = first_copies(thumbnails)
        places = np.flatnonzero(firsts != np.arange(count))
        return list(zip((places + 1).tolist(), (firsts[places] + 1).tolist(), strict=True))

    def _blank(self, thumbnails: Thumbnails) -> Iterator[int]:
        """Yield the rowids of the blank images. Only those with flat thumbnails are looked at."""
        for start in range(0, len(thumbnails), _BATCH):
            ranges = np.ptp(thumbnails.pixels[start : start + _BATCH], axis=(1, 2)).max(axis=1)
            for place in np.flatnonzero(ranges <= _FLAT_RANGE).tolist():
                if fingerprints.is_blank(self._fingerprint(start + place + 1)[0]):
                    yield start + place + 1

    def _fingerprint(self, rowid: int) -> tuple[bytes, int]:
        """Return a stored image's fingerprint, and its file's shorter side."""
        query = "SELECT min(width, height), tar, offset, size FROM surveyed WHERE rowid = ?"
        side, *place = self._db.execute(query, [rowid]).fetchone()
        return fingerprints.fingerprint(to_pillow(self._pixels(*place))), side

    def _pixels(self, tar_name: str, offset: int, size: int) -> np.ndarray:
        tar = self._ledger.tars[tar_name]
        data = storage.read_bytes(tar.file.url, offset, offset + size)
        return codecs.decode(data, self._ledger.config.policy.at(tar.bucket).shape)
