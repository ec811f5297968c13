"""Choosing the side of the split for images that are copies.

An image's id decides its side. A copy goes by the id of another image instead, its leader. The
choice is made once, when the image is first sharded, and is stored with the shards. An image
therefore never changes sides because copies of it come or go, and one that an earlier release
sharded stays where it is.
"""

import contextlib
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from infra import storage
from infra.storage.cache import local_path
from infra.storage.manifest import DamagedError, File, Manifest
from tasks.data.dedup.search import copies_among, first_copies
from tasks.data.dedup.stored import StoredImages, read_thumbnails
from tasks.data.dedup.thumbnails import ORIGINAL, SHAPE, Thumbnails
from tasks.data.ingest.history import History
from tasks.data.ingest.ledger import Ledger
from tasks.data.ingest.reading import Reading
from tasks.data.ingest.rows import split_score
from tasks.data.scratch import read_rows
from tasks.data.shards import SPLITS, ShardSet, images_of, read_index
from tasks.data.shards.identity import HASH_DIGITS

LEADERS = "leaders"
"""The name of the table among the files of shards, and of their source's history. The choices
cannot be made again from the data, so both keep them. Data without copies have no such table."""
LEADERS_SCHEMA = pa.schema({"image": pa.string(), "leader": pa.string()})

# The largest of a group leads it, so that adding smaller copies leaves a split as it was. Ties go
# by digits of the id that the split does not use, so that a group is as likely to be held out as
# a single image is.
_NEW_IMAGES = """
CREATE TABLE new_images AS SELECT picture, tar, record FROM contents WHERE tar IN new_tars
GROUP BY picture ORDER BY width * height DESC, substr(picture, 16), picture
"""


def choose_leaders(reading: Reading, history: History | None, lost: set[File]) -> None:
    """Fill `ledger.leaders` with the stored choices, and with those for the images just decoded.

    `lost` are the files that the history names and that are no longer intact.
    """
    ledger = reading.ledger
    old_tars = history.tars() if history else {}
    old_tars = {name: tar for name, tar in old_tars.items() if tar.file not in lost}
    holders = [history.output, history.manifest] if history else []
    intact = [each for each in holders if each.files.get(LEADERS) not in lost]
    if intact:
        ledger.leaders = _read_leaders(intact[0])
    if history and not (intact and lost.isdisjoint(history.tables())):
        history = None
        old_tars = {}

    thumbnails = _new_thumbnails(ledger, ledger.tars.keys() - old_tars.keys(), reading.temp)
    firsts = first_copies(thumbnails)
    old_copies: dict[int, list[str]] = defaultdict(list)
    if history:
        policy = ledger.config.policy
        names = {tar.file: name for name, tar in old_tars.items()}
        stored = [StoredImages(t.file, policy, range(t.num_records)) for t in old_tars.values()]
        matches = [
            (int(firsts[place]), (names[each.tar], record))
            for place, each, record in copies_among(thumbnails, stored)
        ]
        images = history.images_at({where for _, where in matches})
        for first, where in matches:
            old_copies[first] += [images[where]] if where in images else []

    groups = _groups(ledger, firsts, old_copies.keys())
    members = set(itertools.chain.from_iterable(groups.values()))
    if history:
        placed = {row[1] for row in history.select("contents", picture=members)}
    else:
        placed = _recall_from_storage(reading.folder, members, ledger)
    placed |= members.intersection([*ledger.leaders, *ledger.leaders.values()] if members else [])
    for first, group in groups.items():
        older = [*placed.intersection(group), *old_copies.get(first, [])]
        leader = _safest(ledger.leaders.get(each, each) for each in older or group[:1])
        ledger.leaders |= {each: leader for each in group if each not in placed and each != leader}


def _safest(leaders: Iterable[str]) -> str:
    """Pick one that is trained on if any is, whatever share is held out."""
    return max(leaders, key=lambda leader: split_score(leader, None))


def _read_leaders(manifest: Manifest) -> dict[str, str]:
    table = manifest.files.get(LEADERS)
    return dict(read_rows(local_path(table, verify=True))) if table else {}


def _new_thumbnails(ledger: Ledger, tars: Collection[str], temp: Path) -> Thumbnails:
    """Make the table `new_images`, and return their thumbnails in its order. They lie on disk."""
    db = ledger.db
    db.execute("CREATE TABLE new_tars (tar TEXT PRIMARY KEY)")
    db.executemany("INSERT INTO new_tars VALUES (?)", zip(tars))
    db.execute(_NEW_IMAGES)
    count = ledger.one("SELECT count(*) FROM new_images")
    if not count:
        return Thumbnails.join([])
    pixels = np.asarray(np.memmap(temp / "thumbnails", np.uint8, "w+", shape=(count, *SHAPE)))
    originals = np.empty(count, ORIGINAL)
    rows = db.execute("SELECT tar, record, rowid - 1 FROM new_images ORDER BY tar")
    for name, own in itertools.groupby(rows, lambda row: row[0]):
        _, records, places = zip(*own, strict=True)
        found = read_thumbnails(StoredImages(ledger.tars[name].file, ledger.config.policy, records))
        pixels[list(places)] = found.pixels
        originals[list(places)] = found.originals
    return Thumbnails(pixels, originals)


def _groups(ledger: Ledger, firsts: np.ndarray, matched: Iterable[int]) -> dict[int, list[str]]:
    """List the ids in each group that has several new images or is `matched`, by its first."""
    wanted = np.bincount(firsts, minlength=len(firsts)) > 1
    wanted[list(matched)] = True
    groups = defaultdict(list)
    images = ledger.db.execute("SELECT picture FROM new_images ORDER BY rowid")
    for (image,), first in itertools.compress(zip(images, firsts, strict=True), wanted[firsts]):
        groups[int(first)].append(image)
    return groups


def _recall_from_storage(folder: str, members: set[str], ledger: Ledger) -> set[str]:
    """Give the new images the leaders that they have in any shards under `folder`.

    A source has no history after it has moved, or at a new image size. Its images may have been
    trained on all the same. Returns the ids that were found, of which `members` are looked for.
    """
    datasets = list(_all_shards(folder))
    tables = {}  # By hash, since most nights leave the table as it was.
    for dataset in datasets:
        table = dataset.manifest.files.get(LEADERS)
        if table and table.sha256 not in tables:
            with contextlib.suppress(DamagedError):  # It may be the one that is being made again.
                tables[table.sha256] = _read_leaders(dataset.manifest)
    followers = set[str]().union(*tables.values())
    new_images = ledger.db.execute("SELECT picture FROM new_images") if followers else []
    images = members | {image for (image,) in new_images if image in followers}

    wanted = pa.array(list(images), pa.string())
    choices = defaultdict(set)
    searched: set[str] = set()
    for dataset in datasets if images else []:
        table = dataset.manifest.files.get(LEADERS)
        if table and table.sha256 not in tables:
            continue
        leaders = tables[table.sha256] if table else {}
        for index in _indexes(dataset):
            if index.sha256 in searched:
                continue
            searched.add(index.sha256)
            with contextlib.suppress(DamagedError):
                ids = images_of(read_index(index))
                for image in ids.filter(pc.is_in(ids, wanted)).to_pylist():
                    choices[image].add(leaders.get(image, image))
    for image, options in choices.items():
        if (leader := _safest(options)) != image:
            ledger.leaders.setdefault(image, leader)
    return set(choices)


def _all_shards(folder: str) -> Iterator[ShardSet]:
    for name in sorted(storage.list_names(folder)):
        if re.fullmatch(f"[0-9a-f]{{{HASH_DIGITS}}}", name):
            with contextlib.suppress(DamagedError):
                manifest = Manifest.find(storage.join(folder, name))
                if manifest and "views" not in manifest.settings:
                    yield ShardSet(manifest)


def _indexes(shards: ShardSet) -> Sequence[File]:
    return [shard.index for split in SPLITS for shard in shards.shards(split)]
