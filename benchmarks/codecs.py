"""The room that each codec takes for photographs at 256 px, and how fast training reads it."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.photos import photographs, write_folder
from benchmarks.turns import timed
from tasks.data.config import DataConfig
from tasks.data.ingest.sharding import shard_dataset
from tasks.data.shards import SPLITS, ShardSet, read_images

_COUNT = 512
_BATCH_SIZE = 64


def measure() -> dict[str, Any]:
    found: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for size in [(640, 480), (256, 256)]:
            name = "{}x{}".format(*size)
            folder = Path(scratch, name)
            source = str(write_folder(folder, photographs(_COUNT, size)))
            given = sum(each.stat().st_size for each in folder.glob("*.jpg"))
            for codec in ("raw", "lossless", "jpeg"):
                config = DataConfig(source, image_column="image_path", codec=codec)
                shards = ShardSet(shard_dataset(config, f"{scratch}/out")[0])
                stored = sum(each.tar.size for each in shards.shards(*SPLITS))
                found[f"{codec} from {name}"] = {
                    "kilobytes": round(stored / _COUNT / 1000, 1),
                    "of_the_source": round(stored / given, 2),
                    "read_a_second": round(max(_rate(shards) for _ in range(3))),
                }
    return found


def _rate(shards: ShardSet) -> float:
    shard = shards.shards("train")[0]
    rows = np.random.default_rng(0).integers(shard.num_samples, size=(8, _BATCH_SIZE))
    return rows.size / timed(lambda: [read_images(shard, each) for each in rows])
