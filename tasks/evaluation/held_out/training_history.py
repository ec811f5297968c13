"""Which images a model and its ancestors were trained on, without reading the whole chain.

Nightly retraining adds an ancestor each night. A model's record is made from its parent's and from
the indexes in which their data differ, and is stored, so the next night reads just that one.
"""

import functools
import json
import tempfile
from collections.abc import Container, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from infra import storage
from infra.images import ImagePolicy
from infra.storage.manifest import File, Manifest, digest, store
from tasks.artifacts.kinds import KINDS, path_in_root, root_of, source
from tasks.artifacts.lineage import Generation, ancestry
from tasks.artifacts.outputs import find_intact
from tasks.artifacts.published import is_published
from tasks.data.dedup.stored import StoredImages
from tasks.data.scratch import write_table
from tasks.data.shards import ShardSet, images_of, read_index

_KIND = "exposure"
_VERSION = 2  # Records of the first had ids alone, and are made again from the chain.
_FILE = "retired.parquet"
_TARS_FILE = "tars.json"


@dataclass(frozen=True)
class TrainingHistory:
    tokens: Manifest | None = None
    """The newest training data that can be found."""
    removed_image_ids: pa.Array = field(default_factory=lambda: pa.array([], pa.string()))
    """The ids of images that only older ones had."""
    unknown: frozenset[str] = frozenset()
    """The models in the chain whose training data cannot be found."""
    removed_images: tuple[StoredImages, ...] = ()
    """Where those images are stored, so that their copies can be recognised."""

    @functools.cached_property
    def shards(self) -> ShardSet | None:
        """The images from which its `tokens` were made."""
        found = self.tokens and source(self.tokens, "shards")
        return ShardSet(found) if found else None

    def extended_with(self, child: Generation) -> "TrainingHistory":
        if child.tokens is None:
            return replace(self, unknown=self.unknown | {child.model})
        old = training_indexes(self.tokens)
        new = training_indexes(child.tokens)
        gone = pc.unique(pa.concat_arrays([self.removed_image_ids, _images(old, old.keys() - new)]))
        if len(gone):
            gone = gone.filter(pc.invert(pc.is_in(gone, _images(new, new.keys() - old))))
        stored = _locate(gone, self.shards, old.keys() - new) if len(gone) and self.shards else ()
        return TrainingHistory(
            child.tokens, gone, self.unknown, _merged([*self.removed_images, *stored])
        )


def history_of(model: str, root: str, is_last_chance: bool = False) -> TrainingHistory:
    """With `is_last_chance`, store it whatever it lacks, since its ancestors are to be deleted."""
    found = TrainingHistory()
    line = []
    for each in ancestry(model, root):
        if (record := _record_for(each, root)) and (stored := find_intact(record.uri)[0]):
            removed = read_index(stored.files[_FILE])["image"].combine_chunks()
            unknown = frozenset(stored.details["unknown"])
            found = TrainingHistory(
                each.tokens, removed, unknown, _load(stored.files[_TARS_FILE], root)
            )
            break
        line.append(each)
    for each in reversed(line):
        found = found.extended_with(each)
    # What cannot be found today may be back tomorrow, unless it is a published model's data.
    is_final = is_last_chance or all(map(is_published, found.unknown))
    if line and is_final and (record := _record_for(line[0], root)):
        with tempfile.TemporaryDirectory() as temp:
            path = write_table(Path(temp, _FILE), pa.table({"image": found.removed_image_ids}))
            record.files[_FILE] = store(record.uri, _FILE, path)
        record.files[_TARS_FILE] = store(record.uri, _TARS_FILE, _dump(found.removed_images, root))
        record.details["unknown"] = sorted(found.unknown)
        record.commit()
    return found


def removed_tars(record: Manifest, root: str) -> list[File]:
    """Return the tars in which a stored history looks for copies of images that were removed."""
    file = record.files.get(_TARS_FILE)
    return [each.tar for each in _load(file, root)] if file else []


def training_indexes(tokens: Manifest | None) -> dict[str, File]:
    """Return them by their hashes, since retraining keeps most of them."""
    files = tokens.files.items() if tokens else ()
    return {f.sha256: f for n, f in files if n.startswith("train/") and n.endswith(".parquet")}


def _images(indexes: dict[str, File], which: Iterable[str]) -> pa.Array:
    chunks = [chunk for each in which for chunk in images_of(read_index(indexes[each])).chunks]
    return pa.chunked_array(chunks, pa.string()).combine_chunks()


def _locate(images: pa.Array, dataset: ShardSet, indexes: Container[str]) -> Iterator[StoredImages]:
    """Find the `images` in those of the dataset's training `indexes`, which are named by hash."""
    for shard in dataset.shards("train"):
        if shard.index.sha256 in indexes:
            index = read_index(shard.index)
            records = index.filter(pc.is_in(images_of(index), images))["record"].to_pylist()
            if records:
                yield StoredImages(shard.tar, shard.policy, records)


def _merged(sets: Iterable[StoredImages]) -> tuple[StoredImages, ...]:
    """Leave one entry for each tar."""
    by_tar: dict[str, StoredImages] = {}
    for each in sets:
        known = by_tar.get(each.tar.sha256, each)
        records = tuple(sorted({*known.records, *each.records}))
        by_tar[each.tar.sha256] = replace(each, records=records)
    return tuple(by_tar.values())


def _dump(sets: Iterable[StoredImages], root: str) -> bytes:
    """A tar under `root` is named from there, so that the root can be moved."""
    rows = []
    for each in sets:
        row = asdict(each)
        row["is_in_root"] = root_of(each.tar.url) == root
        if row["is_in_root"]:
            row["tar"]["url"] = storage.relative(each.tar.url, root)
        rows.append(row)
    return json.dumps(rows).encode()


def _load(file: File, root: str) -> tuple[StoredImages, ...]:
    sets = []
    for row in json.loads(file.read()):
        tar = File(**row["tar"])
        if row["is_in_root"]:
            tar = replace(tar, url=storage.join(root, tar.url))
        sets.append(StoredImages(tar, ImagePolicy(**row["policy"]), tuple(row["records"])))
    return tuple(sets)


def _record_for(each: Generation, root: str) -> Manifest | None:
    if not (each.dalle and each.tokens and (path := path_in_root(each.dalle.uri))):
        return None
    uri = storage.join(root, KINDS[_KIND].folder, key := digest([path, _VERSION]))
    return Manifest(uri, _KIND, key, details={"sources": {"dalle": path}})
