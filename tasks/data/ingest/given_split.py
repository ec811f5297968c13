"""Honouring the split that a source comes with, in its folders, its files' names or a column.

Whether there is one shows only once the source has been scanned. Its rows are then put into one of
two groups, whose scores lie at the two ends of the range that `split` draws from.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator

from tasks.data.config import DataConfig
from tasks.data.ingest.ledger import Ledger
from tasks.data.ingest.rows import HELD_OUT, TRAINED_ON
from tasks.data.sources import splits
from tasks.data.sources.base import Container, Record, Reject, SourceFile
from tasks.data.sources.listing import Listing

_COLUMNS = ("split", "Split", "subset", "set", "partition")
# What follows the split's name in that of a shard: `train-00000-of-00002-5f3a9c.parquet`.
_SHARD_NUMBER = re.compile(r"[-_.]\d+(-of-\d+)?(-[0-9a-f]+)?\.[^/]*$")

Hints = tuple[splits.Claim, ...]
Item = Record | Reject | Container


def add_with_given_split(
    ledger: Ledger, items: Iterable[Item], listing: Listing, source: int
) -> None:
    """Add a listing's scanned items to the ledger, each on the side where the source has put it."""
    own = ledger.sources[source]
    if own.held_out or own.config.pool_splits:
        ledger.add_scanned(items, source)
        return

    # Note the hints of each row while it is added.
    db = ledger.db
    db.execute("CREATE TABLE IF NOT EXISTS hinted (name TEXT, hints INT)")
    db.execute("DELETE FROM hinted")
    numbers: dict[Hints, int] = {}

    def noting_hints() -> Iterator[Item]:
        for item in items:
            if not isinstance(item, Reject) and (hints := _hints(item, listing)):
                number = numbers.setdefault(hints, len(numbers))
                if isinstance(item, Record) and isinstance(item.image, SourceFile):
                    name = own.prefix + item.image.name
                    db.execute("INSERT INTO hinted VALUES (?, ?)", [name, number])
            yield item

    ledger.add_scanned(noting_hints(), source)
    sides = splits.sides(numbers)
    if not sides:
        return

    # The held-out side comes last, so that it keeps an image that both sides name.
    is_replaced = ledger.config.eval_source is not None
    for is_held_out, group in ((False, TRAINED_ON), (True, HELD_OUT)):
        wanted = ",".join(str(numbers[each]) for each in sides if sides[each] == is_held_out)
        rows = f"source = {source} AND name IN (SELECT name FROM hinted WHERE hints IN ({wanted}))"
        if not is_replaced:
            db.execute(f"UPDATE rows SET grp = ?1, key = rank_of(key || ?1) WHERE {rows}", [group])
        elif is_held_out:
            db.execute(f"DELETE FROM rows WHERE {rows}")
    containers = []
    for number, container in ledger.containers:
        side = sides.get(_hints(container, listing)) if number == source else None
        if side is None or (is_replaced and not side):
            containers.append((number, container))
        elif not is_replaced:
            containers.append((number, _in_group(container, HELD_OUT if side else TRAINED_ON)))
    ledger.containers = containers
    fate = "left out, since data.eval_source is set" if is_replaced else "held out"
    listing.note(
        f"{listing.label} has a split of its own, whose validation and test images are {fate}. "
        "data.pool_splits=true ignores it."
    )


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
    elif value is not None:  # Class folders, or the image's own file, have said all there is.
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
