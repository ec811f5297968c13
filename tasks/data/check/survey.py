"""What `tessera check` says of copies and junk. Curation is what removes them."""

import itertools
import posixpath
from collections.abc import Iterator

from infra.progress import Progress, no_progress
from infra.storage.cache import local_path
from tasks.data.dedup import fingerprints
from tasks.data.dedup.duplicates import find_copies
from tasks.data.ingest.ledger import Ledger
from tasks.data.scratch import insert, read_rows

_TINY = 16
_EXTREME = 5
_JUNK = {
    "Blank images": ("is_blank(fingerprint)", "blank=true"),
    f"Images under {_TINY} pixels on a side": (
        f"min(width, height) < {_TINY}",
        f"min_side={_TINY}",
    ),
    f"Images over {_EXTREME} times as long as wide": (
        f"max(width, height) > {_EXTREME} * min(width, height)",
        f"max_aspect={_EXTREME}",
    ),
}
_SAMPLES = "FROM samples JOIN prints USING (picture)"
_MANY_FOLDERS = 10
_LARGE_SHARE = 0.1


class Survey:
    def __init__(self, ledger: Ledger, progress: Progress = no_progress) -> None:
        """The ledger must have been read for previews, and have its samples."""
        self._db = db = ledger.db
        db.execute("CREATE TABLE prints (picture TEXT PRIMARY KEY, fingerprint BLOB)")
        for file in ledger.fingerprints:
            insert(db, "prints", read_rows(local_path(file)))
        images = db.execute(
            f"SELECT samples.rowid, fingerprint, min(width, height) {_SAMPLES} "
            "ORDER BY width * height DESC, file_size DESC, length(origin), origin"
        )
        db.execute("CREATE TABLE copies (copy INT PRIMARY KEY, original INT)")
        insert(db, "copies", find_copies(db, images, progress, quick=True))

    def duplicate_groups(self) -> Iterator[list[str]]:
        """The largest first, each with the image that curation would keep at its head."""
        rows = self._db.execute(
            "SELECT original, first.origin, other.origin FROM copies "
            "JOIN samples AS first ON first.rowid = original "
            "JOIN samples AS other ON other.rowid = copy "
            "ORDER BY count(*) OVER (PARTITION BY original) DESC, 2, 1, 3"
        )
        for (_, first), group in itertools.groupby(rows, lambda row: row[:2]):
            yield [first, *(row[2] for row in group)]

    def warnings(self) -> Iterator[str]:
        db = self._db
        db.create_function("is_blank", 1, fingerprints.is_blank)
        db.create_function("folder_of", 1, posixpath.dirname)
        copies, groups = db.execute(
            "SELECT count(*), count(DISTINCT original) FROM copies"
        ).fetchone()
        if copies:
            yield (
                f"Images that are copies of others: at least {copies:,}, of {groups:,} originals. "
                "curate.near_duplicates=true drops them."
            )
        for name, (condition, setting) in _JUNK.items():
            query = f"SELECT count(*), min(origin) {_SAMPLES} WHERE {condition}"
            count, example = db.execute(query).fetchone()
            if count:
                yield f"{name}: {count:,}, such as {example}. curate.{setting} drops them."
        for folder, share, num_folders in db.execute(
            "SELECT folder_of(origin), 1.0 * count(*) / sum(count(*)) OVER (), count(*) OVER () "
            "FROM samples GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 1"
        ):
            if num_folders >= _MANY_FOLDERS and share >= max(_LARGE_SHARE, 3 / num_folders):
                yield (
                    f"{share:.0%} of the images are in {folder or '.'}, one of {num_folders:,} "
                    "folders. curate.drop_paths leaves a folder out."
                )
