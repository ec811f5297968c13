"""Training a VAE from a bucket that takes 50 ms for a request and sends 100 MB/s in all.

The loop, the order, the readers and the cache are the product's. The bucket is a local folder
behind those delays, and a sleep stands in for an accelerator that takes 30 MB of images a second.
"""

import collections
import os
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
import torch
from fsspec.implementations.local import LocalFileSystem
from PIL import Image

from infra.devices.backends import Backend
from infra.devices.backends.base import Tree
from models.config import VaeConfig
from models.io.loading import create_autoencoder
from models.spec import AutoencoderSpec
from tasks.data.config import DataConfig
from tasks.data.ingest.sharding import shard_dataset
from tasks.data.shards import ShardSet
from tasks.stages.train_vae.config import VaeSettings
from tasks.stages.train_vae.objective import VaeObjective
from tasks.training.config import TrainConfig
from tasks.training.data.prefetch import Prefetcher
from tasks.training.data.shuffle import WINDOW_SHARDS
from tasks.training.schedule import Schedule
from tasks.training.state import Record

_LATENCY = 0.05
_BANDWIDTH = 100e6
_APPETITE = 30e6
_SIDE = 256
_SHARD_SIZE = 8
_NUM_WINDOWS = 8
_BATCH_SIZE = 32


class SlowBucket(LocalFileSystem):
    protocol = "slow"
    downloads: collections.Counter[str] = collections.Counter()  # noqa: RUF012
    _link = threading.Lock()

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return super()._strip_protocol(str(path).removeprefix("slow://"))

    def get_file(self, source: str, destination: str, **options: Any) -> None:
        time.sleep(_LATENCY)
        with self._link:
            self.downloads[source] += 1
            time.sleep(self.size(source) / _BANDWIDTH)
        super().get_file(source, destination, **options)


class StandIn(Backend):
    """Not a CPU, so that batches are prepared ahead as they are for an accelerator."""

    def put(self, batch: Tree) -> Tree:
        return batch


def _shards(folder: Path) -> ShardSet:
    (images := folder / "images" / "noise").mkdir(parents=True)
    rng = np.random.default_rng(0)
    for number in range(_SHARD_SIZE * WINDOW_SHARDS * _NUM_WINDOWS):
        Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype=np.uint8)).save(
            images / f"{number}.png"
        )
    data = DataConfig(str(images.parent), image_size=_SIDE, shard_size=_SHARD_SIZE)
    return ShardSet.open(f"slow://{shard_dataset(data, str(folder / 'bucket'))[0].uri}")


def measure() -> dict[str, Any]:
    fsspec.register_implementation("slow", SlowBucket)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TESSERA_HOME"] = f"{folder}/home"
        config = TrainConfig(epochs=1, batch_size=_BATCH_SIZE)
        backend = StandIn(torch.device("meta"), "fp32")
        shards = _shards(Path(folder))
        vae = create_autoencoder(AutoencoderSpec(VaeConfig(), shards.policy.as_json()))
        objective = VaeObjective(shards, vae, VaeSettings(train=config), 0, backend)
        schedule = Schedule(config, objective.num_samples)
        record = Record()
        waits = []
        feed = Prefetcher(objective, schedule, config, backend)
        started = time.monotonic()
        while schedule.progress(record.step, 0) < 1:
            asked = time.monotonic()
            feed.next(record)
            waits.append(time.monotonic() - asked)
            time.sleep(_BATCH_SIZE * 3 * _SIDE**2 / _APPETITE)
            record.step += 1
        seconds = time.monotonic() - started
    return {
        "seconds": round(seconds, 1),
        "share_waiting": round(sum(waits) / seconds, 3),
        "first_step_seconds": round(waits[0], 1),
        "share_waiting_after_it": round(sum(waits[1:]) / (seconds - waits[0]), 3),
        "files": len(SlowBucket.downloads),
        "downloads": SlowBucket.downloads.total(),
    }
