"""An image's fingerprint, from which curation tells whether it is blank or a copy of another."""

import functools
import io

import numpy as np
from PIL import Image

VERSION = 1
_BLANK_CONTRAST = 12
"""Levels of 255. An image in which nothing stands out by this much is blank."""

SIDE = 64
_LUMA_FREQUENCIES = 6
_CHROMA_FREQUENCIES = 2
WIDTH = 40
"""The length of a descriptor: the lowest DCT coefficients of brightness, and a few of colour."""
# The parts of an image that are described, as (left, top, right, bottom). A cropped copy is nearer
# to one of these than to the whole.
WINDOWS = (
    (0, 0, 1, 1),
    (0.07, 0.07, 0.93, 0.93),
    *((x, y, x + 0.9, y + 0.9) for x in (0, 0.1) for y in (0, 0.1)),
)
NUM_WINDOWS = len(WINDOWS)
_HEADER_BYTES = 2 * (1 + NUM_WINDOWS * WIDTH)


def fingerprint(image: Image.Image) -> bytes:
    """Pack an image's contrast and descriptors, in float16, and then a square JPEG thumbnail."""
    small = image.convert("RGB").resize((SIDE, SIDE), Image.Resampling.BICUBIC, reducing_gap=3.0)
    pixels = np.asarray(small).reshape(-1, 3)
    deviations = np.abs(pixels - np.median(pixels[::7], axis=0)).max(axis=1)
    # The fifth largest is taken, so that an image with only a speck of dust is still blank.
    contrast = np.partition(deviations, -5)[-5]
    header = np.append(contrast, _describe(small))
    file = io.BytesIO()
    small.save(file, "JPEG", quality=92, subsampling=0)
    return header.astype("<f2").tobytes() + file.getvalue()


def is_blank(stored: bytes) -> bool:
    return bool(np.frombuffer(stored, "<f2", 1)[0] < _BLANK_CONTRAST)


def descriptors(stored: bytes) -> np.ndarray:
    """Unpack the unit vectors, [NUM_WINDOWS, WIDTH]. The first is that of the whole image."""
    return np.frombuffer(stored, "<f2", NUM_WINDOWS * WIDTH, 2).reshape(NUM_WINDOWS, WIDTH)


def thumbnail(stored: bytes) -> bytes:
    """Unpack the JPEG file."""
    return stored[_HEADER_BYTES:]


def _describe(small: Image.Image) -> np.ndarray:
    planes = np.asarray(small.convert("YCbCr"), np.float32).transpose(2, 0, 1) - 128
    down, across, weights = _bases()
    spectra = down[:, None] @ planes @ across[:, None]  # [windows, 3, frequencies, frequencies]
    # The mean brightness and the three highest frequencies are left out.
    luma = (spectra[:, 0] * weights).reshape(NUM_WINDOWS, -1)[:, 1:-3]
    chroma = spectra[:, 1:, :_CHROMA_FREQUENCIES, :_CHROMA_FREQUENCIES].reshape(NUM_WINDOWS, -1)
    vectors = np.concatenate([luma, chroma], axis=1)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-6)


@functools.cache
def _bases() -> tuple[np.ndarray, ...]:
    """Make each window's cosines down and across, and weights that level an image's spectrum."""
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
