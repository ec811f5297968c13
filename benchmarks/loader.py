"""Times the text-to-image loader against the `webdataset` library.

Both make shuffled 256 px images, their Canny edges and token ids from tars of 640 x 480 JPEGs.
"""

import functools
import itertools
import tempfile
import time
from collections.abc import Iterable
from typing import Any

import cv2
import numpy as np
import torch
import webdataset as wds
from PIL import Image, ImageOps
from torch.utils.data import DataLoader

from benchmarks.photos import photographs
from benchmarks.turns import rates, report
from infra.devices.compute import num_local_cores
from tasks.data import text_to_image_loaders
from tasks.data.formats import webdataset

_SIZE = 256
_BATCH_SIZE = 16
_BUFFER_SIZE = 200
_NUM_IMAGES = 400
_NUM_BATCHES = 60
_ROUNDS = 3


def tokenize(captions: list[str]) -> list[list[int]]:
    return [list(caption.encode().ljust(77, b"\0")) for caption in captions]


def prepare(sample: dict[str, Any]) -> tuple[torch.Tensor, ...]:
    """Do to one of `webdataset`'s samples what our loader does."""
    pixels = np.array(ImageOps.fit(sample["jpg"], (_SIZE, _SIZE), Image.Resampling.BICUBIC))
    image = torch.from_numpy(pixels).permute(2, 0, 1) / 127.5 - 1
    edges = torch.from_numpy(cv2.Canny(pixels, 100, 200)).expand(3, -1, -1) / 255
    return image, edges, torch.tensor(tokenize([sample["txt"]])[0])


def loaders(shards: list[str], num_workers: int) -> dict[str, Iterable[Any] | None]:
    """Return both loaders over the same shards, by name."""
    samples = wds.WebDataset(shards, resampled=True, shardshuffle=False).shuffle(_BUFFER_SIZE)
    ours = text_to_image_loaders(
        shards,
        tokenizer=tokenize,
        batch_size=_BATCH_SIZE,
        num_samples=10**6,
        resolution=_SIZE,
        shuffle_buffer_size=_BUFFER_SIZE,
        num_workers=num_workers,
    )
    theirs = DataLoader(samples.decode("pil").map(prepare), _BATCH_SIZE, num_workers=num_workers)
    return {"ours": ours.train, "webdataset": theirs}


def rate(loader: Any) -> float:
    """Return the samples a second that a loader gives once it is warm."""
    batches = iter(loader)
    for _ in range(4):  # Workers start and buffers fill.
        next(batches)
    started = time.perf_counter()
    count = sum(len(batch[0]) for batch in itertools.islice(batches, _NUM_BATCHES))
    return count / (time.perf_counter() - started)


def measure() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        shards = webdataset.write(photographs(_NUM_IMAGES), folder, shard_size=100)
        each = loaders(shards, num_local_cores())
        found = rates({name: functools.partial(rate, each[name]) for name in each}, _ROUNDS)
    return report(found, "webdataset", "samples a second")
