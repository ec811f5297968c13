"""Photographs to work on: random crops of scikit-image's, as 640 x 480 JPEGs."""

import io
import json
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import skimage.data
from PIL import Image

from tasks.data.formats.common import Example


def photographs(count: int, size: tuple[int, int] = (640, 480)) -> Iterator[Example]:
    data = skimage.data
    uniforms = np.random.default_rng(0)
    photos = [data.astronaut(), data.coffee(), data.rocket(), data.immunohistochemistry()]
    for number in range(count):
        top, left, bottom, right = uniforms.integers(1, 48, 4)
        crop = photos[number % len(photos)][top:-bottom, left:-right]
        image = Image.fromarray(cv2.resize(crop, size, interpolation=cv2.INTER_CUBIC))
        image.save(file := io.BytesIO(), "JPEG", quality=90)
        yield Example(str(number), file.getvalue(), (f"photograph number {number}",))


def write_folder(folder: Path, examples: Iterator[Example]) -> Path:
    """Write the images and return their manifest, whose `url` is there for img2dataset."""
    folder.mkdir()
    with (folder / "captions.jsonl").open("w") as manifest:
        for number, example in enumerate(examples):
            (path := folder / f"{number}.jpg").write_bytes(example.image)
            row = {"image_path": path.name, "url": path.as_uri(), "caption": example.captions[0]}
            print(json.dumps(row), file=manifest)
    return folder / "captions.jsonl"
