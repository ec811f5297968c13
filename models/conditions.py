"""Conditions: images that say, place by place, what is to be drawn.

A condition is int8 [height, width, channels + 1]: a blurred image, then an edge map, either of
them zeros when absent. The transformer adds what it reads around each cell to the slot that
predicts that cell. Given as tokens before the image, a condition is all but ignored.
"""

import numpy as np
from PIL import Image

_CANNY_THRESHOLDS = (100, 200)


def resize(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize uint8 [height, width, channels] pixels with a bicubic filter."""
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    return np.atleast_3d(np.array(image.resize((width, height), Image.Resampling.BICUBIC)))


def halve(pixels: np.ndarray) -> np.ndarray:
    return resize(pixels, pixels.shape[0] // 2, pixels.shape[1] // 2)


def double(pixels: np.ndarray) -> np.ndarray:
    return resize(pixels, 2 * pixels.shape[0], 2 * pixels.shape[1])


def canny(pixels: np.ndarray) -> np.ndarray:
    """Find the edges of an image, as bool [height, width]."""
    import cv2  # Only models that follow edges need it.

    return cv2.Canny(np.ascontiguousarray(pixels), *_CANNY_THRESHOLDS) > 0


def from_small(pixels: np.ndarray) -> np.ndarray:
    """Make the condition for drawing an image again at twice its size."""
    blurred = double(pixels).astype(np.int16) - 128
    return np.pad(blurred.astype(np.int8), [(0, 0), (0, 0), (0, 1)])


def from_edges(edges: np.ndarray, channels: int) -> np.ndarray:
    """Make the condition for drawing an image with these bool [height, width] edges."""
    return np.pad(edges[..., None] * np.int8(127), [(0, 0), (0, 0), (channels, 0)])
