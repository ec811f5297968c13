"""Which pairs of images are copies, stored so that no pair is aligned twice.

Aligning is most of the search for copies. A verdict depends on the two images alone, so a search
that finds it stored ends just as one from nothing does.
"""

import sqlite3
import tempfile
from collections.abc import Mapping
from pathlib import Path

import pyarrow as pa

from infra.storage.cache import local_path
from infra.storage.manifest import digest
from tasks.artifacts.outputs import discard_damaged
from tasks.artifacts.parts import OutputFolder, commit_part
from tasks.data.dedup import duplicates
from tasks.data.scratch import Rows, insert, read_rows, write_rows

_FILE = "verdicts.parquet"
_SCHEMA = pa.schema({"pair": pa.int64(), "is_copy": pa.bool_()})
_PREFIX_LENGTH = 12
_PART_SIZE = 2**16  # A run that is killed loses about a minute of one core.


class StoredVerdicts:
    """The verdicts under a storage root, as `duplicates.Verdicts`. `flush` stores the last ones."""

    def __init__(self, db: sqlite3.Connection, root: str) -> None:
        self._db = db
        self._folder = OutputFolder(root, "curation-part")
        self._prefix = digest(["verdicts", duplicates.VERSION])[:_PREFIX_LENGTH]
        self._unstored: dict[int, bool] = {}
        self._uris: list[str] = []
        self._used: set[int] = set()
        self.num_added = 0
        db.execute("CREATE TABLE verdicts (pair INTEGER PRIMARY KEY, is_copy INT, part INT)")
        for part in discard_damaged(self._folder.begun([self._prefix])):
            self._load(part.uri, read_rows(local_path(part.files[_FILE], verify=True)))

    def get(self, pair: int, /) -> bool | None:
        query = "SELECT is_copy, part FROM verdicts WHERE pair = ?"
        if found := self._db.execute(query, [pair]).fetchone():
            self._used.add(found[1])
            return bool(found[0])
        return self._unstored.get(pair)

    def update(self, verdicts: Mapping[int, bool], /) -> None:
        self._unstored |= verdicts
        self.num_added += len(verdicts)
        if len(self._unstored) >= _PART_SIZE:
            self.flush()

    def flush(self) -> None:
        """Store the verdicts that are in no part yet."""
        if not self._unstored:
            return
        rows = sorted(self._unstored.items())
        part = self._folder.describe(digest(rows), {}, self._prefix)
        with tempfile.TemporaryDirectory() as temp:
            commit_part(part, {_FILE: write_rows(Path(temp, _FILE), _SCHEMA, rows)})
        self._used.add(len(self._uris))
        self._load(part.uri, rows)
        self._unstored = {}

    @property
    def used_parts(self) -> list[str]:
        """The URIs of the parts that gave or took a verdict."""
        return [self._uris[number] for number in sorted(self._used)]

    def _load(self, uri: str, rows: Rows) -> None:
        insert(self._db, "verdicts", ((*row, len(self._uris)) for row in rows))
        self._uris.append(uri)
