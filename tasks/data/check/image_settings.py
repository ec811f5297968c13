"""Choosing the size at which `tessera check` decodes images, and keeps them for a run."""

import contextlib
import dataclasses
import math
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from infra import storage
from infra.storage.manifest import DamagedError, Manifest
from infra.storage.room import free_bytes
from tasks.data.check.survey import MOST_ALIGNED
from tasks.data.config import DataConfig
from tasks.data.dedup import fingerprints
from tasks.data.ingest.reading import open_dataset
from tasks.data.ingest.sharding import history_key
from tasks.data.sources.listing import Listing

_FROM_A_RUN = (
    *("image_size", "image_width", "channels", "fit", "bucket_multiple", "background"),
    *("codec", "shard_size"),
)
_SMALL_SIZE = 32  # That of the recipes for a laptop, so that their runs can use it.
# The most that is kept at a size which no run may want, and at one that the user has named.
_BYTES_FOR_A_GUESS = 100 * 2**20
_BYTES_FOR_A_NAMED_SIZE = 20 * 2**30
_SHARE_OF_FREE_DISK = 1 / 4
# Without loose images to count, their number is guessed from the size of the other files.
_TABLES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")
_BYTES_PER_ROW = 100
_BYTES_PER_PACKED_IMAGE = 5000
_IMAGES_IN_A_STREAM = 100_000


@dataclasses.dataclass(frozen=True)
class CheckSettings:
    reported: DataConfig
    """The report says what these would crop and enlarge."""
    decoded: DataConfig
    """Images are decoded and kept with these."""
    note: str | None = None


def choose_settings(config: DataConfig, given: Collection[str], folder: str) -> CheckSettings:
    """Follow a run that has sharded the source under `folder`, or else keep what there is room for.

    `given` names the settings that the user chose, which no run overrules.
    """
    if runs := list(_as_in_runs(config, given, folder)):
        run = max(runs, key=lambda each: each.image_size)
        note = f"Images are as an earlier run had them: {run.image_size} px, data.fit={run.fit}."
        return CheckSettings(run, run, note if run.policy != config.policy else None)

    with open_dataset(config, folder, allow_pipe=True) as reader:
        count = sum(_guess_count(each) for source in reader.sources for each in source.listings)
    room = _BYTES_FOR_A_NAMED_SIZE if "image_size" in given else _BYTES_FOR_A_GUESS
    if storage.is_local(folder):
        room = min(room, int(_SHARE_OF_FREE_DISK * free_bytes(Path(folder))))
    # The search that finds cropped copies needs more pixels.
    size = fingerprints.SIDE if count <= MOST_ALIGNED else _SMALL_SIZE
    if config.image_size <= size or count * config.bytes_per_image <= room:
        return CheckSettings(config, config)

    width = config.image_width and math.ceil(config.image_width * size / config.image_size)
    small = dataclasses.replace(config, image_size=size, image_width=width, bucket_multiple=None)
    note = f"To save time and room, images were decoded at {size} px, as the sheet shows."
    if "image_size" not in given:
        note += " With a run's size in --image-size, that run need not decode them again."
    return CheckSettings(config, small, note)


def _as_in_runs(config: DataConfig, given: Collection[str], folder: str) -> Iterator[DataConfig]:
    """Yield the settings of each history of this source that agrees with those `given`."""
    for key in sorted(storage.list_names(storage.join(folder, "sources"))):
        with contextlib.suppress(DamagedError, ValueError):  # The settings may not go together.
            history = Manifest.find(storage.join(folder, "sources", key))
            output = history and Manifest.find(storage.join(folder, history.details["output"]))
            stored = output.details["config"] if output else {}
            values: dict[str, Any] = {
                name: tuple(value) if isinstance(value, list) else value
                for name, value in stored.items()
                if name in _FROM_A_RUN and name not in given
            }
            candidate = dataclasses.replace(config, **values)
            if output and history_key(candidate) == key:
                yield candidate


def _guess_count(listing: Listing) -> int:
    if listing.num_images:
        return listing.num_images
    return sum(
        _IMAGES_IN_A_STREAM
        if file.size is None
        else file.size // (_BYTES_PER_ROW if file.has_suffix(*_TABLES) else _BYTES_PER_PACKED_IMAGE)
        for file in listing.files()
    )
