"""Turning shards of images into shards of latents, a tar at a time.

In storage, the stage's output is called "tokens" and the latents of one tar "codes", whatever kind
of latents they are.
"""

import contextlib
import io
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from infra import storage
from infra.images import ImagePolicy
from infra.storage import fetch
from infra.storage.manifest import DamagedError, File, Manifest, stage_key
from models.io.migrations import upgrade_latents
from models.latents import LatentSpec
from tasks.artifacts.arrays import to_npy
from tasks.artifacts.bundles import autoencoder_of, vae_digest
from tasks.artifacts.parts import OutputFolder, commit_part
from tasks.data.shards import SPLITS, Shard, ShardSet, iter_records
from tasks.data.shards.tars import pieces_of
from tasks.jobs.job import Spec

_PART_KIND = "codes"
_LATENTS = "codes.npy"
_MIRRORED = {"mirrored": "yes"}


@dataclass(frozen=True)
class TokensSpec(Spec):
    KIND = "tokens"
    SPLITS_LAYERS = False


@dataclass(frozen=True)
class TarToEncode:
    """One part of the stage's work: a tar of images, and the output that will hold its latents."""

    root: str
    tar: File
    num_records: int
    policy: ImagePolicy
    output: Manifest

    def stored_latents(self) -> dict[int, np.ndarray]:
        """Return the latents of the tars that this one was merged from, by their record in it."""
        found: dict[int, np.ndarray] = {}
        start = 0
        for sha256, num_records in pieces_of(self.tar):
            uri = _describe(self.root, _PART_KIND, self.output.inputs | {"tar": sha256}).uri
            with contextlib.suppress(DamagedError):  # Then its images are encoded again.
                if piece := Manifest.find(uri):
                    latents = np.load(io.BytesIO(piece.files[_LATENTS].read()))
                    found.update(enumerate(latents, start))
            start += num_records
        return found

    def batches(self, size: int, skip: Container[int]) -> Iterator[np.ndarray]:
        """Yield uint8 [images, height, width, channels], without the records in `skip`."""
        for batch in iter_records(self.tar, self.policy, size, skip):
            yield batch[:, :, ::-1].copy() if "mirrored" in self.output.inputs else batch

    def commit(
        self, new: list[np.ndarray], stored: Mapping[int, np.ndarray], spec: LatentSpec
    ) -> None:
        """Store the whole tar's latents. `new` has those of each image that `batches` gave."""
        rest = iter(new)
        latents = [
            upgrade_latents(stored[record][None], spec)[0] if record in stored else next(rest)
            for record in range(len(new) + len(stored))
        ]
        array = spec.to_stored(np.stack(latents))
        commit_part(self.output, {_LATENTS: to_npy(array)}, pictures=len(new))


def _describe(root: str, kind: str, inputs: dict[str, str]) -> Manifest:
    key = stage_key(kind, TokensSpec.VERSION, inputs, {})
    return OutputFolder(root, kind).describe(key, inputs)


class Encoding:
    """The work of encoding a shard set with one autoencoder.

    Latents are kept for each (autoencoder, tar), so only new tars are encoded. Captions and
    deletions stay in the shards' own indexes. With `mirror`, training images get a second set,
    since the latents of a mirrored image cannot be made from its own.
    """

    def __init__(self, shards: ShardSet, vae: Manifest, root: str, mirror: bool = False) -> None:
        self.root = root
        self.shards = shards
        self.vae = vae
        self.sources = {"shards": shards.manifest.uri, "vae": vae.uri}
        vae_id = vae_digest(vae)
        inputs = {"vae": vae_id, "pixels": shards.pixels_digest, "captions": shards.captions_digest}
        self.output = _describe(root, "tokens", inputs | _MIRRORED if mirror else inputs)
        self.largest_tar = 0
        """The most images that any one tar has."""
        self.orders: dict[str, TarToEncode] = {}
        """Every tar to encode, by the key of its part. Two shards may share a tar."""
        self._indexes: dict[str, File] = {}
        self._part_keys: dict[str, str] = {}  # By the name of the output's file.
        for split in SPLITS:
            for number, shard in enumerate(shards.shards(split)):
                name = f"{split}/{number:05}"
                self._indexes[f"{name}.parquet"] = shard.index
                self.largest_tar = max(self.largest_tar, shard.num_records)
                inputs = {"vae": vae_id, "tar": shard.tar.sha256}
                self._add(f"{name}.npy", shard, inputs)
                if mirror and split == "train":
                    self._add(f"{name}.mirrored.npy", shard, inputs | _MIRRORED)

    def missing(self) -> list[str]:
        """Return the keys of the `orders` whose latents are not stored."""
        finished = {part.key for part in OutputFolder(self.root, _PART_KIND).finished(self.orders)}
        return [key for key in self.orders if key not in finished]

    def missing_bytes(self) -> int:
        """Estimate the room that the latents which are not stored will take."""
        num_images = sum(self.orders[key].num_records for key in self.missing())
        return num_images * autoencoder_of(self.vae.files).bytes_per_image

    def finish(self, encoded: Sequence[str]) -> Manifest:
        """Return the output, not yet committed. `encoded` has the keys of what this run made."""
        # There may be 100,000 manifests in a bucket, so they are read many at a time.
        uris = [order.output.uri for order in self.orders.values()]
        parts = {part.key: part for part in fetch.concurrently(Manifest.load, uris)}
        files = {name: parts[key].files[_LATENTS] for name, key in self._part_keys.items()}
        sizes = {
            split: [shard.num_samples for shard in self.shards.shards(split)] for split in SPLITS
        }
        metrics = {
            "samples": sum(map(sum, sizes.values())),
            "encoded": sum(parts[key].metrics["pictures"] for key in encoded),
        }
        sources = {name: storage.relative(uri, self.root) for name, uri in self.sources.items()}
        details: dict[str, Any] = {"shard_sizes": sizes, "sources": sources}
        if self.shards.policy.buckets:
            details["buckets"] = {
                split: [list(shard.shape[:2]) for shard in self.shards.shards(split)]
                for split in SPLITS
            }
        return replace(self.output, files=files | self._indexes, metrics=metrics, details=details)

    def _add(self, file_name: str, shard: Shard, inputs: dict[str, str]) -> None:
        part = _describe(self.root, _PART_KIND, inputs)
        order = TarToEncode(self.root, shard.tar, shard.num_records, shard.policy, part)
        self.orders[part.key] = order
        self._part_keys[file_name] = part.key
