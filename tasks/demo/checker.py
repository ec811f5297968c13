"""Judging which shape an image shows, and in which colour, from its pixels alone."""

import itertools
from dataclasses import dataclass

import numpy as np

from tasks.demo.shapes import COLOURS, OUTLINES, coverage

MIN_OVERLAP = 0.8
_MIN_INK = 100  # Distance from white in the farthest channel; every colour is beyond 190.


@dataclass(frozen=True)
class ShapeFit:
    """How well the ink in an image fits each colour and shape, wherever it lies."""

    colour: str | None
    """The colour of at least 90% of the ink, if there is one."""
    overlaps: dict[str, float]
    """Intersection over union with the ideal form of each shape, fitted to the ink's bounds."""

    def shows(self, colour: str, shape: str) -> bool:
        # A circle overlaps its square by 0.79, so the shape must also be the best fit.
        overlap = self.overlaps[shape]
        return self.colour == colour and overlap >= max(MIN_OVERLAP, *self.overlaps.values())


def read_image(pixels: np.ndarray) -> ShapeFit:
    """Fit the ink in uint8 [side, side, 3] pixels, which have a white ground."""
    paint = 255.0 - pixels
    ink = paint.max(-1) > _MIN_INK
    if not ink.any():
        return ShapeFit(None, dict.fromkeys(OUTLINES, 0.0))
    # Colours are told by their direction from white, which the pale pixels of an edge share.
    palette = 255.0 - np.array(list(COLOURS.values()))
    nearest = (paint[ink] @ (palette / np.linalg.norm(palette, axis=1)[:, None]).T).argmax(1)
    shares = np.bincount(nearest) / len(nearest)
    colour = list(COLOURS)[shares.argmax()] if shares.max() >= 0.9 else None
    return ShapeFit(colour, {shape: _overlap(ink, shape) for shape in OUTLINES})


def _overlap(ink: np.ndarray, shape: str) -> float:
    rows, columns = np.nonzero(ink)
    x = (columns.min() + columns.max() + 1) / 2
    y = (rows.min() + rows.max() + 1) / 2
    radius = (max(np.ptp(rows), np.ptp(columns)) + 1) / 2
    ideals = (
        coverage(shape, x, y + drop, radius + extra, len(ink)) >= 0.5
        for drop, extra in itertools.product((-0.5, 0), (0, 0.5))  # A sharp tip leaves no ink.
    )
    return max(float((ideal & ink).sum() / (ideal | ink).sum()) for ideal in ideals)
