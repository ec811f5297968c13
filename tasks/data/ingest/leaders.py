"""Choosing the side of the held-out split for images that are copies.

An image's id decides its side. A copy goes by the id of another image instead, its leader. The
choice is made once, when the image is first sharded, and is stored with the shards. An image
therefore never changes sides because copies of it come or go, and one that was sharded without a
search for copies stays where it is.
"""

import contextlib
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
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
from tasks.data.ingest.reading import DatasetReader
from tasks.data.ingest.rows import split_score
from tasks.data.scratch import insert, read_rows
from tasks.data.shards import HASH_DIGITS, SPLITS, ShardSet, images_of, read_index
from tasks.data.shards.leader_table import LEADERS, LeaderTable
from tasks.data.shards.tars import Tar

# The largest of a group leads it, so that adding smaller copies leaves a split as it was. Ties go
# by digits of the id that the split does not use, so that a group is as likely to be held out as
# a single image is.
_NEW_IMAGES = """
CREATE TABLE new_images AS SELECT picture, tar, record FROM contents WHERE tar IN new_tars
GROUP BY picture ORDER BY width * height DESC, substr(picture, 16), picture
"""


def choose_leaders(reader: DatasetReader, history: History | None) -> None:
    """Fill `ledger.leaders` with the stored choices, and with those for the images just decoded."""
    ledger = reader.ledger
    old_tars = {}
    if history:
        tables = [each.files.get(LEADERS) for each in (history.output, history.manifest)]
        intact = [table for table in tables if table not in history.lost]
        if intact:
            ledger.leaders = LeaderTable(intact[0])
        if intact and history.has_intact_tables:
            old_tars = {name: t for name, t in history.tars.items() if t.file not in history.lost}
        else:
            history = None  # Every image then counts as new, and is looked for in other shards.

    # Group the new images among themselves. A group is known by the place of its first image.
    thumbnails = _new_thumbnails(ledger, ledger.tars.keys() - old_tars.keys(), reader.temp)
    firsts = first_copies(thumbnails)
    old_copies = _old_copies(ledger, history, old_tars, thumbnails, firsts) if history else {}
    groups = _groups(ledger, firsts, old_copies)

    # An image that has had a side before keeps it, even if it had to be decoded again.
    members = set(itertools.chain.from_iterable(groups.values()))
    if history:
        placed = {row.picture for row in history.select("contents", picture=members)}
    else:
        placed = _recall_from_storage(ledger, reader.folder, members)
    placed |= ledger.leaders.among(members)

    for first, group in groups.items():
        older = [*placed.intersection(group), *old_copies.get(first, [])]
        leader = _safest(map(ledger.leaders.of, older or group[:1]))
        for each in group:
            if each not in placed:
                ledger.leaders.add(each, leader)


def _safest(leaders: Iterable[str]) -> str:
    """Pick one that is trained on if any is, whatever share is held out."""
    return max(leaders, key=lambda leader: split_score(leader, None))


def _read_leaders(table: File | None) -> dict[str, str]:
    return dict(read_rows(local_path(table, verify=True))) if table else {}


def _new_thumbnails(ledger: Ledger, new_tars: Collection[str], temp: Path) -> Thumbnails:
    """Make the table `new_images`, and return their thumbnails in its order."""
    db = ledger.db
    db.execute("CREATE TABLE new_tars (tar TEXT PRIMARY KEY)")
    insert(db, "new_tars", zip(new_tars))
    db.execute(_NEW_IMAGES)
    return thumbnails_of(ledger, "new_images", temp)


def thumbnails_of(ledger: Ledger, table: str, temp: Path) -> Thumbnails:
    """Gather in a file the thumbnail for each row of a table that has a `tar` and a `record`."""
    count = ledger.scalar(f"SELECT count(*) FROM {table}")
    if not count:
        return Thumbnails.join([])
    pixels = np.asarray(np.memmap(temp / "thumbnails", np.uint8, "w+", shape=(count, *SHAPE)))
    originals = np.empty(count, ORIGINAL)
    rows = ledger.db.execute(f"SELECT tar, record, rowid - 1 FROM {table} ORDER BY tar")
    for name, in_tar in itertools.groupby(rows, lambda row: row[0]):
        _, records, places = zip(*in_tar, strict=True)
        tar = ledger.tars[name]
        policy = ledger.config.policy.at(tar.bucket)
        found = read_thumbnails(StoredImages(tar.file, policy, records))
        pixels[list(places)] = found.pixels
        originals[list(places)] = found.originals
    return Thumbnails(pixels, originals)


def _old_copies(
    ledger: Ledger,
    history: History,
    old_tars: dict[str, Tar],
    thumbnails: Thumbnails,
    firsts: np.ndarray,
) -> dict[int, list[str]]:
    """List, for each group of new images, the ids of its copies in the old tars."""
    policy = ledger.config.policy
    names = {tar.file: name for name, tar in old_tars.items()}
    stored = [
        StoredImages(tar.file, policy.at(tar.bucket), range(tar.num_records))
        for tar in old_tars.values()
    ]
    matches = [
        (int(firsts[place]), (names[images.tar], record))
        for place, images, record in copies_among(thumbnails, stored)
    ]
    image_ids = history.image_ids_at({where for _, where in matches})
    copies = defaultdict(list)
    for first, where in matches:
        if where in image_ids:
            copies[first].append(image_ids[where])
    return copies


def _groups(ledger: Ledger, firsts: np.ndarray, matched: Iterable[int]) -> dict[int, list[str]]:
    """List the ids in each group that has several new images or is `matched`, by its first."""
    is_wanted = np.bincount(firsts, minlength=len(firsts)) > 1
    is_wanted[list(matched)] = True
    groups = defaultdict(list)
    image_ids = ledger.db.execute("SELECT picture FROM new_images ORDER BY rowid")
    for (image_id,), first in zip(image_ids, firsts, strict=True):
        if is_wanted[first]:
            groups[int(first)].append(image_id)
    return groups


def _recall_from_storage(ledger: Ledger, folder: str, members: set[str]) -> set[str]:
    """Give the new images the leaders that they have in any shards under `folder`.

    A source has no history after it has moved, or at a new image size. Its images may have been
    trained on all the same. This looks for `members` and for every image that ever had a leader,
    and returns the ids that it found.
    """
    tables: dict[str | None, dict[str, str]] = {}  # By hash, since most nights leave it as it was.
    leaders_by_index: dict[str, tuple[File, dict[str, str]]] = {}  # Likewise.
    for dataset in datasets_in(folder):
        table = dataset.manifest.files.get(LEADERS)
        sha256 = table.sha256 if table else None
        with contextlib.suppress(DamagedError):  # It may be the one that is being made again.
            if sha256 not in tables:
                tables[sha256] = _read_leaders(table)
            for shard in dataset.shards(*SPLITS):
                leaders_by_index.setdefault(shard.index.sha256, (shard.index, tables[sha256]))

    followers = set[str]().union(*tables.values())
    new_images = ledger.db.execute("SELECT picture FROM new_images")
    wanted = members | {image_id for (image_id,) in new_images if image_id in followers}
    if not wanted:
        return wanted

    wanted_array = pa.array(wanted, pa.string())
    choices = defaultdict(set)
    for index, leaders in leaders_by_index.values():
        with contextlib.suppress(DamagedError):
            image_ids = images_of(read_index(index))
            for image_id in image_ids.filter(pc.is_in(image_ids, wanted_array)).to_pylist():
                choices[image_id].add(leaders.get(image_id, image_id))
    for image_id, options in choices.items():
        ledger.leaders.add(image_id, _safest(options))
    return set(choices)


def datasets_in(folder: str) -> Iterator[ShardSet]:
    """Yield every output under `folder` that a model could have been trained on."""
    for name in sorted(storage.list_names(folder)):
        if re.fullmatch(f"[0-9a-f]{{{HASH_DIGITS}}}", name):
            with contextlib.suppress(DamagedError):
                manifest = Manifest.find(storage.join(folder, name))
                if manifest and "views" not in manifest.settings:
                    yield ShardSet(manifest)
