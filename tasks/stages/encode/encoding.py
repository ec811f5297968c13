"""Turning shards of images into shards of codes."""

import contextlib
import io
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from infra import storage
from infra.images import ImagePolicy
from infra.storage import fetch
from infra.storage.manifest import DamagedError, File, Manifest, stage_key, store
from models.io.migrations import upgrade_latents
from models.latents import LatentSpec
from tasks.artifacts.arrays import to_npy
from tasks.artifacts.bundles import vae_digest
from tasks.data.shards import SPLITS, ShardSet, iter_records
from tasks.data.shards.tars import pieces_of
from tasks.jobs.job import Spec

Found = TypeVar("Found")

_CODES = "codes.npy"
_MIRRORED = {"mirrored": "yes"}


@dataclass(frozen=True)
class TokensSpec(Spec):
    KIND = "tokens"
    SPLITS_LAYERS = False


@dataclass(frozen=True)
class TarToEncode:
    """A tar to encode."""

    tar: File
    output: Manifest

    def known(self) -> dict[int, np.ndarray]:
        """By record, the codes that are stored for the tars that this one was merged from."""
        root = storage.join(self.output.uri, "../..")
        start = 0
        found: dict[int, np.ndarray] = {}
        for sha256, count in pieces_of(self.tar):
            uri = _describe(root, "codes", self.output.inputs | {"tar": sha256}).uri
            with contextlib.suppress(DamagedError):  # Then its images are encoded again.
                if piece := Manifest.find(uri):
                    found |= dict(enumerate(np.load(io.BytesIO(piece.files[_CODES].read())), start))
            start += count
        return found

    def batches(
        self, policy: ImagePolicy, size: int, known: Container[int]
    ) -> Iterator[np.ndarray]:
        for batch in iter_records(self.tar, policy, size, known):
            yield batch[:, :, ::-1].copy() if "mirrored" in self.output.inputs else batch

    def fill(
        self, new: list[np.ndarray], known: Mapping[int, np.ndarray], latents: LatentSpec
    ) -> None:
        """`new` has the codes of each image that `batches` gave."""
        rest = iter(new)
        total = len(new) + len(known)
        images = [
            upgrade_latents(known[n][None], latents)[0] if n in known else next(rest)
            for n in range(total)
        ]
        # Floats are refused where whole numbers are due, and never rounded in silence.
        casting: Any = "same_kind" if images[0].dtype.kind == "f" else "unsafe"
        stored = np.stack(images, dtype=latents.dtype, casting=casting)
        files = {_CODES: store(self.output.uri, _CODES, to_npy(stored))}
        replace(self.output, files=files, metrics={"pictures": len(new)}).commit()


def _describe(root: str, kind: str, inputs: dict[str, str]) -> Manifest:
    key = stage_key(kind, TokensSpec.VERSION, inputs, {})
    return Manifest(storage.join(root, kind, key), kind, key, inputs)


class Encoding:
    """The tokens of a shard set.

    Codes are kept for each (VAE, tar), so only new tars are encoded. Captions and deletions stay
    in the shards' own indexes. With `mirror`, training images get a second set: the codes of a
    mirrored image cannot be made from its own.
    """

    def __init__(self, shards: ShardSet, vae: Manifest, root: str, mirror: bool = False) -> None:
        self._shards = shards
        self._root = root
        vae_id = vae_digest(vae)
        self.vae = vae
        self.policy = shards.policy
        self.sources = {"shards": shards.manifest.uri, "vae": vae.uri}
        inputs = {"vae": vae_id, "pixels": shards.pixels_digest, "captions": shards.captions_digest}
        self.output = _describe(root, "tokens", inputs | _MIRRORED if mirror else inputs)
        self._named = {
            f"{s}/{n:05}": each for s in SPLITS for n, each in enumerate(shards.shards(s))
        }
        self.largest_tar = max(shard.num_records for shard in self._named.values())
        self._files: dict[str, TarToEncode] = {}
        for name, shard in self._named.items():
            own = {"vae": vae_id, "tar": shard.tar.sha256}
            self._files[f"{name}.npy"] = TarToEncode(shard.tar, _describe(root, "codes", own))
            if mirror and name.startswith("train/"):
                output = _describe(root, "codes", own | _MIRRORED)
                self._files[f"{name}.mirrored.npy"] = TarToEncode(shard.tar, output)
        self.orders = {order.output.key: order for order in self._files.values()}

    def missing(self) -> list[str]:
        """Keys of `orders`."""
        begun = set(storage.list_names(storage.join(self._root, "codes")))
        done = self._finished([key for key in self.orders if key in begun], Manifest.find)
        return [key for key in self.orders if not done.get(key)]

    def finish(self, encoded: Sequence[str]) -> Manifest:
        """The output, not yet committed, once every order is filled."""
        done = self._finished(list(self.orders), Manifest.load)
        files = {name: done[each.output.key].files[_CODES] for name, each in self._files.items()}
        files |= {f"{name}.parquet": shard.index for name, shard in self._named.items()}
        sizes = {s: [shard.num_samples for shard in self._shards.shards(s)] for s in SPLITS}
        metrics = {
            "samples": sum(map(sum, sizes.values())),
            "encoded": sum(done[key].metrics["pictures"] for key in encoded),
        }
        sources = {name: storage.relative(uri, self._root) for name, uri in self.sources.items()}
        details = {"shard_sizes": sizes, "sources": sources}
        return replace(self.output, files=files, metrics=metrics, details=details)

    def _finished(self, keys: list[str], read: Callable[[str], Found]) -> dict[str, Found]:
        """There may be 100,000 manifests in a bucket, so they are read many at a time."""
        uris = [self.orders[key].output.uri for key in keys]
        return dict(zip(keys, fetch.concurrently(read, uris), strict=True))


def batch_size_for(device_type: str, policy: ImagePolicy) -> int:
    """On a CPU, what stays in the cache."""
    return max(1, (2**17 if device_type == "cpu" else 2**22) // policy.size**2)
