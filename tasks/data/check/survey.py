"""What `tessera check` says of copies and junk. Curation is what removes them."""

import itertools
import posixpath
import sqlite3
from collections.abc import Iterator

from infra.progress import Progress, no_progress
from tasks.data.dedup import fingerprints
from tasks.data.dedup.duplicates import find_copies
from tasks.data.scratch import insert

# For each kind of junk, the SQL that finds it and the setting of curation that drops it.
_JUNK = {
    "Blank images": ("is_blank(fingerprint)", "blank=true"),
    "Images under 16 pixels on a side": ("min(width, height) < 16", "min_side=16"),
    "Images over 5 times as long as wide": (
        "max(width, height) > 5 * min(width, height)",
        "max_aspect=5",
    ),
}
_FROM_SAMPLES = "FROM samples JOIN fingerprints USING (picture)"
# One folder stands out if it has a large share of the images, and three times the average.
_MANY_FOLDERS = 10
_LARGE_SHARE = 0.1


class Survey:
    """The copies and the junk in a ledger's database, which was read with the payload `preview`."""

    def __init__(self, db: sqlite3.Connection, progress: Progress = no_progress) -> None:
        self._db = db
        best_first = db.execute(
            f"SELECT samples.rowid, fingerprint, min(width, height) {_FROM_SAMPLES} "
            "ORDER BY width * height DESC, file_size DESC, length(origin), origin"
        )
        db.execute("CREATE TABLE copies (copy INT PRIMARY KEY, original INT)")
        insert(db, "copies", find_copies(db, best_first, progress, quick=True))

    def duplicate_groups(self) -> Iterator[list[str]]:
        """Yield the groups of copies, largest first, each headed by the one that curation keeps."""
        rows = self._db.execute(
            "SELECT original, first.origin, other.origin FROM copies "
            "JOIN samples AS first ON first.rowid = original "
            "JOIN samples AS other ON other.rowid = copy "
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

        db.create_function("is_blank", 1, fingerprints.is_blank)
        for name, (condition, setting) in _JUNK.items():
            query = f"SELECT count(*), min(origin) {_FROM_SAMPLES} WHERE {condition}"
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
