"""The ledger: a scratch database with every row of a dataset, and what became of it.

`rows` has each mention of an image in the source. `seen` and `packed` lead from a row's file or
container to a hash of the image's bytes, and `contents` leads from that hash to a place in a tar
or to a reject. The module `rows` describes their columns.
"""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from infra.storage.cache import local_path
from infra.storage.manifest import File, Manifest
from tasks.data.config import DataConfig
from tasks.data.ingest.rows import Row, stored_captions
from tasks.data.scratch import Rows, insert, printable, rank, read_rows
from tasks.data.shards import HASH_DIGITS
from tasks.data.shards.leader_table import LeaderTable
from tasks.data.shards.tars import END_BYTES, Tar, tars_of
from tasks.data.sources.base import Container, Record, Reject, SourceFile
from tasks.data.sources.tables.known_rows import KnownRows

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
# What a server sends or refuses today says little about tomorrow, unless it says that a file is
# gone. The second query finds the failures that are worth another try on every run.
_FAILED_URLS = """
SELECT url FROM seen JOIN contents USING (content) WHERE reason = 'unreachable'
    OR url LIKE 'http%' AND reason IN ('missing', 'not an image', 'truncated')
"""
_TRANSIENT_FAILURES = _FAILED_URLS + "AND detail NOT IN ('HTTP 404', 'HTTP 410')"
_LACKS_CONTENT = "content NOT NULL AND content NOT IN (SELECT content FROM contents)"


@dataclass(frozen=True)
class LedgerSource:
    """Files that are read with one set of settings, and counted together."""

    name: str
    config: DataConfig
    held_out: bool
    prefix: str = ""
    """What the names of its files begin with, where those of two sources could be the same."""
    max_samples: int | None = None
    """Its own limit. Sources without one share `data.max_samples`."""


@dataclass(frozen=True)
class SourcePool:
    """The numbers of some sources that share a limit on their samples, or the lack of one."""

    sources: Sequence[int]
    max_samples: int | None


def container_key(unit: str, source: int) -> int:
    """Give the `Row.key` that all the rows of a container have."""
    return rank(f"{source} {unit}")


class Ledger:
    def __init__(
        self, db: sqlite3.Connection, config: DataConfig, sources: list[LedgerSource]
    ) -> None:
        db.executescript(_SCHEMA)
        db.create_function("rank_of", 1, rank, deterministic=True)
        self.db = db
        self.config = config
        self.sources = sources
        self.containers: list[tuple[int, Container]] = []
        """The containers that the scan found, each after the number of its source."""
        self.tars: dict[str, Tar] = {}
        """The tars by name, oldest first."""
        self.leaders = LeaderTable()
        self.extra_scores: set[int] = set()
        """The scores that are held out to make up `data.eval_images`."""
        self.known_rows: KnownRows | None = None
        """In a run that leaves a history, the rows of tables that `rows` may do without."""
        # These four are for the report.
        self.formats: list[str] = []
        self.notes: list[str] = []
        self.captions_from: list[str] = []
        self.passed_over: list[str] = []

    def holds_out(self, score: int, cutoff: int) -> bool:
        return score < cutoff or score in self.extra_scores

    def scalar(self, query: str, *values: object) -> int:
        """Return the single number that a query gives, or 0 for a null."""
        return self.db.execute(query, values).fetchone()[0] or 0

    def column(self, query: str) -> list[Any]:
        """Return the single column that a query gives, without its nulls."""
        return [value for (value,) in self.db.execute(query) if value is not None]

    def rejects(self) -> Iterator[tuple[str, str, str]]:
        """Yield the place, the reason and the detail of each reject, in the source's order."""
        return self.db.execute("SELECT place, reason, detail FROM rejects ORDER BY number")

    def pools(self) -> list[SourcePool]:
        """Group the sources by the limit that their samples count towards."""
        pools = []
        unlimited: dict[bool, list[int]] = {}  # By whether they are held out.
        for number, source in enumerate(self.sources):
            if source.max_samples:
                pools.append(SourcePool([number], source.max_samples))
            else:
                unlimited.setdefault(source.held_out, []).append(number)
        return pools + [SourcePool(each, self.config.max_samples) for each in unlimited.values()]

    def containers_in(self, pool: SourcePool) -> list[tuple[int, Container]]:
        sources = set(pool.sources)
        return [(source, each) for source, each in self.containers if source in sources]

    # Adding rows.

    def add_scanned(self, items: Iterable[Record | Reject | Container], source: int) -> None:
        """Add a row for each record and reject of a source, and note its containers."""
        held_out = self.sources[source].held_out
        prefix = self.sources[source].prefix

        def rows() -> Iterator[Row]:
            for item in items:
                if isinstance(item, Container):
                    self.containers.append((source, item))
                    continue
                place = prefix + printable(item.where)
                if isinstance(item, Reject):
                    yield Row(
                        held_out,
                        rank(place),
                        place,
                        name=place,
                        reason=item.reason,
                        detail=printable(item.detail),
                        source=source,
                    )
                    continue
                file = item.image
                assert isinstance(file, SourceFile), "Only containers hold an image's bytes."
                name = prefix + file.name
                captions, num_cut = stored_captions(item.captions, self.config.max_caption_length)
                fields = name, captions, num_cut, item.group, file.url, file.stamp, file.size
                key = rank(ascii((fields, item.split, source)))
                yield Row(
                    held_out, rank(name), place, *fields, split=item.split, source=source, key=key
                )

        insert(self.db, "rows", rows())

    @property
    def last_row(self) -> int:
        return self.scalar("SELECT max(rowid) FROM rows")

    def drop_repeats(self, after: int) -> None:
        """Remove those of the rows `after` one whose files an earlier row names."""
        self.db.execute(
            "DELETE FROM rows WHERE rowid > ?1 AND url IN (SELECT url FROM rows WHERE rowid <= ?1)",
            [after],
        )

    def add_packed(self, unit: str, source: int) -> None:
        """Add a row for each record of a container, whose part must have been loaded."""
        own = self.sources[source]
        self.db.execute(
            "INSERT INTO rows SELECT ?1, rank_of(?2 || name), ?2 || place, ?2 || name, captions, "
            "cut, grp, NULL, NULL, NULL, unit, content, reason, detail, split, ?3, ?5 "
            "FROM packed WHERE unit = ?4 ORDER BY rowid",
            [own.held_out, own.prefix, source, unit, container_key(unit, source)],
        )

    def keep_lowest_ranks(self, pool: SourcePool) -> None:
        """Cut a pool down to its limit of names. The choice stays put as the data grow."""
        if pool.max_samples:
            in_pool = f"source IN ({','.join(map(str, pool.sources))})"
            self.db.execute(
                f"DELETE FROM rows WHERE {in_pool} AND rank >= (SELECT DISTINCT rank FROM rows "
                f"WHERE {in_pool} ORDER BY rank LIMIT 1 OFFSET ?)",
                [pool.max_samples],
            )

    # Recording what the workers did.

    def load_part(self, part: Manifest) -> None:
        """Take in the tars and the tables that a worker wrote."""
        self.tars |= tars_of(part)
        for table in [name for name in part.files if name not in self.tars]:
            insert(self.db, table, read_rows(local_path(part.files[table], verify=True)))

    def adopt_parts(self, parts: Iterable[Manifest]) -> list[Manifest]:
        """Take in parts that were written for other rows, and return those that were news."""
        adopted = []
        for part in parts:
            has_unit = False
            if "packed" in part.files:  # They are the records of one container.
                unit, *_ = next(read_rows(local_path(part.files["packed"], verify=True)))
                has_unit = bool(self.scalar("SELECT count(*) FROM packed WHERE unit = ?", unit))
            if not has_unit and self.tars.keys().isdisjoint(tars_of(part)):
                self.load_part(part)
                adopted.append(part)
        if adopted:
            self._forget_files_without_content()
            self.forget_failures(among="rows")  # What a check listed may have been mended since.
        return adopted

    def drop_unused(self, tar_names: Iterable[str]) -> None:
        """Forget the images in these tars that no row leads to, and the tars that leaves empty."""
        names = set(tar_names)
        if names:
            self.db.execute(
                "DELETE FROM contents WHERE tar IN (SELECT value FROM json_each(?)) "
                "AND content NOT IN (SELECT content FROM rows WHERE content NOT NULL UNION SELECT "
                "content FROM packed WHERE content NOT NULL AND unit IN (SELECT unit FROM rows))",
                [json.dumps(list(names))],
            )
            for name in names.difference(self.column("SELECT DISTINCT tar FROM contents")):
                del self.tars[name]

    def match_files(self) -> None:
        """Give each row its content, if its file has been read with the stamp that it has now."""
        self.db.execute(
            "UPDATE rows SET content = (SELECT content FROM seen WHERE seen.url = rows.url "
            "AND seen.stamp = rows.stamp) WHERE url IS NOT NULL AND content IS NULL"
        )

    def replace_tars(self, pieces: Sequence[Tar], merged: Tar) -> None:
        """Point at a merged tar for all that lay in the tars that it was made of."""
        self.db.execute("CREATE INDEX IF NOT EXISTS contents_by_tar ON contents (tar)")
        first_record = 0
        first_byte = 0
        for piece in pieces:
            self.db.execute(
                "UPDATE contents SET tar = ?, record = record + ?, offset = offset + ? "
                "WHERE tar = ?",
                [merged.name, first_record, first_byte, piece.name],
            )
            del self.tars[piece.name]
            first_record += piece.num_records
            first_byte += piece.file.size - END_BYTES
        self.tars[merged.name] = merged

    # Forgetting, so that files are read again.

    def forget_lost_tars(self, lost: set[File]) -> None:
        """Forget the images that lay in tars that are gone or damaged."""
        for name in [name for name, tar in self.tars.items() if tar.file in lost]:
            del self.tars[name]
            self.db.execute("DELETE FROM contents WHERE tar = ?", [name])
        if lost:
            self._forget_files_without_content()

    def forget_older_readers(self) -> None:
        """Have files read again by newer readers. What they still decode alike stays in its tar.

        Images on the web are spared, since a link that has died would lose a good one.
        """
        self.db.execute("DELETE FROM seen WHERE url NOT LIKE 'http%'")
        self.db.execute("DELETE FROM packed")
        self.db.execute("DELETE FROM contents WHERE detail LIKE 'it is HEIC%'")
        self._forget_files_without_content()

    def has_transient_failures(self) -> bool:
        return bool(self.scalar(f"SELECT EXISTS ({_TRANSIENT_FAILURES})"))

    def forget_failures(self, among: str | None = None) -> None:
        """Have URLs fetched again: transient failures, or any failure in the table `among`."""
        urls = _TRANSIENT_FAILURES
        if among:
            urls = f"SELECT url FROM ({_FAILED_URLS}) JOIN {among} USING (url)"
        self.db.execute(f"CREATE TABLE failed AS SELECT * FROM seen WHERE url IN ({urls})")
        self.db.execute("DELETE FROM seen WHERE url IN (SELECT url FROM failed)")
        self.db.execute(
            "DELETE FROM contents WHERE reason IN ('missing', 'unreachable') "
            "AND content IN (SELECT content FROM failed)"
        )
        self.db.execute("DROP TABLE failed")

    def _forget_files_without_content(self) -> None:
        self.db.execute(f"DELETE FROM seen WHERE {_LACKS_CONTENT}")
        self.db.execute(
            f"DELETE FROM packed WHERE unit IN (SELECT unit FROM packed WHERE {_LACKS_CONTENT})"
        )

    # Handing on what is known.

    def write_known_contents(self, path: Path) -> bool:
        """Write the sorted hashes in `contents` as a NumPy array, and say if there were any."""
        count = self.scalar("SELECT count(*) FROM contents")
        with path.open("wb") as file:
            header = {"descr": f"|S{HASH_DIGITS}", "fortran_order": False, "shape": (count,)}
            np.lib.format.write_array_header_1_0(file, header)
            for (content,) in self.db.execute("SELECT content FROM contents ORDER BY content"):
                file.write(content.encode())
        return count > 0

    def tables_to_keep(self, live_tars: Iterable[str], *, with_rows: bool) -> dict[str, Rows]:
        """Give the rows of each table that the next run can build on.

        `live_tars` names the tars that still hold samples. What lay in the others is forgotten.
        """
        self.db.execute("CREATE TABLE live (tar TEXT PRIMARY KEY)")
        insert(self.db, "live", zip(live_tars))
        self.db.execute(
            "DELETE FROM contents WHERE iif(tar IS NULL, content NOT IN "
            "(SELECT content FROM rows WHERE content IS NOT NULL), tar NOT IN live)"
        )
        queries = {
            "seen": "SELECT DISTINCT url, stamp, content FROM rows WHERE url NOT NULL",
            # A container's records beyond `max_samples` may have lain in a tar that is not live.
            "packed": "SELECT * FROM packed WHERE unit IN (SELECT unit FROM rows) "
            f"AND unit NOT IN (SELECT unit FROM packed WHERE {_LACKS_CONTENT}) ORDER BY rowid",
            "contents": "SELECT * FROM contents",
        }
        if with_rows:
            queries["rows"] = (
                "SELECT rows.*, coalesce(picture, '') FROM rows LEFT JOIN contents USING (content) "
                "ORDER BY rows.rowid"
            )
        return {name: self.db.execute(query) for name, query in queries.items()}
