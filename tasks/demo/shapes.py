"""The demo's datasets of captioned shapes, which are drawn on the spot.

`demo:shapes` has a few hundred, in few colours, places and sizes: enough to try every stage.
`demo:free-shapes` has thousands, anywhere and of any size, so that a model cannot get by on copies.
"""

import itertools
import json
import math
from collections.abc import Iterator
from random import Random

import numpy as np
from PIL import Image, ImageDraw

from infra import storage
from infra.images import encode_png

SOURCE = "demo:shapes"
FREE_SOURCE = "demo:free-shapes"
SOURCES = (SOURCE, FREE_SOURCE)
SIDE = 48
COLOURS = {
    "red": (220, 40, 40),
    "orange": (245, 140, 20),
    "yellow": (235, 215, 30),
    "green": (40, 165, 70),
    "blue": (40, 90, 220),
    "purple": (150, 60, 190),
    "pink": (240, 50, 160),
    "cyan": (30, 200, 220),
    "lime": (140, 220, 30),
    "black": (30, 30, 30),
}
_ARM = 0.36  # Half the width of an arm of the cross.
# The corners of each shape, from -1 to 1 across and down.
OUTLINES: dict[str, list[tuple[float, float]]] = {
    "circle": [(math.cos(n * math.tau / 96), math.sin(n * math.tau / 96)) for n in range(96)],
    "square": [(-1, -1), (1, -1), (1, 1), (-1, 1)],
    "triangle": [(0, -1), (1, 1), (-1, 1)],
    "diamond": [(0, -1), (1, 0), (0, 1), (-1, 0)],
    "cross": [
        *[(1, -_ARM), (1, _ARM), (_ARM, _ARM)],
        *[(_ARM, 1), (-_ARM, 1), (-_ARM, _ARM)],
        *[(-1, _ARM), (-1, -_ARM), (-_ARM, -_ARM)],
        *[(-_ARM, -1), (_ARM, -1), (_ARM, -_ARM)],
    ],
}
HELD_OUT = (("red", "triangle"), ("green", "circle"), ("blue", "cross"))
"""Pairs that are never drawn, to see whether a model can combine what it learned apart."""
FREE_TRAINED = tuple(pair for pair in itertools.product(COLOURS, OUTLINES) if pair not in HELD_OUT)
TRAINED = tuple(pair for pair in FREE_TRAINED if pair[0] in list(COLOURS)[:6])

_CENTRES = (16, 24, 32)
_RADII = (11, 15)
_FREE_PER_PAIR = 170
_FREE_RADII = (10, 17)  # The least and the greatest.
_VERSION = 1  # Raise it when the images change.
_OVERSAMPLING = 4


def caption(colour: str, shape: str) -> str:
    return f"{'an' if colour[0] in 'aeiou' else 'a'} {colour} {shape}"


def coverage(shape: str, x: float, y: float, radius: float, side: int = SIDE) -> np.ndarray:
    """Say how much of each pixel a shape covers, from 0 to 1, as [side, side]."""
    scale = _OVERSAMPLING
    mask = Image.new("L", (side * scale, side * scale))
    reach = radius * scale - 0.5  # Pillow's coordinates name pixel centres.
    middle = x * scale - 0.5, y * scale - 0.5
    points = [(middle[0] + reach * a, middle[1] + reach * b) for a, b in OUTLINES[shape]]
    ImageDraw.Draw(mask).polygon([(round(a), round(b)) for a, b in points], fill=255)
    return np.asarray(mask.reduce(scale)) / 255


def draw(colour: str, shape: str, x: float, y: float, radius: float) -> np.ndarray:
    """Draw a shape on white, as uint8 [SIDE, SIDE, 3]."""
    cover = coverage(shape, x, y, radius)[..., None]
    return (cover * COLOURS[colour] + (1 - cover) * 255).round().astype(np.uint8)


def _scenes(source: str) -> Iterator[tuple[tuple[str, str], float, float, float]]:
    """Yield each image's colour and shape, and then its x, y and radius in pixels."""
    if source == SOURCE:
        yield from itertools.product(TRAINED, _CENTRES, _CENTRES, _RADII)
        return
    random = Random(0)  # Its `random` gives the same numbers in every version of Python.
    for pair in FREE_TRAINED * _FREE_PER_PAIR:
        radius = random.uniform(*_FREE_RADII)
        x = random.uniform(radius + 1, SIDE - radius - 1)
        y = random.uniform(radius + 1, SIDE - radius - 1)
        yield pair, round(x, 2), round(y, 2), round(radius, 2)


def write_dataset(parent: str, source: str = SOURCE) -> str:
    """Write the images into a folder under `parent`, unless they are there, and return it."""
    stem = "shapes-free" if source == FREE_SOURCE else "shapes"
    folder = storage.join(parent, f"{stem}-{_VERSION}")
    captions = storage.join(folder, "captions.jsonl")
    if not storage.exists(captions):
        lines = []
        for (colour, shape), *place in _scenes(source):
            name = "-".join(map(str, [colour, shape, *place])) + ".png"
            storage.write_bytes(storage.join(folder, name), encode_png(draw(colour, shape, *place)))
            lines.append(json.dumps({"image_path": name, "caption": caption(colour, shape)}))
        storage.write_bytes(captions, "\n".join([*lines, ""]).encode())
    return folder
