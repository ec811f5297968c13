"""What is kept of an image to tell whether it is blank, and whether another is a copy of it."""

import functools
import io
from typing import Any

import numpy as np
from PIL import Image

VERSION = 1
_BLANK_CONTRAST = 12
"""Levels of 255. An image in which nothing stands out by this much is blank."""

SIDE = 64
_LUMA_FREQUENCIES = 6
_CHROMA_FREQUENCIES = 2
WIDTH = 40
"""Of a descriptor: the lowest DCT coefficients of brightness, and a few of colour."""
# As (left, top, right, bottom). A cropped copy is nearer to one of these than to the whole.
WINDOWS = (
    (0, 0, 1, 1),
    (0.07, 0.07, 0.93, 0.93),
    *((x, y, x + 0.9, y + 0.9) for x in (0, 0.1) for y in (0, 0.1)),
)
NUM_WINDOWS = len(WINDOWS)
_HEADER_BYTES = 2 * (1 + NUM_WINDOWS * WIDTH)


def fingerprint(image: Image.Image) -> bytes:
    """The contrast and the descriptors in float16, and then a square thumbnail as a JPEG."""
    small = image.convert("RGB").resize((SIDE, SIDE), Image.Resampling.BICUBIC, reducing_gap=3.0)
    pixels = np.asarray(small).reshape(-1, 3)
    # The fifth largest deviation, so that a speck of dust does not make a picture.
    deviations = np.abs(pixels - np.median(pixels[::7], axis=0)).max(axis=1)
    header = np.append(np.partition(deviations, -5)[-5], _describe(small))
    small.save(file := io.BytesIO(), "JPEG", quality=92, subsampling=0)
    return header.astype("<f2").tobytes() + file.getvalue()


def is_blank(stored: bytes) -> bool:
    return bool(np.frombuffer(stored, "<f2", 1)[0] < _BLANK_CONTRAST)


def descriptors(stored: bytes) -> np.ndarray:
    """Unit vectors, [NUM_WINDOWS, WIDTH]. The first is of the whole image."""
    return np.frombuffer(stored, "<f2", NUM_WINDOWS * WIDTH, 2).reshape(NUM_WINDOWS, WIDTH)


def thumbnail(stored: bytes) -> bytes:
    return stored[_HEADER_BYTES:]


def _describe(small: Image.Image) -> np.ndarray:
    planes = np.asarray(small.convert("YCbCr"), np.float32).transpose(2, 0, 1) - 128
    down, across, weights = _bases()
    spectra = down[:, None] @ planes @ across[:, None]  # [windows, 3, frequencies, frequencies]
    luma = (spectra[:, 0] * weights).reshape(NUM_WINDOWS, -1)[:, 1:-3]
    chroma = spectra[:, 1:, :_CHROMA_FREQUENCIES, :_CHROMA_FREQUENCIES].reshape(NUM_WINDOWS, -1)
    vectors = np.concatenate([luma, chroma], axis=1)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-6)


@functools.cache
def _bases() -> tuple[Any, Any, Any]:
    """The cosines of each window, and weights that offset the fall of a picture's spectrum."""
    frequencies = np.arange(_LUMA_FREQUENCIES)

    def cosines(start: float, end: float) -> np.ndarray:
        places = ((np.arange(SIDE) + 0.5) / SIDE - start) / (end - start)
        inside = (places > 0) & (places < 1)
        waves = np.cos(np.pi * frequencies[:, None] * places) * inside
        waves[1:] -= waves[1:].sum(axis=1, keepdims=True) * inside / inside.sum()
        return (waves / inside.sum()).astype(np.float32)

    down = np.stack([cosines(top, bottom) for _, top, _, bottom in WINDOWS])
    across = np.stack([cosines(left, right).T for left, _, right, _ in WINDOWS])
    return down, across, np.sqrt(np.hypot(*np.meshgrid(frequencies, frequencies)))
