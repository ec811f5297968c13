"""The shard stage: from a source to tars and indexes, at a cost in proportion to what changed.

Under `shards/`, `KEY/` is an output, `parts/` holds the tars that outputs point to, and
`sources/` holds each source's history: what its files were when they were last read.
"""

import contextlib
import dataclasses
import functools
import posixpath
import re
from typing import Literal

from infra import storage
from infra.progress import Progress, no_progress
from infra.runtime.mapping import Mapper, map_if_several, map_once_it_pays
from infra.storage import integrity
from infra.storage.manifest import Manifest, digest, stage_key, store
from tasks.data.config import DataConfig
from tasks.data.ingest.dataset_counts import DIGESTS, DatasetCounts
from tasks.data.ingest.history import KIND as HISTORY_KIND
from tasks.data.ingest.history import History
from tasks.data.ingest.leaders import choose_leaders, datasets_in
from tasks.data.ingest.ledger import Ledger
from tasks.data.ingest.output import READING_DETAILS, publish, write_indexes
from tasks.data.ingest.reading import (
    VERSION,
    DatasetReader,
    caption_settings,
    image_settings,
    open_dataset,
    reader_versions,
    source_entries,
)
from tasks.data.ingest.rows import RANKS
from tasks.data.ingest.scans import EmptySplitError, FullScan, Scan, begin_scan, known_rows_for
from tasks.data.ingest.split import EXTRA_SCORES, top_up
from tasks.data.shards import format1, tars
from tasks.data.shards.checked import CheckedParts
from tasks.data.shards.leader_table import LEADERS
from tasks.data.sources.tables.known_rows import RowsNeededError

_VIEW_SIZE = 512
_VIEWS_PER_SHARD = 512
_SHARD_NUMBER = re.compile(r"\d+(?=[^/]*\.(tar|tgz|tfrecords?|parquet)\b[^/]*$)")

# A run tries these in turn: to read only the rows that it does not know, to read them all and make
# samples of those that have changed, and to make samples of them all.
_Shortcut = Literal["known rows", "changed rows", "none"]


def shard_dataset(
    config: DataConfig,
    root: str,
    *,
    allow_pipe: bool = False,
    progress: Progress = no_progress,
    mapper: Mapper = map_if_several,
    views: bool = False,
) -> tuple[Manifest, bool]:
    """Shard `config.source` under `root`. Return the output, and whether anything had to be made.

    With `views`, the shards hold whole images for curation to look at, whatever the model's size.
    """
    root = storage.absolute(root)
    config = format1.resolve_image_ids(config, root)
    if views:
        config = _config_for_views(config)

    def attempt(shortcut: _Shortcut) -> tuple[Manifest, bool]:
        with open_dataset(config, storage.join(root, "shards"), allow_pipe=allow_pipe) as reader:
            return _shard(reader, mapper, progress, views, shortcut)

    with contextlib.suppress(EmptySplitError):
        with contextlib.suppress(RowsNeededError):
            return attempt("known rows")
        return attempt("changed rows")
    return attempt("none")


def _shard(
    reader: DatasetReader, mapper: Mapper, progress: Progress, views: bool, shortcut: _Shortcut
) -> tuple[Manifest, bool]:
    ledger = reader.ledger
    config = ledger.config

    # If no file and no setting has changed, the last output stands.
    history_uri = storage.join(reader.folder, "sources", history_key(config, views))
    history = History.find(history_uri)
    earlier = history.manifest if history else Manifest.find(history_uri)
    extra_scores = earlier.details.get(EXTRA_SCORES, []) if earlier else []
    if config.num_to_hold_out(RANKS):
        ledger.extra_scores = set(extra_scores)
    if history and not history.lost and _is_unchanged(reader, history):
        details = history.output.details | history.manifest.details["report"]
        return dataclasses.replace(history.output, details=details), False

    # Read the captions, and decode the files that the history does not know into new tars.
    if not views:
        ledger.known_rows = known_rows_for(ledger, history if shortcut == "known rows" else None)
    reader.scan(progress)
    progress(0, None, "finding what is new")
    scan = begin_scan(ledger, history, views=views, may_be_incremental=shortcut != "none")
    num_old_tars = len(ledger.tars)
    checked = checked_parts(reader, views)
    reader.decode("view" if views else "pixels", mapper, progress, checked.read())

    # Keep copies together, and merge small tars. Views have no split to keep, and what models
    # have said of them is stored by tar.
    groups = []
    if not views:
        progress(0, None, "finding copies")
        choose_leaders(reader, history)
        if len(ledger.tars) > num_old_tars:
            groups = list(tars.groups_to_merge(ledger.tars.values(), config.images_per_shard))
    scan.complete([tar.name for group in groups for tar in group])
    merge = functools.partial(tars.merge, storage.join(reader.folder, "parts"))
    for merged, group in zip(map_once_it_pays(lambda: merge, groups), groups, strict=True):
        ledger.replace_tars(group, merged)

    # Make the samples, publish them, and leave a history for the next run.
    if isinstance(scan, FullScan):  # Without its last output, any image may have been trained on.
        top_up(ledger, None if earlier and not history else datasets_in(reader.folder))
    totals = scan.make_samples()
    shards = write_indexes(reader, scan.old_shards, scan.stale_images, views)
    digests = _digests(ledger, scan, totals, history)
    reusable = set(history.output.files.values()) - history.lost if history else set()
    output, is_new = publish(reader, totals.summary(ledger), digests, shards, reusable, views)
    _record_history(reader, history_uri, output, scan, totals, extra_scores)
    checked.remove()
    return output, is_new or reader.num_decoded > 0


def _config_for_views(config: DataConfig) -> DataConfig:
    """Fix the settings that concern the model, so that one set of views serves every model."""
    return dataclasses.replace(
        config,
        image_size=_VIEW_SIZE,
        image_width=None,
        channels=3,
        fit="pad",
        codec="raw",
        image_ids="resized",
        eval_fraction=DataConfig.eval_fraction,
        eval_images=None,
        shard_size=config.shard_size or _VIEWS_PER_SHARD,
    )


def history_key(config: DataConfig, views: bool = False) -> str:
    """Name a source's history. Runs that share it may differ in their captions and their split."""
    settings = image_settings(config)
    settings |= {"max_samples": config.max_samples, "shard_size": config.images_per_shard}
    if views:
        settings["views"] = True
    # The numbers of shards are left out, so that a range of them may grow.
    patterns = [
        sorted({_SHARD_NUMBER.sub("#", entry) for entry in entries})
        for entries in source_entries(config)
    ]
    return stage_key(HISTORY_KIND, VERSION, {"source": digest(patterns)}, settings)


def checked_parts(reader: DatasetReader, views: bool = False) -> CheckedParts:
    """Give what checks have decoded of a source. It serves a run with any size of shard."""
    config = dataclasses.replace(reader.ledger.config, shard_size=None)
    return CheckedParts(reader.folder, digest([history_key(config, views), reader_versions()]))


def _request_digest(reader: DatasetReader) -> str:
    """Digest every file's stamp and every setting. If this is the same, so is the output."""
    config = reader.ledger.config
    settings = [
        caption_settings(config),
        config.eval_fraction,
        config.max_reject_rate,
        reader_versions(),
        *sorted(reader.ledger.extra_scores),
    ]
    for source in config.named_sources:
        own_settings = caption_settings(config.for_source(source))
        settings.append([source.name, source.max_samples, source.caption_template, own_settings])
    return digest([reader.catalog.fingerprint(), source_entries(config), config.version, settings])


def _is_unchanged(reader: DatasetReader, history: History) -> bool:
    details = history.manifest.details
    if details["folders"] is None:  # The last run looked in too many to remember.
        return False
    for folder in details["folders"]:  # Its rows named files here, beyond the source's listing.
        reader.catalog.look_in(folder)
    return _request_digest(reader) == details["request"]


def _digests(
    ledger: Ledger, scan: Scan, totals: DatasetCounts, history: History | None
) -> dict[str, str]:
    """Digest the samples, whatever their order and their tars. These key every later stage."""
    config = ledger.config
    if config.image_ids == "resized" and isinstance(scan, FullScan):
        digests = format1.ordered_digests(ledger.db)
    else:
        digests = {name: digest(totals.counts[name]) for name in DIGESTS}
    if format1.later_settings(config):  # Otherwise the ids themselves say what the pixels are.
        digests["pixels"] = digest([digests["pixels"], config.policy.as_json(), config.codec])
    # Samples that have not changed keep their digest, whichever kind of scan made it.
    if history and (before := history.counts):
        for name in DIGESTS:
            if before.counts[name] == totals.counts[name]:
                digests[name] = history.output.inputs[name]
    return digests


def _record_history(
    reader: DatasetReader,
    uri: str,
    output: Manifest,
    scan: Scan,
    totals: DatasetCounts,
    earlier_scores: list[int],
) -> None:
    """A run without `data.eval_images` hands on the `earlier_scores` of one that had it."""
    ledger = reader.ledger
    live_names = totals.histogram("tar").keys()
    live_tars = [tar for name, tar in ledger.tars.items() if name in live_names]
    files = tars.files_of(live_tars) | scan.store_tables(uri, live_names)
    if LEADERS in output.files:
        files[LEADERS] = store(uri, f"{LEADERS}.parquet", output.files[LEADERS].read())
    integrity.trust(files.values())
    details = {
        "output": output.key,
        "tars": [tar.as_json() for tar in live_tars],
        # Without a request, the next run cannot take the source for unchanged.
        "request": None if ledger.has_transient_failures() else _request_digest(reader),
        "readers": reader_versions(),
        "basis": scan.basis,
        EXTRA_SCORES: sorted(ledger.extra_scores) or earlier_scores,
        "tally": {"counts": dict(totals.counts), "examples": totals.examples},
        "report": {name: output.details[name] for name in READING_DETAILS},
        "folders": reader.catalog.folders_looked_in(),
    }
    Manifest(uri, HISTORY_KIND, posixpath.basename(uri), files=files, details=details).commit()
