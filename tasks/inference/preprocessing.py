"""Reading the images that a bundle is given, under the policy that it was trained with.

Registered models carry a copy of this file, beside `models/` and `infra/images.py`.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageFilter

if TYPE_CHECKING or __package__ == "tasks.inference":
    from infra import images
    from models import bundle, conditions, errors, spec
else:
    from .infra import images
    from .models import bundle, conditions, errors, spec

_MAX_DRAWING_SCALE = 4
"""A drawing's lines are measured at no more than this many times the model's size."""


class Reader:
    """Crops or pads images, drawings and masks to a model's size, or raises `ModelError`."""

    def __init__(self, policy: images.ImagePolicy, shapes: Sequence[images.Shape] = ()) -> None:
        """With `shapes`, an image gets the nearest of those, and not of all the buckets."""
        self._policy = policy
        self._shapes = shapes

    @classmethod
    def of(cls, model: spec.ModelSpec | spec.AutoencoderSpec) -> "Reader":
        """Make the reader for the shapes that a generator has learned, or that a VAE takes."""
        if isinstance(model, spec.ModelSpec):
            return cls(images.ImagePolicy(**model.autoencoder.image), model.buckets)
        return cls(images.ImagePolicy(**model.image))

    def at(self, shape: images.Shape) -> "Reader":
        """Return a reader that gives every image this height and width."""
        return Reader(self._policy.at(shape))

    def pixels(self, source: bundle.ImageInput, halved: bool = False) -> np.ndarray:
        """Return uint8 [height, width, channels], at the model's size or at half of it."""
        scale = 0.5 if halved else 1
        image = _decode(source, self._policy.scaled(scale))
        return images.fit_image(image, self._policy_for(image).scaled(scale))

    def edges(self, source: bundle.ImageInput) -> np.ndarray:
        """Return bool [height, width]: the lines of a drawing, or else an image's Canny edges."""
        in_colour = _decode(source, replace(self._policy, channels=3))
        policy = self._policy_for(in_colour)
        if (lines := _lines(in_colour, policy)) is not None:
            return lines
        traced = conditions.canny(self.pixels(source))
        lines = _shaded_lines(in_colour, policy, traced)
        return traced if lines is None else lines

    def mask(self, source: bundle.ImageInput, image: bundle.ImageInput) -> np.ndarray:
        """Return bool [height, width]: where a mask is white, once it is fitted as its image is."""
        whole = _decode(image, self._policy)
        policy = replace(self._policy_for(whole), channels=1, background=(0, 0, 0))
        mask = _decode(source, policy)
        if not math.isclose(mask.width / mask.height, whole.width / whole.height, rel_tol=0.02):
            raise errors.ModelError("The mask must have the same proportions as its image.")
        white = images.fit_image(mask, policy)[..., 0] > 127
        if not white.any():
            raise errors.ModelError(
                f"The mask marks nothing at the model's size of {size_in_words(white.shape)}. Make "
                "it white where the image is to be drawn anew."
            )
        return white

    def _policy_for(self, image: Image.Image) -> images.ImagePolicy:
        return self._policy.for_image(*image.size, self._shapes)


def size_in_words(shape: tuple[int, ...]) -> str:
    """Say the size of [height, width, ...] pixels, as in "64 px" or "96 by 64 px"."""
    height, width = shape[:2]
    return f"{height} px" if height == width else f"{width} by {height} px"


def _lines(image: Image.Image, policy: images.ImagePolicy) -> np.ndarray | None:
    """Return the thin lines of a black and white drawing, or None if it is any other image."""
    pixels = np.asarray(image)
    white = pixels.min(-1) > 191
    black = pixels.max(-1) < 64
    ink = white if white.sum() < black.sum() else black
    # Smoothed lines have grey rims, but a photograph is grey far more than it is either.
    if (~white & ~black).sum() > ink.sum() or not ink.any():
        return None
    lines, is_thin = _fit_ink(ink, policy)
    return lines if is_thin else None


def _shaded_lines(
    image: Image.Image, policy: images.ImagePolicy, traced: np.ndarray
) -> np.ndarray | None:
    """Return a shaded sketch's strokes and the rims of its shading, or None for any other image.

    `traced` is its Canny edges, which run along both sides of every stroke.
    """
    import cv2  # Only models that follow edges need it.

    grey = np.asarray(image.convert("L"))
    is_coloured = (np.ptp(np.asarray(image), axis=-1) > 24).mean() > 0.02
    if is_coloured or (grey > 191).mean() < 0.5:
        return None
    # Closing fills in whatever is dark and no wider than two of the model's pixels.
    side = 2 * max(1, round(_ratio(grey, policy))) + 1
    shading = cv2.morphologyEx(grey, cv2.MORPH_CLOSE, np.ones((side, side), np.uint8))
    strokes = outlined(_fit_ink(shading - grey > 64, policy)[0])
    if strokes.sum() <= 0.1 * traced.sum():
        return None
    rims = conditions.canny(images.fit_image(Image.fromarray(shading), replace(policy, channels=1)))
    return strokes | (rims & ~_filtered(strokes, ImageFilter.MaxFilter(3)))


def outlined(lines: np.ndarray) -> np.ndarray:
    """Hollow out the solid parts of a bool map of lines, since no edge map has any."""
    return lines & ~_filtered(lines, ImageFilter.MinFilter(3))


def _fit_ink(ink: np.ndarray, policy: images.ImagePolicy) -> tuple[np.ndarray, bool]:
    """Bring a bool map to the model's size, and say whether it has only thin lines."""
    # Fit the ink to a whole multiple of the model's size, at which thin lines still show.
    height, width, _ = policy.shape
    ratio = _ratio(ink, policy)
    scale = min(max(1, int(ratio)), _MAX_DRAWING_SCALE)
    on_black = replace(policy.scaled(scale), channels=1, background=(0, 0, 0))
    shrink = max(1.0, ratio / scale)  # A line fades by this much as it is shrunk.
    fine = images.fit_image(Image.fromarray(ink).convert("L"), on_black)[..., 0] > 127 / shrink
    # Eroding by a model's pixel on each side removes a line, but leaves most of a filled shape.
    thick = _filtered(fine, ImageFilter.MinFilter(2 * scale + 1))
    lines = fine.reshape(height, scale, width, scale).sum((1, 3)) >= scale
    return lines, bool(thick.sum() <= 0.1 * fine.sum())


def _ratio(pixels: np.ndarray, policy: images.ImagePolicy) -> float:
    """Return how many of these pixels lie along the side of one of the model's."""
    height, width, _ = policy.shape
    ratios = pixels.shape[0] / height, pixels.shape[1] / width
    return min(ratios) if policy.fit == "crop" else max(ratios)


def _filtered(marks: np.ndarray, rank_filter: ImageFilter.Filter) -> np.ndarray:
    return np.asarray(Image.fromarray(marks).convert("L").filter(rank_filter)) > 0


def _decode(source: bundle.ImageInput, policy: images.ImagePolicy) -> Image.Image:
    name = "the image"
    try:
        if isinstance(source, str | Path):
            name = str(source)
            source = Path(source).expanduser().read_bytes()
        elif isinstance(source, np.ndarray):
            source = images.encode_png(source)
        image = images.open_image(source) if isinstance(source, bytes) else source.copy()
        return images.decode_image(image, policy)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise errors.ModelError(f"Cannot read {name}: {reason}.") from None
