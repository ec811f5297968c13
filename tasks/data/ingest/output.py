"""Writing the shard stage's output: an index for each tar and split, and then the manifest."""

import dataclasses
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from infra import storage
from infra.storage import integrity
from infra.storage.manifest import File, Manifest, digest, file_sha256, stage_key, store
from tasks.data.ingest.dataset_counts import Summary
from tasks.data.ingest.reading import VERSION, DatasetReader, source_entries
from tasks.data.ingest.split import EXTRA_SCORES
from tasks.data.scratch import table_of, write_rows, write_table
from tasks.data.shards import (
    HASH_DIGITS,
    INDEX_SCHEMA,
    KIND,
    NAMED_INDEX_SCHEMA,
    SPLITS,
    Shard,
    ShardList,
    format1,
    images_of,
    read_index,
)
from tasks.data.shards.leader_table import LEADERS
from tasks.data.shards.tars import Tar

ShardKey = tuple[int, str]
"""Whether a shard is held out, and the name of its tar."""

# How a source was read can change while its samples, and so their output, stay the same.
READING_DETAILS = ("formats", "notes", "captions_from", "passed_over", "split_files", "by_source")
_REJECTS_SCHEMA = pa.schema(dict.fromkeys(["where", "reason", "detail"], pa.string()))
# Curation also needs to know about each view's original file.
_VIEWS_SCHEMA = pa.schema(
    [
        *NAMED_INDEX_SCHEMA,
        *((name, pa.string()) for name in ("place", "content")),
        *((name, pa.int64()) for name in ("width", "height", "file_size", "num_rows")),
    ]
)


@dataclass(frozen=True)
class Index:
    """The index of one split into one tar."""

    file: File | Path
    """A local path, until it is stored."""
    sha256: str
    num_samples: int


def write_indexes(
    reader: DatasetReader,
    old_shards: Mapping[ShardKey, Shard],
    stale_images: Mapping[ShardKey, Sequence[str]],
    views: bool,
) -> list[tuple[str, Tar, Index]]:
    """Write an index for each split and tar that have samples in common, oldest tar first.

    The ledger's samples are added to those of `old_shards`, once `stale_images` are taken out.
    """
    ledger = reader.ledger
    schema = NAMED_INDEX_SCHEMA if ledger.config.named_sources else INDEX_SCHEMA
    if views:
        schema = _VIEWS_SCHEMA
    indexes = {
        key: Index(shard.index, shard.index.sha256, shard.num_samples)
        for key, shard in old_shards.items()
        if key not in stale_images and key[1] in ledger.tars
    }

    def write(key: ShardKey, rows: list[tuple[Any, ...]]) -> None:
        table = table_of(rows, schema)
        if key in old_shards:
            old = read_index(old_shards[key].index).cast(schema)
            is_stale = pc.is_in(images_of(old), pa.array(stale_images.get(key, []), pa.string()))
            table = pa.concat_tables([old.filter(pc.invert(is_stale)), table])
            table = table.sort_by([("record", "ascending"), ("id", "ascending")])
        if len(table):
            path = write_table(reader.temp / "{}-{}.parquet".format(*key), table)
            indexes[key] = Index(path, file_sha256(path), len(table))

    query = (
        f"SELECT held_out, tar, {', '.join(schema.names)} FROM samples ORDER BY 1, 2, record, id"
    )
    for key, samples in itertools.groupby(ledger.db.execute(query), lambda sample: sample[:2]):
        # Captions are sorted, so that the order of the source's rows and lists changes no byte.
        rows = [
            (sample_id, sorted(json.loads(captions)), *rest)
            for _, _, sample_id, captions, *rest in samples
        ]
        write(key, rows)
    for key in stale_images.keys() - indexes.keys():  # These have only lost samples.
        write(key, [])
    return [
        (split, tar, indexes[held_out, name])
        for held_out, split in enumerate(SPLITS)
        for name, tar in ledger.tars.items()
        if (held_out, name) in indexes
    ]


def publish(
    reader: DatasetReader,
    summary: Summary,
    digests: dict[str, str],
    shards: list[tuple[str, Tar, Index]],
    reusable: set[File],
    views: bool,
) -> tuple[Manifest, bool]:
    """Commit the output unless it exists, and say whether it is new.

    Its key is a digest of what it holds. An index that is among the `reusable` files of the last
    output is not stored again.
    """
    ledger = reader.ledger
    config = ledger.config
    tables = {
        "rejects": write_rows(reader.temp / "rejects.parquet", _REJECTS_SCHEMA, ledger.rejects())
    }
    if ledger.leaders:
        tables[LEADERS] = ledger.leaders.write(reader.temp / f"{LEADERS}.parquet")

    inputs = digests | {name: file_sha256(path)[:HASH_DIGITS] for name, path in tables.items()}
    inputs["layout"] = digest(
        [[split, tar.file.sha256, each.sha256] for split, tar, each in shards]
    )
    inputs["source"] = digest([source_entries(config), summary.counts])
    settings = {"policy": _as_loaded(config.policy.as_json()), **format1.later_settings(config)}
    if views:
        settings["views"] = True
    key = stage_key(KIND, VERSION, inputs, settings)
    uri = storage.join(reader.folder, key)
    metrics: dict[str, float] = {**summary.counts, "decoded": reader.num_decoded}

    if found := Manifest.find(uri):
        files = set(found.files.values())
        if not integrity.damaged(files) and all(tar.file in files for _, tar, _ in shards):
            details = found.details | {name: summary.details[name] for name in READING_DETAILS}
            return dataclasses.replace(found, metrics=metrics, details=details), False

    stored = {file.sha256: file for file in reusable}
    listed = ShardList(uri, {name: store(uri, path.name, path) for name, path in tables.items()})
    for split, tar, index in shards:
        file = stored.get(index.sha256, index.file)
        listed.add(split, tar.file, file, index.num_samples, tar.num_records, tar.bucket)
    details = summary.details | {"shards": listed.shards, "config": dataclasses.asdict(config)}
    if ledger.extra_scores:
        details[EXTRA_SCORES] = sorted(ledger.extra_scores)
    output = Manifest(uri, KIND, key, inputs, settings, listed.files, metrics, _as_loaded(details))
    return output.commit(), True


def _as_loaded(value: Any) -> Any:
    """Turn tuples into lists, so that a new manifest equals the same one read from storage."""
    return json.loads(json.dumps(value))
