"""Turning shards of pictures into shards of codes, on Ray."""

import functools
import io
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from infra import storage
from infra.images import ImagePolicy
from infra.manifest import File, Manifest, stage_key, store
from infra.memory import keep_freed_memory
from infra.progress import Progress, no_progress
from infra.ray_runtime import map_shards
from tasks.bundles import locator, select, vae_digest
from tasks.data.shards import ShardSet, iter_records

_VERSION = 1
_SPLITS = ("train", "eval")
_CODES = "codes.npy"
_PIXELS_PER_BATCH = {"cpu": 2**16, "cuda": 2**22}  # On a CPU, what stays in the cache.


def encode_shards(
    shards: ShardSet, vae: Manifest, root: str, progress: Progress = no_progress
) -> tuple[Manifest, bool]:
    """The tokens of a shard set, and whether they had to be made.

    Codes are kept for each (VAE, tar), so only new tars are encoded. Captions and deletions stay
    in the shards' own indexes.
    """
    vae_id = vae_digest(vae)
    inputs = {"vae": vae_id, "pixels": shards.pixels_digest, "captions": shards.captions_digest}
    key = stage_key("tokens", _VERSION, inputs, {})
    uri = storage.join(root, "tokens", key)
    if found := Manifest.find(uri):
        return found, False

    named = {f"{s}/{n:05}": shard for s in _SPLITS for n, shard in enumerate(shards.shards(s))}
    orders = {shard.tar: _Order.of(shard.tar, vae_id, root) for shard in named.values()}
    done = {
        tar: found for tar, order in orders.items() if (found := Manifest.find(order.output.uri))
    }
    missing = [order for tar, order in orders.items() if tar not in done]
    make_encoder = functools.partial(_Encoder, select(vae.files, "vae"), shards.policy)
    results = map_shards(make_encoder, missing, use_gpu=True)
    for output, order in zip(results, missing, strict=True):
        done[order.tar] = output
        progress(len(done), len(orders))

    files = {f"{name}.npy": done[shard.tar].files[_CODES] for name, shard in named.items()}
    files |= {f"{name}.parquet": shard.index for name, shard in named.items()}
    sizes = {split: [shard.num_samples for shard in shards.shards(split)] for split in _SPLITS}
    sources = {"shards": shards.manifest.uri, "vae": vae.uri}
    metrics = {
        "samples": sum(map(sum, sizes.values())),
        "encoded": sum(done[order.tar].metrics["pictures"] for order in missing),
    }
    details = {
        "shard_sizes": sizes,
        "sources": {name: storage.relative(each, root) for name, each in sources.items()},
    }
    return Manifest(uri, "tokens", key, inputs, {}, files, metrics, details).commit(), True


@dataclass(frozen=True)
class _Order:
    tar: File
    output: Manifest

    @classmethod
    def of(cls, tar: File, vae_id: str, root: str) -> "_Order":
        inputs = {"vae": vae_id, "tar": tar.sha256}
        key = stage_key("codes", _VERSION, inputs, {})
        return cls(tar, Manifest(storage.join(root, "codes", key), "codes", key, inputs))


class _Encoder:
    def __init__(self, vae_files: Mapping[str, File], policy: ImagePolicy) -> None:
        # Here, so that the flow's own process does not import torch.
        from models.bundle import choose_device, load_vae

        keep_freed_memory()
        self._device, self._policy = choose_device("auto"), policy
        self._vae = load_vae(locator(vae_files), self._device)

    def __call__(self, order: _Order) -> Manifest:
        import torch

        batch_size = max(1, _PIXELS_PER_BATCH[self._device.type] // self._policy.size**2)
        with torch.inference_mode():
            batches = iter_records(order.tar, self._policy, batch_size)
            codes = torch.cat([self._vae.encode(torch.tensor(b).to(self._device)) for b in batches])
        buffer = io.BytesIO()
        dtype = np.min_scalar_type(self._vae.config.vocab_size - 1)
        np.save(buffer, codes.cpu().numpy().astype(dtype), allow_pickle=False)
        files = {_CODES: store(order.output.uri, _CODES, buffer.getvalue())}
        return replace(order.output, files=files, metrics={"pictures": len(codes)}).commit()
