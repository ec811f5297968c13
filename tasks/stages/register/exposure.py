"""Which images a model and its ancestors were trained on, without reading the whole chain.

Nightly retraining adds an ancestor each night. A model's record is made from its parent's and from
the indexes in which their data differ, and is stored, so the next night reads just that one.
"""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from infra import storage
from infra.storage.manifest import File, Manifest, digest, store
from tasks.artifacts.kinds import KINDS, path_in_root
from tasks.artifacts.lineage import Generation, ancestry
from tasks.artifacts.outputs import find_intact
from tasks.artifacts.published import is_published
from tasks.data.scratch import write_table
from tasks.data.shards import images_of, read_index

_KIND, _FILE = "exposure", "retired.parquet"


@dataclass(frozen=True)
class Exposure:
    tokens: Manifest | None = None
    """The newest training data that can be found."""
    retired: pa.Array = field(default_factory=lambda: pa.array([], pa.string()))
    """The ids of images that only older ones had."""
    unknown: frozenset[str] = frozenset()
    """The models in the chain whose training data cannot be found."""

    def then(self, child: Generation) -> "Exposure":
        if child.tokens is None:
            return Exposure(self.tokens, self.retired, self.unknown | {child.model})
        old, new = training_indexes(self.tokens), training_indexes(child.tokens)
        gone = pc.unique(pa.concat_arrays([self.retired, _images(old, old.keys() - new)]))
        if len(gone):
            gone = gone.filter(pc.invert(pc.is_in(gone, _images(new, new.keys() - old))))
        return Exposure(child.tokens, gone, self.unknown)


def exposure_of(model: str, root: str) -> Exposure:
    found, line = Exposure(), []
    for each in ancestry(model, root):
        if (record := _record_for(each, root)) and (stored := find_intact(record.uri)[0]):
            retired = read_index(stored.files[_FILE])["image"].combine_chunks()
            found = Exposure(each.tokens, retired, frozenset(stored.details["unknown"]))
            break
        line.append(each)
    for each in reversed(line):
        found = found.then(each)
    # What cannot be found today may be back tomorrow, unless it is a published model's data.
    if line and (record := _record_for(line[0], root)) and all(map(is_published, found.unknown)):
        with tempfile.TemporaryDirectory() as temp:
            path = write_table(Path(temp, _FILE), pa.table({"image": found.retired}))
            record.files[_FILE] = store(record.uri, _FILE, path)
        record.details["unknown"] = sorted(found.unknown)
        record.commit()
    return found


def training_indexes(tokens: Manifest | None) -> dict[str, File]:
    """By their hashes, since retraining keeps most of them."""
    files = tokens.files.items() if tokens else ()
    return {f.sha256: f for n, f in files if n.startswith("train/") and n.endswith(".parquet")}


def _images(indexes: dict[str, File], which: Iterable[str]) -> pa.Array:
    chunks = [chunk for each in which for chunk in images_of(read_index(indexes[each])).chunks]
    return pa.chunked_array(chunks, pa.string()).combine_chunks()


def _record_for(each: Generation, root: str) -> Manifest | None:
    if not (each.dalle and each.tokens and (path := path_in_root(each.dalle.uri))):
        return None
    uri = storage.join(root, KINDS[_KIND].folder, key := digest(path))
    return Manifest(uri, _KIND, key, details={"sources": {"dalle": path}})
