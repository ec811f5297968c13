"""Recognising a photograph that has lost up to about a twelfth on each side.

Each image is searched for in 32 guises. That is too dear for a whole dataset, and cheap for the
held-out images of a comparison.
"""

import functools
import itertools

import numpy as np

from tasks.data.dedup.neighbours import nearest_pairs
from tasks.data.dedup.thumbnails import ORIGINAL, SIDE, Thumbnails, are_copies, describe

# How much is cut from the start and the end of an axis, in a thumbnail's pixels. The test for
# copies allows for a shift that bridges these steps.
_CUTS = list(itertools.product((0.2, 1.0), repeat=2))
_WINDOWS = list(itertools.product(_CUTS, repeat=2))
_NEIGHBOURS = 2
_LENIENCY = 1.6  # Cropping a thumbnail gives only roughly the thumbnail of the crop.
_MAX_FLAT_SHARE = 0.2
_FLAT = 1  # Levels of 255.


class CropSearch:
    """Looks for images that are cropped from these, or from which these are cropped."""

    def __init__(self, images: Thumbnails) -> None:
        # Things on a plain ground would all match one another once they may be moved and scaled.
        steps = np.abs(np.diff(images.pixels.astype(np.int16), axis=1)).max(axis=3, initial=0)
        flat_share = (steps <= _FLAT).mean(axis=(1, 2))
        self._places = np.flatnonzero(flat_share < _MAX_FLAT_SHARE)
        self._images = images[self._places]
        self._guises = list(itertools.product(range(len(_WINDOWS)), (False, True)))
        self._descriptors = np.concatenate(
            [describe(_resampled(self._images, *guise)) for guise in self._guises]
        )

    def candidates(self, references: np.ndarray) -> np.ndarray:
        """Pair guises of the images with the places of descriptors that are close to them."""
        return nearest_pairs(self._descriptors, references, _NEIGHBOURS)

    def confirm(self, others: Thumbnails, candidates: np.ndarray) -> np.ndarray:
        """Return the true pairs, each as an image's place and a place in `others`."""
        guises, rows = np.divmod(candidates[:, 0], max(len(self._images), 1))
        matches = np.zeros(len(candidates), bool)
        for guise in np.unique(guises).tolist():
            own = guises == guise
            window, is_cropped = self._guises[guise]
            whole = self._images[rows[own]]
            part = others[candidates[own, 1]]
            if is_cropped:
                whole, part = part, whole
            pairs = np.repeat(np.arange(len(whole))[:, None], 2, axis=1)
            matches[own] = are_copies(_resampled(whole, window, False), part, pairs, _LENIENCY)
        return np.stack([self._places[rows[matches]], candidates[matches, 1]], axis=1)


def _resampled(images: Thumbnails, window: int, undo: bool) -> Thumbnails:
    """Crop to a window. With `undo`, guess the whole instead, by repeating the border."""
    down, across = (_interpolation(*cuts, undo) for cuts in _WINDOWS[window])
    rows = down @ images.pixels.reshape(-1, SIDE, SIDE * 3).astype(np.float32)
    pixels = rows.reshape(-1, SIDE * 3) @ np.kron(across.T, np.eye(3, dtype=np.float32))
    pixels = pixels.round().astype(np.uint8).reshape(images.pixels.shape)
    return Thumbnails(pixels, np.zeros(len(images), ORIGINAL))


@functools.cache
def _interpolation(start: float, end: float, undo: bool) -> np.ndarray:
    """The matrix, [SIDE, SIDE], that resamples one axis linearly."""
    scale = (SIDE - start - end) / SIDE
    centres = np.arange(SIDE) + 0.5
    places = (centres - start) / scale if undo else start + centres * scale
    places = places.clip(centres[0], centres[-1])
    return np.maximum(1 - np.abs(places[:, None] - centres), 0).astype(np.float32)
