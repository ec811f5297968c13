"""Reading a dataset as the shard stage does, to report on it or to convert it."""

import contextlib
import functools
import itertools
import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from infra import storage
from infra.images import ImagePolicy
from infra.progress import Progress, no_progress
from infra.runtime.mapping import map_once_it_pays
from infra.storage import fetch
from infra.storage.manifest import DamagedError, Manifest
from tasks.data.check.image_settings import choose_settings
from tasks.data.check.survey import Survey, finds_cropped_copies
from tasks.data.config import EVAL_IMAGES, DataConfig
from tasks.data.formats.common import Example
from tasks.data.ingest import samples, split
from tasks.data.ingest.dataset_counts import Summary, too_many_rejects
from tasks.data.ingest.decoding import Payload
from tasks.data.ingest.history import History
from tasks.data.ingest.ledger import Ledger
from tasks.data.ingest.reading import open_dataset, source_entries
from tasks.data.ingest.rows import HELD_OUT
from tasks.data.ingest.scans import recall
from tasks.data.ingest.sharding import checked_parts, history_key
from tasks.data.shards import format1
from tasks.data.shards.tars import tars_of
from tasks.data.sources.base import Reject

_UNSEEN_COPIES = (
    "Among so many images, or at so small a size, this check misses copies that were cropped or "
    "shifted. Curation finds them."
)


@dataclass(frozen=True)
class Inspection:
    """A dataset that has been read."""

    ledger: Ledger
    summary: Summary
    problem: str | None
    """Why the shard stage would refuse these data, if it would."""

    def rejects(self) -> Iterator[Reject]:
        return (Reject(*row) for row in self.ledger.rejects())

    def examples(self, held_out: bool | None = None) -> Iterator[Example]:
        """Yield the samples, or those of one side, with their images, in the source's order."""
        side = "" if held_out is None else f"WHERE held_out = {held_out}"
        query = f"SELECT id, captions, tar, offset, size FROM samples {side} ORDER BY number"
        for sample_id, captions, tar, offset, size in self.ledger.db.execute(query):
            image = storage.read_bytes(self.ledger.tars[tar].file.url, offset, offset + size)
            yield Example(sample_id, image, tuple(json.loads(captions)))

    @property
    def has_given_split(self) -> bool:
        """Whether the source came with a split of its own."""
        return bool(self.ledger.scalar("SELECT count(*) FROM rows WHERE grp = ?", HELD_OUT))


@contextlib.contextmanager
def inspect(
    config: DataConfig, payload: Payload, *, allow_pipe: bool, progress: Progress = no_progress
) -> Iterator[Inspection]:
    """Read a dataset into temporary tars, which last as long as the context."""
    with open_dataset(config, None, allow_pipe=allow_pipe) as reader:
        reader.scan(progress)
        # A cluster's machines could not reach the temporary folder.
        reader.decode(payload, functools.partial(map_once_it_pays, stay_local=True), progress)
        yield _counted(reader.ledger, resized=payload != "original")


@dataclass(frozen=True)
class Check:
    """What `tessera check` has found."""

    inspection: Inspection
    survey: Survey
    num_decoded: int
    bytes_kept: int
    """What lies in storage for a run to use, beside the shards of earlier runs."""


@contextlib.contextmanager
def check_dataset(
    config: DataConfig, root: str, given: Collection[str] = (), progress: Progress = no_progress
) -> Iterator[Check]:
    """Read a dataset, decoding only what no run and no check under `root` has decoded.

    `given` names the settings that the user chose. A `pipe:` source is run.
    """
    root = storage.absolute(root)
    folder = storage.join(root, "shards")
    # Nothing shows when a command's output changes, so none of it is kept for a run to find.
    entries = itertools.chain.from_iterable(source_entries(config))
    keeps_parts = not any(each.startswith(fetch.PIPE) for each in entries)
    # With a run's kind of ids and its default for `eval_images`, as many are held out as in a run.
    config = format1.resolve_image_ids(config, root)
    if config.eval_images is None and "eval_fraction" not in given:
        config = replace(config, eval_images=EVAL_IMAGES)
    settings = choose_settings(config, given, folder)
    history_uri = storage.join(folder, "sources", history_key(settings.decoded))
    with open_dataset(settings.decoded, folder if keeps_parts else None, allow_pipe=True) as reader:
        ledger = reader.ledger
        reader.scan(progress)
        with contextlib.suppress(DamagedError):  # The next run mends it.
            recall(ledger, History.find(history_uri))
        checked = checked_parts(reader)
        # A cluster's machines may not reach a local folder.
        mapper = functools.partial(map_once_it_pays, stay_local=storage.is_local(reader.folder))
        reader.decode("pixels", mapper, progress, checked.read())
        parts = [part for part in reader.parts if keeps_parts and _is_in_use(part, ledger)]
        if parts:
            checked.write(parts)

        if settings.note:
            ledger.notes.append(settings.note)
        reported = settings.reported
        inspection = _counted(ledger, policy=reported.policy)
        details = inspection.summary.details
        width = reported.image_width or reported.image_size
        details["fitted_to"] = f"{width} by {reported.image_size} px, data.fit={reported.fit}"
        del details["duplicates"]  # The survey counts identical images among the other copies.
        if not finds_cropped_copies(ledger):
            details["notes"].append(_UNSEEN_COPIES)
        survey = Survey(ledger, reader.temp, progress)
        bytes_kept = sum(file.size for part in parts for file in part.files.values())
        yield Check(inspection, survey, reader.num_decoded, bytes_kept)


def _is_in_use(part: Manifest, ledger: Ledger) -> bool:
    """Say whether a part has images of the dataset, or has only tables."""
    names = tars_of(part)
    return not names or not ledger.tars.keys().isdisjoint(names)


def _counted(ledger: Ledger, resized: bool = True, policy: ImagePolicy | None = None) -> Inspection:
    split.top_up(ledger)
    totals = samples.make_samples(ledger, split.cutoff_for(ledger), policy)
    return Inspection(ledger, totals.summary(ledger, resized), too_many_rejects(ledger))
