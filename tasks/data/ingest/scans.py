"""The two ways from a scanned source to its samples: over every row, or over what has changed.

Both give the same samples, digests and counts. The second is for a large source with a history.
`sharding` makes one of them, has the new files decoded, and then calls its methods.
"""

import contextlib
import itertools
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from infra.errors import UserError
from infra.storage.cache import local_path
from infra.storage.manifest import File, digest, store
from tasks.data.ingest import samples, split
from tasks.data.ingest.dataset_counts import DatasetCounts, too_many_rejects
from tasks.data.ingest.history import (
    KNOWN_ROWS,
    LISTING,
    History,
    Wanted,
    name_pieces,
    store_pieces,
)
from tasks.data.ingest.ledger import Ledger, container_key
from tasks.data.ingest.output import ShardKey
from tasks.data.ingest.reading import caption_settings, container_name, reader_versions
from tasks.data.ingest.rows import TABLES
from tasks.data.scratch import insert, is_among, scratch_database
from tasks.data.shards import SPLITS, Shard, ShardSet
from tasks.data.sources.tables.known_rows import KnownRows, RowsNeededError

_LARGE = 20_000  # Rows. A full scan of fewer takes seconds.
_NEARLY = 0.8
_MOST_CHANGED = 1 / 4  # If more of the keys have changed, a full scan is quicker.


class EmptySplitError(Exception):
    """A change leaves a split empty, which only a full scan can mend."""


class FullScan:
    """Makes samples of every row. The history only spares decoding the files that it knows."""

    def __init__(
        self, ledger: Ledger, keys: np.ndarray, history: History | None, *, views: bool
    ) -> None:
        self._ledger = ledger
        self._keys = keys
        self._views = views
        self.basis: str | None = None
        """A digest of what must stay the same for the next scan to be incremental, if it can be."""
        # Every index is written anew.
        self.old_shards: dict[ShardKey, Shard] = {}
        self.stale_images: dict[ShardKey, list[str]] = {}

        recall(ledger, history)
        if not ledger.containers:
            _check_rejects(ledger)  # Wrong columns show without any decoding.

    def complete(self, merged_tars: Collection[str]) -> None:
        """Check the rejects, now that the ledger has every row."""
        _check_rejects(self._ledger)

    def make_samples(self) -> DatasetCounts:
        """Fill the ledger's table of samples, and count them."""
        ledger = self._ledger
        cutoff = split.cutoff_for(ledger)
        totals = samples.make_samples(ledger, cutoff)
        if not self._views:
            samples.require_trainable(ledger, totals)
            if totals.counts["read"] >= _LARGE and cutoff == split.plain_cutoff(ledger.config):
                self.basis = _basis(ledger)
        return totals

    def store_tables(self, uri: str, live_tars: Collection[str]) -> dict[str, File]:
        """Write the history's tables. `live_tars` names the tars that still hold samples."""
        tables = self._ledger.tables_to_keep(live_tars, with_rows=bool(self.basis))
        files = name_pieces({name: store_pieces(uri, name, rows) for name, rows in tables.items()})
        if self.basis:
            files |= _store_listing(self._ledger, self._keys, uri)
        return files


class IncrementalScan:
    """Cuts the ledger down to the changed rows, the rejects, and other rows of the same images.

    Those images' rows as they were are counted in a second ledger. The difference between the two
    is applied to the last run's counts, indexes and tables.
    """

    def __init__(
        self, ledger: Ledger, keys: np.ndarray, history: History, changed_keys: set[int]
    ) -> None:
        self._ledger = ledger
        self._keys = keys
        self._history = history
        self._changed_keys = changed_keys
        self.basis = _basis(ledger)
        ledger.tars |= history.tars
        tar_names = {tar.file.sha256: name for name, tar in ledger.tars.items()}
        self.old_shards = {
            (held_out, tar_names[shard.tar.sha256]): shard
            for held_out, name in enumerate(SPLITS)
            for shard in ShardSet(history.output).shards(name)
        }
        self.stale_images: dict[ShardKey, list[str]] = defaultdict(list)
        """The images to take out of each old shard's index, since their samples are made anew."""

        # Leave only the rows and the containers that have changed.
        db = ledger.db
        db.execute("CREATE TABLE changed (key INTEGER PRIMARY KEY)")
        insert(db, "changed", zip(changed_keys))
        db.execute("DELETE FROM rows WHERE key NOT NULL AND key NOT IN changed")
        containers = zip(ledger.containers, _container_keys(ledger), strict=True)
        ledger.containers = [each for each, key in containers if key in changed_keys]

        # The scan lists rejected files again, but not the rejects inside unchanged containers.
        changed_or_rejected = history.select("rows", key=changed_keys, picture=[""])
        packed = [row for row in changed_or_rejected if row.unit]
        _add_old_rows(ledger, (row for row in packed if row.key not in changed_keys))
        _restore_passed_rows(ledger, changed_or_rejected, changed_keys)
        self._changed_units = {row.unit for row in packed if row.key in changed_keys}

        # Load what is known of these files, so that one that was touched or renamed is not decoded.
        insert(db, "seen", history.select("seen", url=ledger.column("SELECT url FROM rows")))
        contents = {row.content for row in changed_or_rejected if row.content}
        contents.update(ledger.column("SELECT content FROM seen"))
        insert(db, "contents", history.select("contents", content=contents))
        ledger.forget_failures()

    def complete(self, merged_tars: Collection[str]) -> None:
        """Load every row of each image that is in the ledger, or in the tars about to be merged."""
        ledger = self._ledger
        history = self._history
        # A copy of an image that is stored already was decoded again, and the older one holds.
        contents = ledger.column("SELECT content FROM contents")
        stored = history.select("contents", content=contents, tar=merged_tars)
        usable = ([row.content] for row in stored if row.picture)
        ledger.db.executemany("DELETE FROM contents WHERE content = ?", usable)
        insert(ledger.db, "contents", stored)

        # The empty id selects the rejects.
        self._image_ids = {"", *ledger.column("SELECT picture FROM contents")}
        self._old_rows = history.select("rows", picture=self._image_ids)
        self._old_hashes = {row.content for row in self._old_rows if row.content}
        self._old_contents = history.select("contents", content=self._old_hashes)
        kept = (row for row in self._old_rows if row.picture and row.key not in self._changed_keys)
        _add_old_rows(ledger, kept)
        insert(ledger.db, "contents", self._old_contents)

    def make_samples(self) -> DatasetCounts:
        """Fill the ledger's table of samples, and count those of the whole source."""
        ledger = self._ledger
        cutoff = split.plain_cutoff(ledger.config)
        with contextlib.closing(scratch_database()) as db:
            as_it_was = Ledger(db, ledger.config, ledger.sources)
            as_it_was.leaders = ledger.leaders
            as_it_was.extra_scores = ledger.extra_scores
            _add_old_rows(as_it_was, self._old_rows)
            insert(db, "contents", self._old_contents)
            before = samples.make_samples(as_it_was, cutoff)
            for held_out, tar, image_id in db.execute("SELECT held_out, tar, picture FROM samples"):
                self.stale_images[held_out, tar].append(image_id)
        after = samples.make_samples(ledger, cutoff)

        last_totals = self._history.counts
        assert last_totals, "A history that has a basis has counts."
        totals = last_totals.replacing(before, after)
        if not (totals.counts["num_train"] and totals.counts["num_eval"]):
            raise EmptySplitError
        _check_rejects(ledger, totals.counts["read"])
        return totals

    def store_tables(self, uri: str, live_tars: Collection[str]) -> dict[str, File]:
        """Edit the history's tables. `live_tars` names the tars that still hold samples."""
        ledger = self._ledger
        old_urls = [row.url for row in self._old_rows if row.url]
        replaced: dict[str, Wanted] = {
            "rows": {"picture": self._image_ids},
            "seen": {"url": {*old_urls, *ledger.column("SELECT url FROM rows")}},
            "packed": {
                "unit": {*self._changed_units, *ledger.column("SELECT DISTINCT unit FROM packed")}
            },
            "contents": {
                "content": {*self._old_hashes, *ledger.column("SELECT content FROM contents")},
                "tar": self._history.tars.keys() - live_tars,
            },
        }
        pieces = {
            name: self._history.edit(name, replaced[name], rows)
            for name, rows in ledger.tables_to_keep(live_tars, with_rows=True).items()
        }
        return name_pieces(pieces) | _store_listing(ledger, self._keys, uri)


Scan = FullScan | IncrementalScan


def recall(ledger: Ledger, history: History | None) -> None:
    """Load all that a history knows of the source's files, so that they are not decoded again."""
    if history and history.has_intact_tables:
        ledger.tars |= history.tars
        for table in TABLES:
            insert(ledger.db, table, history.read(table))
        ledger.forget_lost_tars(history.lost)
        ledger.forget_failures()
        if history.manifest.details["readers"] != reader_versions():
            ledger.forget_older_readers()


def known_rows_for(ledger: Ledger, history: History | None) -> KnownRows | None:
    """Give the rows that a scan may pass over, which is none unless it can be incremental.

    Return None if no later scan could either. Images that need no caption are told from those that
    a table names by its rows, so a source that takes them needs every row.
    """
    if not _basis(ledger) or any(each.config.takes_uncaptioned for each in ledger.sources):
        return None
    if history and _can_build_on(history, ledger) and KNOWN_ROWS in history.manifest.files:
        return KnownRows.load(local_path(history.manifest.files[KNOWN_ROWS], verify=True))
    return KnownRows()


def begin_scan(
    ledger: Ledger, history: History | None, *, views: bool, may_be_incremental: bool
) -> Scan:
    """Choose a way through a scanned ledger, and load from the history what spares decoding."""
    row_keys = (key for (key,) in ledger.db.execute("SELECT key FROM rows WHERE key NOT NULL"))
    keys = np.fromiter(itertools.chain(row_keys, _container_keys(ledger)), np.int64)
    passed_keys = (ledger.known_rows or KnownRows()).passed_keys()
    keys = np.sort(np.concatenate([keys, passed_keys]))
    if may_be_incremental and history and _can_build_on(history, ledger):
        old_keys = np.load(local_path(history.manifest.files[LISTING], verify=True))
        changed = np.union1d(_with_other_counts(old_keys, keys), _with_other_counts(keys, old_keys))
        if len(changed) <= _MOST_CHANGED * len(old_keys):
            return IncrementalScan(ledger, keys, history, set(changed.tolist()))
    if len(passed_keys):
        raise RowsNeededError
    return FullScan(ledger, keys, history, views=views)


def _can_build_on(history: History, ledger: Ledger) -> bool:
    """Say whether a history allows an incremental scan, provided that little has changed."""
    basis = _basis(ledger)
    if history.lost or not basis or basis != history.manifest.details["basis"]:
        return False
    counts = history.counts
    return counts is not None and _has_enough(ledger, counts)


def _with_other_counts(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Pick those of `ours` that `theirs` has more or less often. Both are sorted, with repeats."""

    def counts_in(keys: np.ndarray) -> np.ndarray:
        return keys.searchsorted(ours, "right") - keys.searchsorted(ours, "left")

    return ours[counts_in(ours) != counts_in(theirs)]


def _restore_passed_rows(ledger: Ledger, old_rows: list[Any], changed_keys: set[int]) -> None:
    """Add the rows that were passed over though their key has changed, as a repeated row's does."""
    passed_keys = (ledger.known_rows or KnownRows()).passed_keys()
    is_changed = is_among(passed_keys, np.array(sorted(changed_keys), np.int64))
    by_key = {row.key: row for row in old_rows}
    _add_old_rows(ledger, (by_key[key] for key in passed_keys[is_changed].tolist()))


def _basis(ledger: Ledger) -> str | None:
    """Digest the settings that an incremental scan must share with the scan before it.

    There is none with `max_samples`, where one new row can push out another.
    """
    if any(pool.max_samples for pool in ledger.pools()):
        return None
    sources = [
        [source.name, source.prefix, source.held_out, caption_settings(source.config)]
        for source in ledger.sources
    ]
    cutoff = split.plain_cutoff(ledger.config)
    return digest([sources, cutoff, reader_versions(), *sorted(ledger.extra_scores)])


def _has_enough(ledger: Ledger, totals: DatasetCounts) -> bool:
    """Say whether nearly enough are held out. Only a full scan can choose more."""
    wanted = ledger.config.num_to_hold_out(totals.counts["pictures"])
    return totals.counts["num_eval"] >= _NEARLY * wanted


def _container_keys(ledger: Ledger) -> list[int]:
    return [
        container_key(container_name(container, None, ledger.sources[source].config), source)
        for source, container in ledger.containers
    ]


def _store_listing(ledger: Ledger, keys: np.ndarray, uri: str) -> dict[str, File]:
    """Store the sorted keys and the known rows, but for rejected files, which every scan reads."""
    rejected = ledger.column(
        "SELECT key FROM rejects JOIN rows ON rows.rowid = number WHERE url NOT NULL"
    )
    kept = keys[~is_among(keys, np.array(sorted(rejected), np.int64))]
    with tempfile.TemporaryDirectory() as temp:
        paths = [Path(temp, LISTING)]
        np.save(paths[0], kept, allow_pickle=False)
        if ledger.known_rows:
            paths.append(ledger.known_rows.save(Path(temp, KNOWN_ROWS), kept))
        return {path.name: store(uri, path.name, path) for path in paths}


def _add_old_rows(ledger: Ledger, rows: Iterable[Any]) -> None:
    """Add rows of the history, without their last column, which is the image's id."""
    insert(ledger.db, "rows", (row[:-1] for row in rows))


def _check_rejects(ledger: Ledger, num_read: int | None = None) -> None:
    if problem := too_many_rejects(ledger, num_read):
        raise UserError(problem)
