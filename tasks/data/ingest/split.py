"""Choosing which images are held out.

An image has a score, which is a hash of its id, its leader's or its group's. Those that score below
`data.eval_fraction` of all possible scores are held out, which needs no record. If that leaves
fewer than `data.eval_images`, more are chosen among those that nothing can have been trained on.
Their scores are stored with the shards and with the source's history, so that they stay held out.

A source may also come with a split, in its folders, its files' names or a column. Its rows are then
put into one of two groups, whose scores lie at the two ends of the range.
"""

import array
import contextlib
import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from infra.storage.manifest import DamagedError
from tasks.data.config import DataConfig
from tasks.data.ingest.ledger import Ledger
from tasks.data.ingest.rows import HELD_OUT, RANKS, TRAINED_ON, split_score
from tasks.data.scratch import is_among
from tasks.data.shards import ShardSet, images_of, read_index
from tasks.data.sources import splits
from tasks.data.sources.base import Container, Record, Reject, SourceFile
from tasks.data.sources.listing import Listing
from tasks.data.sources.splits import Hints
from tasks.data.sources.tables.known_rows import (
    ENTRY,
    KnownRows,
    RowsNeededError,
    hash_of_file,
)

EXTRA_SCORES = "extra_held_out"
"""Their name in the details of shards and of a history."""
_MOST_OF_NEW_IMAGES = 1 / 3
"""A dataset that has too few held out catches up at this rate, and learns from the rest."""

_SCORES = """
SELECT picture, split_score(picture, grp) AS score
FROM rows JOIN contents USING (content) WHERE picture NOT NULL
"""
_COLUMNS = ("split", "Split", "subset", "set", "partition")
# What follows the split's name in that of a shard: `train-00000-of-00002-5f3a9c.parquet`.
_SHARD_NUMBER = re.compile(r"[-_.]\d+(-of-\d+)?(-[0-9a-f]+)?\.[^/]*$")

Item = Record | Reject | Container


def plain_cutoff(config: DataConfig) -> int:
    """Give the score below which `data.eval_fraction` of all possible images lie."""
    return 0 if config.eval_source is not None else int(config.eval_fraction * RANKS)


def cutoff_for(ledger: Ledger) -> int:
    """Give the plain cutoff, moved just so far that neither split of this dataset is empty."""
    if ledger.config.eval_source is not None:
        return 0
    lowest, highest = ledger.db.execute(
        f"SELECT min(low), max(low) FROM (SELECT min(score) AS low FROM ({_scores(ledger)}) "
        "GROUP BY picture)"
    ).fetchone()
    if lowest is None:
        return 0
    if lowest == highest and ledger.leaders:
        # All the images look like one. They can still be trained on, though no comparison will
        # accept those that are held out.
        ledger.leaders.clear()
        return cutoff_for(ledger)
    cutoff = plain_cutoff(ledger.config)
    if not ledger.extra_scores:
        cutoff = max(cutoff, lowest + 1)
    return min(cutoff, highest)


def top_up(ledger: Ledger, stored: Iterable[ShardSet] | None = ()) -> None:
    """Add to `ledger.extra_scores` until enough images are held out. The ledger has every row.

    `stored` are the datasets that models may have learned from, or None if some of them are lost.
    """
    config = ledger.config
    if not config.num_to_hold_out(RANKS):
        return
    cutoff = plain_cutoff(config)
    counts = "count(DISTINCT picture), count(DISTINCT iif(score < ?, picture, NULL))"
    query = f"SELECT {counts} FROM ({_scores(ledger)})"
    num_images, num_below = ledger.db.execute(query, [cutoff]).fetchone()
    wanted = config.num_to_hold_out(num_images)
    if num_below >= wanted and not ledger.extra_scores:
        return

    # What was held out before stays so, even from another source or at another image size.
    datasets = list(stored or ())
    ledger.extra_scores.update(*(each.manifest.details.get(EXTRA_SCORES, ()) for each in datasets))
    images: dict[int, set[str]] = defaultdict(set)
    query = f"SELECT * FROM ({_scores(ledger)}) WHERE score < ?"
    for image_id, score in ledger.db.execute(query, [int(_MOST_OF_NEW_IMAGES * RANKS)]):
        images[score].add(image_id)
    ledger.extra_scores &= images.keys()
    held_out = set[str]().union(
        *(images[score] for score in images if ledger.holds_out(score, cutoff))
    )
    if len(held_out) < wanted and stored is not None:
        with contextlib.suppress(DamagedError):  # What that dataset holds is then unknown.
            leaders = {each: ledger.leaders.of(each) for ids in images.values() for each in ids}
            trained = _in_training({*leaders, *leaders.values()}, datasets)
            for score, ids in sorted(images.items()):
                is_new = trained.isdisjoint([*ids, *map(leaders.get, ids)])
                if is_new and score >= cutoff and len(held_out) + len(ids - held_out) <= wanted:
                    ledger.extra_scores.add(score)
                    held_out |= ids
    if len(held_out) == num_images:  # All the others have been deleted.
        ledger.extra_scores.clear()


def _scores(ledger: Ledger) -> str:
    """Return a query for each image's scores. It has several if its rows are in several groups."""

    def score(image_id: str, group: str | None) -> int:
        return split_score(ledger.leaders.of(image_id), group)

    ledger.db.create_function("split_score", 2, score)
    return _SCORES


def _in_training(image_ids: Collection[str], datasets: Iterable[ShardSet]) -> set[str]:
    wanted = pa.array(image_ids, pa.string())
    indexes = {
        shard.index.sha256: shard.index for each in datasets for shard in each.shards("train")
    }
    found: set[str] = set()
    for index in indexes.values():
        own = images_of(read_index(index))
        found.update(own.filter(pc.is_in(own, wanted)).to_pylist())
    return found


# A source's own split.


def add_with_given_split(
    ledger: Ledger, items: Iterable[Item], listing: Listing, source: int
) -> None:
    """Add a listing's scanned items to the ledger, each on the side where the source has put it."""
    own = ledger.sources[source]
    heeds_hints = not (own.held_out or own.config.pool_splits)
    known_rows = ledger.known_rows or KnownRows()

    # Whether there is a split shows only at the end, so each row's hints are noted meanwhile.
    db = ledger.db
    db.execute("CREATE TABLE IF NOT EXISTS hinted (name TEXT, hints INT)")
    db.execute("DELETE FROM hinted")
    numbers = known_rows.hint_numbers
    numbers_met = set()
    loose = array.array("q")  # Each loose image's `row`, `file` and `hints`, as in an `ENTRY`.

    def noting_hints() -> Iterator[Item]:
        for item in items:
            if not isinstance(item, Reject):
                hints = _hints(item, listing) if heeds_hints else ()
                number = numbers.setdefault(hints, len(numbers))
                numbers_met.add(number)
                if isinstance(item, Record) and isinstance(item.image, SourceFile):
                    file = hash_of_file(item.image) if item.row_hash else 0
                    loose.extend([item.row_hash, file, number])
                    if hints:
                        name = own.prefix + item.image.name
                        db.execute("INSERT INTO hinted VALUES (?, ?)", [name, number])
            yield item

    last_row = ledger.last_row
    ledger.add_scanned(noting_hints(), source)
    passed = known_rows.take_passed(source)
    numbers_met.update(np.unique(passed["hints"]).tolist())
    sides = splits.sides([hints for hints, number in numbers.items() if number in numbers_met])
    if len(set(sides.values())) < 2:
        sides = {}
    sides_by_number = {numbers[hints]: side for hints, side in sides.items()}
    if sides:
        _place_rows(ledger, last_row, sides_by_number)
    noted = np.asarray(loose).reshape(-1, 3)
    has_hashed_rows = noted[:, 0].any()
    if ledger.known_rows and (len(passed) or has_hashed_rows):
        read = _entries(ledger, last_row, noted)
        _hand_on_rows(known_rows, passed, read, sides_by_number)
    if not sides:
        return
    ledger.containers = list(_placed_containers(ledger, listing, source, sides))
    fate = "held out" if ledger.config.eval_source is None else "left out for data.eval_source"
    listing.note(
        f"{listing.label} has a split of its own, whose validation and test images are {fate}. "
        "data.pool_splits=true ignores it."
    )


def _place_rows(ledger: Ledger, after: int, sides: dict[int, bool]) -> None:
    """Group the rows that come `after` one. `sides` says which of the `hinted` are held out."""
    # The held-out side comes last, so that it keeps an image that both sides name.
    for is_held_out, group in ((False, TRAINED_ON), (True, HELD_OUT)):
        wanted = ",".join(str(number) for number, side in sides.items() if side == is_held_out)
        ledger.db.execute(
            "UPDATE rows SET grp = ?1, key = rank_of(key || ?1) WHERE rowid > ?2 "
            f"AND name IN (SELECT name FROM hinted WHERE hints IN ({wanted}))",
            [group, after],
        )


def _entries(ledger: Ledger, after: int, noted: np.ndarray) -> np.ndarray:
    """Make an `ENTRY` for each loose image's row `after` one, from what was `noted` of it."""
    query = "SELECT key, rank FROM rows WHERE rowid > ? AND url NOT NULL ORDER BY rowid"
    entries = np.zeros(len(noted), ENTRY)
    entries[["key", "rank"]] = np.fromiter(ledger.db.execute(query, [after]), "i8,i8")
    for name, values in zip(["row", "file", "hints"], noted.T, strict=True):
        entries[name] = values
    return entries


def _hand_on_rows(
    known_rows: KnownRows, passed: np.ndarray, read: np.ndarray, sides: dict[int, bool]
) -> None:
    """Note the rows that were `read` for the next run, and check those that were `passed` over.

    Rows that put one image on different sides bear on one another, so they are read on every run.
    """
    side_of_hints = np.zeros(len(known_rows.hint_numbers), np.int8)
    side_of_hints[list(sides)] = [1 + is_held_out for is_held_out in sides.values()]
    read["side"] = side_of_hints[read["hints"]]
    if (passed["side"] != side_of_hints[passed["hints"]]).any():
        raise RowsNeededError
    is_wanted = read["row"] != 0  # A row without a hash cannot be recognised.
    if sides:
        # A rank is the hash of an image's name, and leaves room for the side in its int64.
        placings = np.unique(np.concatenate([4 * e["rank"] + e["side"] for e in (passed, read)]))
        ranks = placings // 4
        disputed = ranks[1:][ranks[1:] == ranks[:-1]]
        if is_among(passed["rank"], disputed).any():
            raise RowsNeededError
        is_wanted &= ~is_among(read["rank"], disputed)
    known_rows.read.append(read[is_wanted])


def _placed_containers(
    ledger: Ledger, listing: Listing, source: int, sides: dict[Hints, bool]
) -> Iterator[tuple[int, Container]]:
    """Yield the ledger's containers, of which one source's now give records in a group."""
    for number, container in ledger.containers:
        is_held_out = sides.get(_hints(container, listing)) if number == source else None
        if is_held_out is not None and ledger.config.eval_source is None:
            yield number, _in_group(container, HELD_OUT if is_held_out else TRAINED_ON)
        elif not is_held_out:
            yield number, container


def _hints(item: Record | Container, listing: Listing) -> Hints:
    """Return what a row's column says of its side, then its table's name, and then its folders."""
    if isinstance(item, Container):
        return splits.claims(_SHARD_NUMBER.sub("", item.file.name))
    assert isinstance(item.image, SourceFile), "Only containers hold an image's bytes."
    value = next((item.fields[name] for name in _COLUMNS if name in item.fields), None)
    hints = splits.claims(value, "column") if isinstance(value, str) else ()
    if item.where != item.image.name:
        table = item.where.rpartition(":")[0]
        hints += splits.claims(_SHARD_NUMBER.sub("", table), "table")
    elif "split" in item.fields:  # Class folders, or the image's own file, have said all there is.
        return hints
    return hints + splits.claims(listing.inner_folder(item.image))


def _in_group(container: Container, group: str) -> Container:
    file = dataclasses.replace(container.file, stamp=container.file.stamp + group)
    return Container(file, functools.partial(_read_in_group, container.read, group))


def _read_in_group(
    read: Callable[[SourceFile, DataConfig], Iterator[Record | Reject]],
    group: str,
    file: SourceFile,
    config: DataConfig,
) -> Iterator[Record | Reject]:
    for item in read(file, config):
        yield item if isinstance(item, Reject) else dataclasses.replace(item, group=group)
