"""The shard stage: from a source to tars and indexes, at a cost in proportion to what changed.

Under `shards/`, `KEY/` is an output, `parts/` holds the tars that outputs point to, and
`sources/` holds each source's history: what its files were when they were last read.
"""

import contextlib
import dataclasses
import functools
import json
import re

import pyarrow as pa

from infra import storage
from infra.progress import Progress, no_progress
from infra.runtime.mapping import Mapper, map_if_several, map_once_it_pays
from infra.storage import integrity
from infra.storage.manifest import File, Manifest, digest, file_sha256, stage_key, store
from tasks.data.config import DataConfig
from tasks.data.dedup.leaders import LEADERS, LEADERS_SCHEMA, choose_leaders
from tasks.data.ingest.dataset_counts import DIGESTS, Summary, Tally
from tasks.data.ingest.history import KIND as HISTORY_KIND
from tasks.data.ingest.history import History
from tasks.data.ingest.indexes import Index, write_indexes
from tasks.data.ingest.reading import (
    VERSION,
    Reading,
    caption_settings,
    entries_of,
    image_settings,
    open_reading,
    readers,
)
from tasks.data.ingest.rejects import all_rejects
from tasks.data.ingest.scans import EmptySplitError, Pass, choose_pass
from tasks.data.ingest.unit_outputs import describe_tars, lost_files
from tasks.data.scratch import write_rows
from tasks.data.shards import INDEX_SCHEMA, KIND, NAMED_INDEX_SCHEMA, ShardList
from tasks.data.shards.identity import ids_under
from tasks.data.shards.tars import Merger, groups_to_merge

REJECTS_SCHEMA = pa.schema(dict.fromkeys(["where", "reason", "detail"], pa.string()))
VIEW_SIZE = 512
VIEWS_SCHEMA = pa.schema(
    [
        *(*NAMED_INDEX_SCHEMA, ("place", pa.string()), ("content", pa.string())),
        *((name, pa.int64()) for name in ("width", "height", "file_size", "num_rows")),
    ]
)

_VIEWS_PER_SHARD = 512
# How a source was read can change while its samples, and so their output, stay the same.
_REPORTED = ("formats", "notes", "captions_from", "split_files", "by_source")
_SHARD_NUMBER = re.compile(r"\d+(?=[^/]*\.(tar|tgz|tfrecords?|parquet)\b[^/]*$)")


def shard_dataset(
    config: DataConfig,
    root: str,
    *,
    allow_pipe: bool = False,
    progress: Progress = no_progress,
    mapper: Mapper = map_if_several,
    views: bool = False,
) -> tuple[Manifest, bool]:
    """The shards of `config.source` under `root`, and whether anything had to be made.

    With `views`, they hold the images for curation to look at, whatever size the model has.
    """
    root = storage.absolute(root)
    config = dataclasses.replace(config, image_ids=ids_under(root, config, claim=True))
    config = _for_views(config) if views else config

    def attempt(may_be_partial: bool) -> tuple[Manifest, bool]:
        with open_reading(config, storage.join(root, "shards"), allow_pipe=allow_pipe) as reading:
            return _shard(reading, mapper, progress, views, may_be_partial)

    with contextlib.suppress(EmptySplitError):
        return attempt(may_be_partial=True)
    return attempt(may_be_partial=False)


def _shard(
    reading: Reading, mapper: Mapper, progress: Progress, views: bool, may_be_partial: bool
) -> tuple[Manifest, bool]:
    ledger = reading.ledger
    config = reading.ledger.config
    history_uri = storage.join(reading.folder, "sources", _source_key(config, views))
    lost: set[File] = set()
    if history := History.find(history_uri):
        lost = lost_files({*history.manifest.files.values(), *history.output.files.values()})
        if not lost and _is_unchanged(reading, history.manifest):
            details = history.output.details | history.manifest.details["report"]
            return dataclasses.replace(history.output, details=details), False

    reading.scan(progress)
    progress(0, None, "finding what is new")
    work = choose_pass(ledger, history, lost, views=views, may_be_partial=may_be_partial)
    work.prepare()
    num_tars = len(ledger.tars)
    reading.decode("view" if views else "pixels", mapper, progress)
    if not views:
        progress(0, None, "finding copies")
        choose_leaders(reading, history, lost)
    # What models have said of views is stored by tar, so those stay as they are.
    may_merge = len(ledger.tars) > num_tars and not views
    groups = list(
        groups_to_merge(ledger.tars.values(), config.images_per_shard) if may_merge else ()
    )
    work.complete([tar.name for group in groups for tar in group])
    make_merger = functools.partial(Merger, storage.join(reading.folder, "parts"))
    for merged, group in zip(map_once_it_pays(make_merger, groups), groups, strict=True):
        ledger.replace_tars(group, merged)

    tally = work.make_samples()
    schema = VIEWS_SCHEMA if views else NAMED_INDEX_SCHEMA if config.named_sources else INDEX_SCHEMA
    indexes = write_indexes(ledger, reading.temp, schema, work.older, work.stale)
    digests = _digests(config, tally, work.digests, history)
    reusable = set(history.output.files.values()) - lost if history else set()
    output, is_new = _publish(reading, tally.summary(ledger), digests, indexes, reusable, views)
    _record_history(reading, history_uri, output, work, tally)
    return output, is_new or reading.num_decoded > 0


def _for_views(config: DataConfig) -> DataConfig:
    return dataclasses.replace(
        config,
        image_size=VIEW_SIZE,
        image_width=None,
        channels=3,
        fit="pad",
        codec="raw",
        image_ids="resized",
        eval_fraction=DataConfig.eval_fraction,
        shard_size=config.shard_size or _VIEWS_PER_SHARD,
    )


def _source_key(config: DataConfig, views: bool) -> str:
    """Runs with the same key build on each other. Captions and the split may differ among them."""
    settings = image_settings(config) | ({"views": True} if views else {})
    settings |= {"max_samples": config.max_samples, "shard_size": config.images_per_shard}
    return stage_key(HISTORY_KIND, VERSION, {"source": digest(_patterns(config))}, settings)


def _patterns(config: DataConfig) -> list[list[str]]:
    """The sources without the numbers of shards, so that a range may grow."""
    return [
        sorted({_SHARD_NUMBER.sub("#", each) for each in entries}) for entries in entries_of(config)
    ]


def _request(reading: Reading) -> str:
    """A digest of every file's stamp and every setting: if it is the same, so is the output."""
    config = reading.ledger.config
    settings = [caption_settings(config), config.eval_fraction, config.max_reject_rate, readers()]
    for each in config.named_sources:
        own = config.for_source(each)
        settings.append([each.name, each.max_samples, each.caption_template, caption_settings(own)])
    return digest([reading.catalog.fingerprint(), entries_of(config), config.version, settings])


def _is_unchanged(reading: Reading, history: Manifest) -> bool:
    if (folders := history.details["folders"]) is None:
        return False
    for folder in folders:
        reading.catalog.look_in(folder)
    return _request(reading) == history.details["request"]


def _digests(
    config: DataConfig, tally: Tally, in_order: dict[str, str] | None, history: History | None
) -> dict[str, str]:
    """Of the samples, whatever their order and their tars. They key every later stage."""
    found = {name: digest(tally.counts[name]) for name in DIGESTS}
    if in_order and config.image_ids == "resized":  # Stages are stored under these.
        found = dict(in_order)
    if config.newer_settings:
        found["pixels"] = digest([found["pixels"], config.policy.as_json(), config.codec])
    if history and (before := history.tally):  # Whichever kind of pass made them.
        same = (name for name in DIGESTS if before.counts[name] == tally.counts[name])
        found |= {name: history.output.inputs[name] for name in same}
    return found


def _publish(
    reading: Reading,
    summary: Summary,
    digests: dict[str, str],
    indexes: list[Index],
    reusable: set[File],
    views: bool,
) -> tuple[Manifest, bool]:
    """The output, and whether it is new. Its key is a digest of what it holds."""
    config = reading.ledger.config
    rejects = reading.temp / "rejects.parquet"
    write_rows(rejects, REJECTS_SCHEMA, all_rejects(reading.ledger))
    layout = [[each.split, each.tar.file.sha256, each.sha256] for each in indexes]
    inputs = digests | {"layout": digest(layout), "rejects": file_sha256(rejects)[:24]}
    inputs["source"] = digest([entries_of(config), summary.counts])
    tables = {"rejects": rejects}
    if leaders := reading.ledger.leaders:
        path = reading.temp / f"{LEADERS}.parquet"
        tables[LEADERS] = write_rows(path, LEADERS_SCHEMA, sorted(leaders.items()))
        inputs[LEADERS] = file_sha256(path)[:24]
    settings = {"policy": json.loads(json.dumps(config.policy.as_json()))}
    settings |= config.newer_settings | ({"views": True} if views else {})
    key = stage_key(KIND, VERSION, inputs, settings)
    uri = storage.join(reading.folder, key)
    metrics = {**summary.counts, "decoded": reading.num_decoded}
    if (found := Manifest.find(uri)) and not lost_files(found.files.values()):
        tars = {each.tar.file for each in indexes}
        if tars <= set(found.files.values()):
            details = found.details | {name: summary.details[name] for name in _REPORTED}
            return dataclasses.replace(found, metrics=dict(metrics), details=details), False

    stored = {file.sha256: file for file in reusable}
    listed = ShardList(uri, {name: store(uri, path.name, path) for name, path in tables.items()})
    for each in indexes:
        index = stored.get(each.sha256, each.file)
        listed.add(each.split, each.tar.file, index, each.num_samples, each.tar.num_records)
    details = summary.details | {"shards": listed.shards, "config": dataclasses.asdict(config)}
    details = json.loads(json.dumps(details))  # As it will be when it is loaded.
    contents = inputs, settings, listed.files, dict[str, float](metrics), details
    return Manifest(uri, KIND, key, *contents, 2 if config.newer_settings else 1).commit(), True


def _record_history(reading: Reading, uri: str, output: Manifest, work: Pass, tally: Tally) -> None:
    live = tally.group("tar").keys()
    files, tars = describe_tars(tar for tar in reading.ledger.tars.values() if tar.name in live)
    files |= work.store_tables(uri, live)
    if LEADERS in output.files:
        files[LEADERS] = store(uri, f"{LEADERS}.parquet", output.files[LEADERS].read())
    integrity.trust(files.values())
    details = {
        "output": output.key,
        "tars": tars,
        "request": None if reading.ledger.has_passing_failures() else _request(reading),
        "readers": readers(),
        "basis": work.basis,
        "tally": {"counts": dict(tally.counts), "examples": tally.examples},
        "report": {name: output.details[name] for name in _REPORTED},
        "folders": reading.catalog.folders_looked_in(),
    }
    key = uri.rpartition("/")[2]
    Manifest(uri, HISTORY_KIND, key, files=files, details=details, format=2).commit()
