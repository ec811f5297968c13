"""The whole encode stage, its start included, against the VAE alone on images in memory."""

import contextlib
import functools
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks import shapes
from benchmarks.photos import photographs, write_folder
from benchmarks.turns import report, timed
from infra import storage
from infra.devices.compute import ComputeConfig
from infra.images import ImagePolicy
from infra.runtime.mapping import map_here
from infra.storage.manifest import Manifest, store
from models.autoencoders.vae.model import Vae
from models.config import VaeConfig
from models.spec import AutoencoderSpec
from tasks.data.config import DataConfig
from tasks.data.ingest.sharding import shard_dataset
from tasks.data.shards import ShardSet
from tasks.jobs.launch import Context
from tasks.jobs.targets import Client, create_target
from tasks.stages.encode.task import encode
from tasks.training.checkpoints import snapshot, store_tensors
from tasks.training.state import initialise

_SIZE = 64
_SECONDS = 60


def measure() -> dict[str, Any]:
    backend = shapes.prepare("cpu")
    model = Vae(AutoencoderSpec(VaeConfig(), ImagePolicy(_SIZE).as_json())).eval()
    initialise(model, 0, backend)

    @torch.inference_mode()
    def bare() -> float:
        """Return the images that the VAE alone encodes a second, at its best batch size."""
        pixels = torch.randint(256, (256, _SIZE, _SIZE, 3), dtype=torch.uint8)

        def run(size: int) -> None:
            for batch in pixels.split(size):
                model.encode(batch)

        return len(pixels) / min(timed(functools.partial(run, size)) for size in (8, 16, 64))

    before = bare()
    count = round(_SECONDS * before)
    with tempfile.TemporaryDirectory() as root:
        manifest = write_folder(Path(root, "data"), photographs(count, (_SIZE, _SIZE)))
        config = DataConfig(str(manifest), image_size=_SIZE, image_column="image_path")
        shards = ShardSet(shard_dataset(config, f"{root}/out", mapper=map_here)[0])
        uri = f"{root}/out/vae/random"
        weights = snapshot(dict(model.named_parameters()), backend)
        files = store_tensors(uri, "vae", weights, backend.hosts)
        for name, description in model.spec.files().items():
            files[name] = store(uri, name, storage.to_json(description))
        vae = Manifest(uri, "vae", "random", files=files).commit()
        outbox: Any = mock.Mock()  # For MLflow, which this stage tells nothing.
        target = create_target(ComputeConfig(), Client("encode", f"{root}/out", outbox))
        with contextlib.closing(target):
            context = Context("encode", f"{root}/out", 0, target, outbox)
            seconds = timed(lambda: encode.fn(context, shards.manifest.uri, vae.uri))
    found = {"ours": count / seconds, "the forward pass": (before + bare()) / 2}
    return report(found, "the forward pass", "images a second") | {"images": count}
