"""All that the shard stage knows of format 1.

In format 1, an image's id is a hash of its pixels at the model's size, and a dataset's digests hash
its samples in order. Ids decide the held-out split and digests key the later stages, so storage
that began in that format goes on using both. No bit of what is computed here may ever change.
"""

import dataclasses
import hashlib
import itertools
import json
import sqlite3

import numpy as np
from PIL import Image

from infra import images, storage
from infra.storage.manifest import Manifest
from tasks.data.config import DataConfig
from tasks.data.scratch import Rows
from tasks.data.shards import HASH_DIGITS, ShardSet, short_hash
from tasks.data.shards.codecs import netpbm_header

_MARKER = "ids-of-originals"  # An empty file in storage that did not begin in format 1.


def resolve_image_ids(config: DataConfig, root: str) -> DataConfig:
    """Replace `image_ids="auto"` with the kind of id that a storage root has.

    It goes by the root and not by the source, since a source that has moved or grown must not hold
    out what the root's models were trained on. An empty root is marked as new.
    """
    folder = storage.join(root, "shards")
    names = storage.list_names(folder)
    if config.image_ids == "auto":
        is_format_1 = names and _MARKER not in names
        config = dataclasses.replace(config, image_ids="resized" if is_format_1 else "original")
    if not names and config.image_ids == "original":
        storage.write_bytes(storage.join(folder, _MARKER), b"")
    return config


def later_settings(config: DataConfig) -> dict[str, str]:
    """Pick the settings that format 1 could not have. Without any, keys are those of format 1."""
    settings: dict[str, str] = {}
    if config.codec != "raw":
        settings["codec"] = config.codec
    if config.image_ids == "original":
        settings["image_ids"] = "original"
    return settings


def decode_with_resized_id(
    opened: Image.Image, policy: images.ImagePolicy, *, as_view: bool
) -> tuple[str, str | None, Image.Image, np.ndarray]:
    """Decode an image, and return the first four fields of a `DecodedImage`.

    A view is the whole image, reduced to the policy's size if it is larger.
    """

    def decode(to_srgb: bool) -> tuple[str, Image.Image, np.ndarray]:
        whole = images.decode_image(opened, policy, to_srgb=to_srgb)
        if as_view:
            whole = whole.copy()
            whole.thumbnail((policy.size, policy.size))
            pixels = np.asarray(whole)
        else:
            pixels = images.fit_image(whole, policy)
        return short_hash(netpbm_header(pixels.shape), pixels.tobytes()), whole, pixels

    has_profile = images.needs_srgb_conversion(opened)
    srgb_id, whole, pixels = decode(to_srgb=True)
    # Format 1 ignored colour profiles, so the id is that of the unconverted pixels.
    image_id = decode(to_srgb=False)[0] if has_profile else srgb_id
    return image_id, srgb_id if srgb_id != image_id else None, whole, pixels


def ordered_digests(db: sqlite3.Connection) -> dict[str, str]:
    """Hash the samples of a ledger in order. The ledger must hold the whole dataset."""
    pixels = hashlib.sha256()
    captions = hashlib.sha256()
    samples = db.execute(
        "SELECT samples.picture, held_out, srgb, captions FROM samples "
        "CROSS JOIN contents USING (content) ORDER BY samples.rowid"
    )
    for (image_id, side), copies in itertools.groupby(samples, lambda sample: sample[:2]):
        held_out = bool(side)
        srgb_ids = []
        for *_, srgb_id, texts in copies:
            srgb_ids.append(srgb_id or "")
            captions.update(json.dumps([image_id, held_out, sorted(json.loads(texts))]).encode())
        colours = "".join(sorted(srgb_ids))
        pixels.update(f"{image_id} {held_out} {len(srgb_ids)}\n{colours}".encode())
    return {
        "pixels": pixels.hexdigest()[:HASH_DIGITS],
        "captions": captions.hexdigest()[:HASH_DIGITS],
    }


def upgrade_history(history: Manifest, output: Manifest) -> Manifest:
    """Add to a source's history the details that format 1 lacks. `output` is its shards."""
    if history.format > 1:
        return history
    trained_on = {shard.tar for shard in ShardSet(output).shards("train")}
    tars = [
        tar | {"held_out": history.files[tar["name"]] not in trained_on}
        for tar in history.details["tars"]
    ]
    lacking = dict.fromkeys(["tally", "readers", "basis"])
    return dataclasses.replace(history, details=lacking | history.details | {"tars": tars})


def upgrade_rows(rows: Rows, num_columns: int) -> Rows:
    """Add the last column to the rows of a history's table, where format 1 lacks it."""
    return ((*row, None)[:num_columns] for row in rows)
