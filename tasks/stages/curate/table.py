"""The samples under curation, in a scratch database, each joined to the view of its image."""

import json
import posixpath
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from infra.errors import UserError
from infra.images import Shape
from infra.storage.manifest import File
from tasks.data.scratch import insert
from tasks.data.shards import SPLITS, ShardSet, read_index
from tasks.data.shards.every_image import is_split_by_user

# `stored` has the rows of the training shards, and `views` those of the JPEGs that models look at.
# A sample is kept for as long as it has no `reason`. `original` is the number of the sample that it
# is a copy of. `side` is 1 for those from `data.eval_source`, whose paths may equal others.
_SCHEMA = """
CREATE TABLE stored (side INT, held_out INT, tar INT, id TEXT, captions TEXT, origin TEXT,
    record INT, offset INT, size INT);
CREATE TABLE views (side INT, held_out INT, view_tar INT, captions TEXT, origin TEXT,
    view_offset INT, view_size INT, source TEXT, place TEXT, content TEXT, width INT, height INT,
    file_size INT, num_rows INT);
CREATE INDEX views_by_name ON views (origin, side, captions);
CREATE TABLE samples (number INTEGER PRIMARY KEY, side INT, held_out INT, tar INT, id TEXT,
    record INT, offset INT, size INT, origin TEXT, folder TEXT, own_captions TEXT,
    view_tar INT, view_offset INT, view_size INT, source TEXT, place TEXT, content TEXT,
    width INT, height INT, file_size INT, num_rows INT,
    pinned INT DEFAULT 0, prompt TEXT, reason TEXT, detail TEXT, original INT);
CREATE TABLE captions (number INT, text TEXT, by_model INT, score REAL, removed INT DEFAULT 0,
    PRIMARY KEY (number, text)) WITHOUT ROWID;
"""
_STORED = ["id", "captions", "origin", "record", "offset", "size"]
_VIEWS = [
    *("captions", "origin", "offset", "size", "source", "place", "content"),
    *("width", "height", "file_size", "num_rows"),
]
_JOIN = """
INSERT INTO samples (side, held_out, tar, id, record, offset, size, origin, folder, own_captions,
    view_tar, view_offset, view_size, source, place, content, width, height, file_size, num_rows)
SELECT side, stored.held_out, tar, id, record, offset, size, origin, folder_of(origin), captions,
    view_tar, view_offset, view_size, source, place, content, width, height, file_size, num_rows
FROM stored LEFT JOIN views USING (origin, side, captions) ORDER BY side, origin, captions
"""


@dataclass(frozen=True)
class Tar:
    file: File
    num_records: int
    bucket: Shape | None


class Table:
    def __init__(self, db: sqlite3.Connection, shards: ShardSet, views: ShardSet) -> None:
        self.db = db
        self.has_eval_source = views.manifest.details["config"]["eval_source"] is not None
        self.is_split_by_user = is_split_by_user(shards)
        db.executescript(_SCHEMA)
        self.tars = self._load("stored", shards, _STORED)
        self.view_tars = self._load("views", views, _VIEWS)
        if name := self.one(
            "SELECT origin FROM views GROUP BY origin, side, captions HAVING count(*) > 1"
        ):
            raise UserError(
                f"Two different images are both called {name}, and have the same captions, so "
                "curation cannot tell them apart. Rename one."
            )
        db.create_function("folder_of", 1, posixpath.dirname, deterministic=True)
        db.execute(_JOIN)
        db.execute(  # Such as an image on the web that has gone since it was sharded.
            "UPDATE samples SET reason = 'not found again', detail = '', place = origin, "
            "num_rows = 1 WHERE view_tar IS NULL"
        )
        db.execute("CREATE INDEX samples_by_original ON samples (original)")
        db.execute(
            "INSERT INTO captions (number, text, by_model) "
            "SELECT number, value, 0 FROM samples, json_each(own_captions)"
        )

    def one(self, query: str, *values: object) -> Any:
        """Return the first value that a query gives, or None."""
        return (self.db.execute(query, values).fetchone() or [None])[0]

    def drop(self, reason: str, detail: str, condition: str, *values: object) -> None:
        """Drop the samples that meet a condition. `detail` and `condition` are SQL.

        A sample that is on the keep list, or has been dropped already, is left as it is.
        """
        self.db.execute(
            f"UPDATE samples SET reason = '{reason}', detail = {detail} "
            f"WHERE reason IS NULL AND NOT pinned AND ({condition})",
            values,
        )

    def _load(self, name: str, shards: ShardSet, columns: list[str]) -> list[Tar]:
        """Copy the shards' indexes into a table, and return the tars by their numbers there."""
        tars: dict[Tar, int] = {}

        def rows() -> Iterator[tuple[object, ...]]:
            for held_out, split in enumerate(SPLITS):
                for shard in shards.shards(split):
                    own = Tar(shard.tar, shard.num_records, shard.bucket)
                    tar = tars.setdefault(own, len(tars))
                    side = held_out if self.has_eval_source else 0
                    for row in read_index(shard.index).select(columns).to_pylist():
                        row["captions"] = json.dumps(row["captions"])
                        yield side, held_out, tar, *row.values()

        insert(self.db, name, rows())
        return list(tars)
