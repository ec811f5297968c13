"""The text-to-image loader against the same work done with the `webdataset` library.

    python -m benchmarks.loader

The shards hold 512 x 384 JPEG crops of scikit-image's photographs. Both loaders give shuffled
256-pixel images, their Canny edges and token ids. They take turns, and the best of three counts.
"""

import io
import itertools
import json
import tempfile
import time
from collections.abc import Iterable, Iterator
from typing import Any

import cv2
import numpy as np
import skimage.data
import torch
import webdataset as wds
from PIL import Image, ImageOps
from torch.utils.data import DataLoader

from tasks.data import text_to_image_loaders
from tasks.data.formats import webdataset
from tasks.data.formats.common import Example

_SIZE, _BATCH_SIZE, _BUFFER_SIZE = 256, 16, 200
_NUM_PICTURES, _NUM_BATCHES, _ROUNDS = 400, 30, 3


def examples() -> Iterator[Example]:
    photos = [skimage.data.astronaut(), skimage.data.coffee(), skimage.data.rocket()]
    for number, photo in zip(range(_NUM_PICTURES), itertools.cycle(photos)):
        top, file = number % 16, io.BytesIO()
        Image.fromarray(photo[top : top + 384, :512]).save(file, "JPEG", quality=90)
        yield Example(str(number), file.getvalue(), (f"photograph number {number}",))


def tokenize(captions: list[str]) -> list[list[int]]:
    return [list(caption.encode().ljust(77, b"\0")) for caption in captions]


def prepare(sample: dict[str, Any]) -> tuple[torch.Tensor, ...]:
    pixels = np.array(ImageOps.fit(sample["jpg"], (_SIZE, _SIZE), Image.Resampling.BICUBIC))
    image = torch.from_numpy(pixels).permute(2, 0, 1) / 127.5 - 1
    edges = torch.from_numpy(cv2.Canny(pixels, 100, 200)).expand(3, -1, -1) / 255
    return image, edges, torch.tensor(tokenize([sample["txt"]])[0])


def loaders(shards: list[str], num_workers: int) -> dict[str, Iterable[Any] | None]:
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
    return {"tessera": ours.train, "webdataset": theirs}


def rate(loader: Any) -> float:
    batches = iter(loader)
    for _ in range(4):  # Workers start and buffers fill.
        next(batches)
    started = time.perf_counter()
    count = sum(len(batch[0]) for batch in itertools.islice(batches, _NUM_BATCHES))
    return count / (time.perf_counter() - started)


def measure() -> dict[str, int]:
    rates: dict[str, int] = {}
    with tempfile.TemporaryDirectory() as folder:
        shards = webdataset.write(examples(), folder, shard_size=100)
        for num_workers in (1, 2) * _ROUNDS:
            for name, loader in loaders(shards, num_workers).items():
                key = f"{name}, num_workers={num_workers}"
                rates[key] = max(rates.get(key, 0), round(rate(loader)))
    return rates


if __name__ == "__main__":
    print(json.dumps({"samples_per_second": measure()}, indent=1))
