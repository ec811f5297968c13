"""The account of one reading of a dataset: every row, and what became of it."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from infra.storage.cache import local_path
from infra.storage.manifest import File, Manifest
from tasks.data.config import DataConfig
from tasks.data.ingest.rows import stored_captions
from tasks.data.ingest.unit_outputs import FINGERPRINTS, TABLES, Tar, tars_of
from tasks.data.scratch import insert, printable, rank, read_rows
from tasks.data.shards.identity import HASH_DIGITS
from tasks.data.shards.tars import END_BYTES
from tasks.data.sources.base import Container, Record, Reject, SourceFile

# `held_out` marks rows from `eval_source`, and `source` is a place in `Ledger.sources`. A row has a
# `url` or comes from a container's `unit`. It ends with either a `content` or a `reason`.
# Its `key` is a hash of all that the scan says of it but its place, or that of its container.
# `parts.TABLES` describes the other three tables.
_SCHEMA = """
CREATE TABLE rows (held_out INT, rank INT, place TEXT, name TEXT, captions TEXT, cut INT, grp TEXT,
    url TEXT, stamp TEXT, size INT, unit TEXT, content TEXT, reason TEXT, detail TEXT, split INT,
    source INT, key INT);
CREATE TABLE seen (url TEXT, stamp TEXT, content TEXT, PRIMARY KEY (url, stamp)) WITHOUT ROWID;
CREATE TABLE packed (unit TEXT, place TEXT, name TEXT, captions TEXT, cut INT, grp TEXT,
    content TEXT, reason TEXT, detail TEXT, split INT);
CREATE INDEX packed_by_unit ON packed (unit);
CREATE TABLE contents (content TEXT PRIMARY KEY, picture TEXT, width INT, height INT, tar TEXT,
    record INT, offset INT, size INT, reason TEXT, detail TEXT, srgb TEXT) WITHOUT ROWID;
CREATE VIEW rejects AS
    SELECT rows.rowid AS number, source, place, coalesce(rows.reason, contents.reason) AS reason,
        coalesce(rows.detail, iif(place = name, '', name || ': ') || contents.detail) AS detail
    FROM rows LEFT JOIN contents USING (content) WHERE picture IS NULL;
"""
# Files whose reject may pass: what a server sends or refuses today says little about tomorrow.
_FAILED = """
SELECT url FROM seen JOIN contents USING (content) WHERE reason = 'unreachable'
    OR url LIKE 'http%' AND reason IN ('missing', 'not an image', 'truncated')
"""
_PASSING = _FAILED + "AND detail NOT IN ('HTTP 404', 'HTTP 410')"


@dataclass(frozen=True)
class LedgerSource:
    """What is read with one set of settings, and counted together."""

    name: str
    config: DataConfig
    held_out: bool
    prefix: str = ""
    """Begins the names of its files, where those of two sources could be the same."""
    max_samples: int | None = None
    """Its own limit. Those without one share `data.max_samples`."""


@dataclass(frozen=True)
class Pool:
    """Sources that share a limit on their samples, or the lack of one."""

    sources: Sequence[int]
    max_samples: int | None


def container_key(unit: str, source: int) -> int:
    return rank(f"{source} {unit}")


class Ledger:
    def __init__(self, db: sqlite3.Connection, config: DataConfig) -> None:
        self.db = db
        self.config = config
        db.executescript(_SCHEMA)
        self.sources: list[LedgerSource] = []
        self.containers: list[tuple[int, Container]] = []
        """Each with the number of its source."""
        self.fingerprints: list[File] = []
        self.tars: dict[str, Tar] = {}
        """By name, oldest first."""
        self.leaders: dict[str, str] = {}
        """For each image that is a copy, the id that decides its side of the split."""
        self.formats: list[str] = []
        self.notes: list[str] = []
        self.captions_from: list[str] = []

    def one(self, query: str, *values: object) -> int:
        """The single number that a query gives."""
        return self.db.execute(query, values).fetchone()[0] or 0

    def pools(self) -> list[Pool]:
        numbered = list(enumerate(self.sources))
        pools = [Pool([n], each.max_samples) for n, each in numbered if each.max_samples]
        for held_out in (False, True):
            rest = [n for n, each in numbered if each.held_out == held_out and not each.max_samples]
            pools += [Pool(rest, self.config.max_samples)] * bool(rest)
        return pools

    def add_scan(self, items: Iterable[Record | Reject | Container], source: int) -> None:
        held_out = self.sources[source].held_out
        prefix = self.sources[source].prefix

        def rows() -> Iterator[tuple[object, ...]]:
            for item in items:
                if isinstance(item, Container):
                    self.containers.append((source, item))
                    continue
                place = prefix + printable(item.where)
                if isinstance(item, Reject):
                    reject = item.reason, printable(item.detail)
                    yield (
                        held_out,
                        rank(place),
                        place,
                        place,
                        None,
                        0,
                        *[None] * 6,
                        *reject,
                        0,
                        source,
                        None,
                    )
                    continue
                file = item.image
                assert isinstance(file, SourceFile), "Only containers hold an image's bytes."
                captions = stored_captions(item.captions, self.config.max_caption_length)
                said = prefix + file.name, *captions, item.group, file.url, file.stamp, file.size
                yield (
                    *(held_out, rank(said[0]), place, *said, None, None, None, None),
                    *(item.split, source, rank(ascii((said, item.split, source)))),
                )

        insert(self.db, "rows", rows())

    def add_unnamed(self, files: Iterable[SourceFile], source: int) -> None:
        """Add rows without captions for those of the files that no row names."""
        last = self.one("SELECT max(rowid) FROM rows")
        self.add_scan((Record(file.name, file, ()) for file in files), source)
        self.db.execute(
            "DELETE FROM rows WHERE rowid > ?1 AND url IN (SELECT url FROM rows WHERE rowid <= ?1)",
            [last],
        )

    def add_packed(self, unit: str, source: int) -> None:
        """Make rows of a container's records, which `absorb` has loaded."""
        self.db.create_function("rank_of", 1, rank, deterministic=True)
        self.db.execute(
            "INSERT INTO rows SELECT ?1, rank_of(?2 || name), ?2 || place, ?2 || name, captions, "
            "cut, grp, NULL, NULL, NULL, unit, content, reason, detail, split, ?3, ?5 "
            "FROM packed WHERE unit = ?4 ORDER BY rowid",
            [
                self.sources[source].held_out,
                self.sources[source].prefix,
                source,
                unit,
                container_key(unit, source),
            ],
        )

    def keep_lowest_ranks(self, pool: Pool) -> None:
        """Cut a pool down to its number of names. The draw stays put as the data grow."""
        if pool.max_samples:
            own = f"source IN ({','.join(map(str, pool.sources))})"
            self.db.execute(
                f"DELETE FROM rows WHERE {own} AND rank >= (SELECT DISTINCT rank FROM rows "
                f"WHERE {own} ORDER BY rank LIMIT 1 OFFSET ?)",
                [pool.max_samples],
            )

    def match_files(self) -> None:
        """Give each row whose file has been read, with the stamp that it has now, its content."""
        self.db.execute(
            "UPDATE rows SET content = (SELECT content FROM seen WHERE seen.url = rows.url "
            "AND seen.stamp = rows.stamp) WHERE url IS NOT NULL AND content IS NULL"
        )

    def absorb(self, part: Manifest) -> None:
        self.tars |= {tar.name: tar for tar in tars_of(part)}
        self.fingerprints += filter(None, [part.files.get(FINGERPRINTS)])
        for name in TABLES.keys() & part.files.keys():
            self.load(name, part.files[name])

    def load(self, table: str, file: File) -> None:
        rows = read_rows(local_path(file, verify=True))
        width = len(TABLES[table])
        insert(self.db, table, ((*row, None)[:width] for row in rows))  # Format 1 lacks a column.

    def values(self, query: str) -> list[Any]:
        """The one column that a query gives, without its nulls."""
        return [value for (value,) in self.db.execute(query) if value is not None]

    def replace_tars(self, pieces: Sequence[Tar], merged: Tar) -> None:
        """Point at `merged` for all that lay in the tars that it was made of."""
        self.db.execute("CREATE INDEX IF NOT EXISTS contents_by_tar ON contents (tar)")
        record = offset = 0
        for piece in pieces:
            self.db.execute(
                "UPDATE contents SET tar = ?, record = record + ?, offset = offset + ? "
                "WHERE tar = ?",
                [merged.name, record, offset, self.tars.pop(piece.name).name],
            )
            record = record + piece.num_records
            offset = offset + piece.file.size - END_BYTES
        self.tars[merged.name] = merged

    def forget(self, lost: set[File]) -> None:
        """Drop what lay in tars that are gone, so that it is read again."""
        for tar in [tar for tar in self.tars.values() if tar.file in lost]:
            del self.tars[tar.name]
            self.db.execute("DELETE FROM contents WHERE tar = ?", [tar.name])
        if lost:
            self._forget_files_without_content()

    def forget_readings(self) -> None:
        """Have files read again by newer readers. What they still decode alike stays in its tar.

        Images on the web are spared, since a link that has died would lose a good one.
        """
        self.db.execute("DELETE FROM seen WHERE url NOT LIKE 'http%'")
        self.db.execute("DELETE FROM packed")
        self.db.execute("DELETE FROM contents WHERE detail LIKE 'it is HEIC%'")
        self._forget_files_without_content()

    def has_passing_failures(self) -> bool:
        return bool(self.one(f"SELECT EXISTS ({_PASSING})"))

    def forget_failures(self, among: str | None = None) -> None:
        """Ask for URLs again: those whose failure may pass, or any in the table `among`."""
        failed = f"SELECT url FROM ({_FAILED}) JOIN {among} USING (url)" if among else _PASSING
        self.db.execute(f"CREATE TABLE failed AS SELECT * FROM seen WHERE url IN ({failed})")
        self.db.execute("DELETE FROM seen WHERE url IN (SELECT url FROM failed)")
        self.db.execute(
            "DELETE FROM contents WHERE reason IN ('missing', 'unreachable') "
            "AND content IN (SELECT content FROM failed)"
        )
        self.db.execute("DROP TABLE failed")

    def _forget_files_without_content(self) -> None:
        gone = "content NOT IN (SELECT content FROM contents) AND content IS NOT NULL"
        self.db.execute(f"DELETE FROM seen WHERE {gone}")
        self.db.execute(f"DELETE FROM packed WHERE unit IN (SELECT unit FROM packed WHERE {gone})")

    def write_known(self, path: Path) -> Path | None:
        """Write the sorted hashes in `contents` as an array, if there are any."""
        if not (count := self.one("SELECT count(*) FROM contents")):
            return None
        with path.open("wb") as file:
            header = {"descr": f"|S{HASH_DIGITS}", "fortran_order": False, "shape": (count,)}
            np.lib.format.write_array_header_1_0(file, header)
            for (content,) in self.db.execute("SELECT content FROM contents ORDER BY content"):
                file.write(content.encode())
        return path

    def worth_keeping(self, tars: Iterable[str]) -> dict[str, Iterator[tuple[Any, ...]]]:
        """For each of `TABLES`, what the next run can build on: all that is known of `tars`."""
        self.db.execute("CREATE TABLE live (tar TEXT PRIMARY KEY)")
        insert(self.db, "live", ([name] for name in tars))
        self.db.execute(
            "DELETE FROM contents WHERE iif(tar IS NULL, content NOT IN "
            "(SELECT content FROM rows WHERE content IS NOT NULL), tar NOT IN live)"
        )
        # Records beyond `max_samples` may lie in a tar that no sample is in.
        lost = "content NOT NULL AND content NOT IN (SELECT content FROM contents)"
        queries = {
            "seen": "SELECT DISTINCT url, stamp, content FROM rows WHERE url NOT NULL",
            "packed": "SELECT * FROM packed WHERE unit IN (SELECT unit FROM rows) "
            f"AND unit NOT IN (SELECT unit FROM packed WHERE {lost}) ORDER BY rowid",
            "contents": "SELECT * FROM contents",
        }
        return {name: self.db.execute(query) for name, query in queries.items()}
