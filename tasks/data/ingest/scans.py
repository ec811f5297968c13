"""The two ways from a scanned source to its samples: over every row, or over what has changed.

Both give the same samples, digests and counts. The second is for a large source with a history.
"""

import abc
import contextlib
import io
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from infra.errors import UserError
from infra.storage.cache import local_path
from infra.storage.manifest import File, digest, store
from tasks.data.ingest import rejects, samples
from tasks.data.ingest.dataset_counts import Tally
from tasks.data.ingest.history import LISTING, ROWS_SCHEMA, History, named, store_pieces
from tasks.data.ingest.indexes import Place
from tasks.data.ingest.ledger import Ledger, container_key
from tasks.data.ingest.reading import caption_settings, readers, unit_name
from tasks.data.ingest.unit_outputs import TABLES
from tasks.data.scratch import insert, scratch_database
from tasks.data.shards import SPLITS, Shard, ShardSet

_LARGE = 20_000  # Rows. A pass over fewer takes seconds.
_MOST_CHANGED = 1 / 4
_WITH_PICTURES = (
    "SELECT rows.*, coalesce(picture, '') FROM rows LEFT JOIN contents USING (content) "
    "ORDER BY rows.rowid"
)
_URL, _UNIT, _CONTENT, _KEY, _PICTURE = map(
    ROWS_SCHEMA.get_field_index, ("url", "unit", "content", "key", "picture")
)


class EmptySplitError(Exception):
    """The change leaves a split empty, which only a pass over every row can mend."""


class Pass(abc.ABC):
    """Make one when the ledger has been scanned, and call its methods in their order."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._keys = self._listed()
        self.digests: dict[str, str] | None = None
        """Those of format 1, which only a pass over every row can give."""
        self.older: dict[Place, Shard] = {}
        self.stale: Mapping[Place, Collection[str]] = {}
        self.basis: str | None = None
        """A digest of what must stay the same for the next pass to be a partial one."""

    @abc.abstractmethod
    def prepare(self) -> None:
        """Load what spares decoding."""

    @abc.abstractmethod
    def complete(self, merged: Collection[str]) -> None:
        """Have every row of each image that is in the ledger, or in the tars to be `merged`."""

    @abc.abstractmethod
    def make_samples(self) -> Tally:
        """Fill the ledger's table of samples, and count those of the whole source."""

    @abc.abstractmethod
    def store_tables(self, uri: str, live: Collection[str]) -> dict[str, File]:
        """Write the history's tables. `live` names the tars that still hold samples."""

    def _listed(self) -> np.ndarray:
        rows = self._ledger.db.execute("SELECT key FROM rows WHERE key NOT NULL")
        files = np.fromiter((key for (key,) in rows), np.int64)
        return np.concatenate([files, np.array(self._container_keys(), np.int64)])

    def _container_keys(self) -> list[int]:
        return [
            container_key(unit_name(each, None, self._ledger.sources[source].config), source)
            for source, each in self._ledger.containers
        ]

    def _store_listing(self, uri: str) -> dict[str, File]:
        """Rejected files are left out, so that every pass looks at them and reports them."""
        rejected = self._ledger.values(
            "SELECT key FROM rejects JOIN rows ON rows.rowid = number WHERE url NOT NULL"
        )
        kept = self._keys[~np.isin(self._keys, np.array(rejected, np.int64))]
        np.save(file := io.BytesIO(), np.sort(kept), allow_pickle=False)
        return {LISTING: store(uri, LISTING, file.getvalue())}


class WholePass(Pass):
    """Every row is made into samples. A history only spares decoding what is not `lost`."""

    def __init__(
        self, ledger: Ledger, history: History | None, lost: set[File], *, views: bool
    ) -> None:
        super().__init__(ledger)
        self._history = history
        self._lost = lost
        self._views = views

    def prepare(self) -> None:
        ledger = self._ledger
        history = self._history
        if history and self._lost.isdisjoint(history.tables()):
            ledger.tars |= history.tars()
            for table in TABLES:
                for piece in history.pieces(table):
                    ledger.load(table, piece)
            ledger.forget(self._lost)
            ledger.forget_failures()
            if history.manifest.details.get("readers") != readers():
                ledger.forget_readings()
        if not ledger.containers:
            _check_rejects(ledger)  # Wrong columns show without any decoding.

    def complete(self, merged: Collection[str]) -> None:
        _check_rejects(self._ledger)

    def make_samples(self) -> Tally:
        ledger = self._ledger
        cutoff = samples.cutoff_for(self._ledger)
        tally, self.digests = samples.make_samples(ledger, cutoff)
        if not self._views:
            samples.require_both_splits(ledger, tally)
            if tally.counts["read"] >= _LARGE and cutoff == samples.plain_cutoff(ledger.config):
                self.basis = _basis(ledger)
        return tally

    def store_tables(self, uri: str, live: Collection[str]) -> dict[str, File]:
        tables = self._ledger.worth_keeping(live)
        if self.basis:
            tables["rows"] = self._ledger.db.execute(_WITH_PICTURES)
        files = named({name: store_pieces(uri, name, rows) for name, rows in tables.items()})
        return files | (self._store_listing(uri) if self.basis else {})


class PartialPass(Pass):
    """The ledger is cut down to the changed rows, the rejects, and other rows of the same images.

    Those images' rows as they were are counted in a second ledger. The difference between the two
    is applied to the last run's tally, indexes and tables.
    """

    def __init__(self, ledger: Ledger, history: History) -> None:
        super().__init__(ledger)
        self._history = history
        self.basis = _basis(ledger)
        before = np.load(local_path(history.manifest.files[LISTING], verify=True))
        keys, which = np.unique(np.concatenate([before, self._keys]), return_inverse=True)
        # Rows can repeat, so a key has changed if its count has.
        gained = np.bincount(which, np.repeat([-1, 1], [len(before), len(self._keys)]))
        self._differing = keys[gained != 0]
        self.is_small = len(self._differing) <= _MOST_CHANGED * len(before)

    def prepare(self) -> None:
        ledger = self._ledger
        history = self._history
        self._changed = changed = set(self._differing.tolist())
        ledger.db.execute("CREATE TABLE changed (key INTEGER PRIMARY KEY)")
        insert(ledger.db, "changed", zip(changed))
        ledger.db.execute("DELETE FROM rows WHERE key NOT NULL AND key NOT IN changed")
        pairs = zip(ledger.containers, self._container_keys(), strict=True)
        ledger.containers = [each for each, key in pairs if key in changed]
        ledger.tars |= history.tars()
        names = {tar.file.sha256: tar.name for tar in ledger.tars.values()}
        self.older = {
            (held_out, names[shard.tar.sha256]): shard
            for held_out, split in enumerate(SPLITS)
            for shard in ShardSet(history.output).shards(split)
        }

        self._gone = history.select("rows", key=changed, picture=[""])
        # The scan lists rejected files again, but not the rejects inside unchanged containers.
        packed = (row for row in self._gone if row[_UNIT] and row[_KEY] not in changed)
        insert(ledger.db, "rows", (row[:_PICTURE] for row in packed))
        insert(ledger.db, "seen", history.select("seen", url=ledger.values("SELECT url FROM rows")))
        # A file that was only touched or renamed is then not decoded.
        contents = [*ledger.values("SELECT content FROM seen"), *_column(self._gone, _CONTENT)]
        insert(ledger.db, "contents", history.select("contents", content=contents))
        ledger.forget_failures()

    def complete(self, merged: Collection[str]) -> None:
        ledger = self._ledger
        history = self._history
        # A copy of an image that is stored already was decoded again, and the older one holds.
        stored = history.select(
            "contents", content=ledger.values("SELECT content FROM contents"), tar=merged
        )
        usable = (row[:1] for row in stored if row[1])
        ledger.db.executemany("DELETE FROM contents WHERE content = ?", usable)
        insert(ledger.db, "contents", stored)
        self._pictures = {"", *ledger.values("SELECT picture FROM contents")}
        self._rows = history.select("rows", picture=self._pictures)
        self._contents = history.select("contents", content=_column(self._rows, _CONTENT))
        stay = (row for row in self._rows if row[_PICTURE] and row[_KEY] not in self._changed)
        insert(ledger.db, "rows", (row[:_PICTURE] for row in stay))
        insert(ledger.db, "contents", self._contents)

    def make_samples(self) -> Tally:
        ledger = self._ledger
        cutoff = samples.plain_cutoff(self._ledger.config)
        self.stale = stale = defaultdict[Place, list[str]](list)
        with self._as_it_was() as old:
            before, _ = samples.make_samples(old, cutoff)
            for held_out, tar, picture in old.db.execute(
                "SELECT held_out, tar, picture FROM samples"
            ):
                stale[held_out, tar].append(picture)
        whole = self._history.tally
        assert whole
        tally = whole.replacing(before, samples.make_samples(ledger, cutoff)[0])
        if not (tally.counts["num_train"] and tally.counts["num_eval"]):
            raise EmptySplitError
        _check_rejects(ledger, tally.counts["read"])
        return tally

    def store_tables(self, uri: str, live: Collection[str]) -> dict[str, File]:
        ledger = self._ledger
        history = self._history
        replaced: dict[str, dict[str, Collection[Any]]] = {
            "rows": {"picture": self._pictures},
            "seen": {"url": [*_column(self._rows, _URL), *ledger.values("SELECT url FROM rows")]},
            "packed": {
                "unit": {
                    row[_UNIT] for row in self._gone if row[_UNIT] and row[_KEY] in self._changed
                }
                | {*ledger.values("SELECT DISTINCT unit FROM packed")}
            },
            "contents": {
                "content": _column(self._rows, _CONTENT)
                | {*ledger.values("SELECT content FROM contents")},
                "tar": history.tars().keys() - live,
            },
        }
        tables = ledger.worth_keeping(live) | {"rows": ledger.db.execute(_WITH_PICTURES)}
        pieces = {name: history.edit(name, replaced[name], rows) for name, rows in tables.items()}
        return named(pieces) | self._store_listing(uri)

    @contextlib.contextmanager
    def _as_it_was(self) -> Iterator[Ledger]:
        with contextlib.closing(scratch_database()) as db:
            old = Ledger(db, self._ledger.config)
            old.sources = self._ledger.sources
            old.leaders = self._ledger.leaders
            insert(db, "rows", (row[:_PICTURE] for row in self._rows))
            insert(db, "contents", self._contents)
            yield old


def choose_pass(
    ledger: Ledger, history: History | None, lost: set[File], *, views: bool, may_be_partial: bool
) -> Pass:
    """`lost` are the files that the history names and that are no longer intact."""
    basis = history and history.manifest.details.get("basis")
    if may_be_partial and history and not lost and basis and basis == _basis(ledger):
        partial = PartialPass(ledger, history)
        if partial.is_small:
            return partial
    return WholePass(ledger, history, lost, views=views)


def _basis(ledger: Ledger) -> str | None:
    """None with `max_samples`, where one new row can push out another."""
    if any(pool.max_samples for pool in ledger.pools()):
        return None
    sources = [[e.name, e.prefix, e.held_out, caption_settings(e.config)] for e in ledger.sources]
    return digest([sources, samples.plain_cutoff(ledger.config), readers()])


def _check_rejects(ledger: Ledger, read: int | None = None) -> None:
    if problem := rejects.too_many_rejects(ledger, read):
        raise UserError(problem)


def _column(rows: list[tuple[Any, ...]], number: int) -> set[Any]:
    return {row[number] for row in rows} - {None}
