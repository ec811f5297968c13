"""Thumbnails of stored images, and the test of whether two of them show the same image."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from infra.images import to_pillow

SIDE = 16
SHAPE = (SIDE, SIDE, 3)
_FREQUENCIES = 4
DESCRIPTOR_WIDTH = _FREQUENCIES**2 + 2

Original = tuple[int, int, bool]
"""The width and height at which an image's file was decoded, and whether it is lossless."""
UNKNOWN: Original = (0, 0, False)
ORIGINAL = np.dtype([("width", "<i4"), ("height", "<i4"), ("is_lossless", "?")])

_TO_YCBCR = np.array(
    [[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], np.float32
)
_BATCH = 256  # Arrays of this many thumbnails stay in the processor's cache.

# Differences are in levels of 255. The limits were chosen on photographs of groceries, CIFAR-10,
# Fashion-MNIST and Twemoji, with copies down to JPEG quality 30 and a quarter of the size.
_BRIGHTNESS_BLUR = 0.8
_COLOUR_BLUR = 2.0
_NOISE = 1.0
_MAX_ERROR = 3.5
_MAX_ERROR_IF_COARSE = 5.0
_MAX_SHARE_OF_CONTRAST = 0.4
_MAX_PEAK = 16.0
_MAX_COLOUR_PEAK = 13.0
# Compression and resampling blur an edge, or shift it, by this many of a thumbnail's pixels.
_SLACK = 0.15
_SLACK_AT_UNKNOWN_SIZE = 0.17
_SHIFT_AT_UNKNOWN_SIZE = 0.7
_MIN_FLAT_SHARE = 0.1
_MAX_ROUNDING = 3


@dataclass(frozen=True)
class Thumbnails:
    """Some images at 16 pixels on a side, with what is known of their files."""

    pixels: np.ndarray
    """uint8 [count, SIDE, SIDE, 3]."""
    originals: np.ndarray
    """`ORIGINAL` [count]."""

    @classmethod
    def join(cls, parts: Sequence["Thumbnails"]) -> "Thumbnails":
        pixels = [np.empty((0, *SHAPE), np.uint8), *(each.pixels for each in parts)]
        originals = [np.empty(0, ORIGINAL), *(each.originals for each in parts)]
        return cls(np.concatenate(pixels), np.concatenate(originals))

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, which: np.ndarray | slice) -> "Thumbnails":
        return Thumbnails(self.pixels[which], self.originals[which])


def shrink(image: np.ndarray) -> bytes:
    """Reduce uint8 [height, width, channels] pixels to those of an RGB thumbnail."""
    whole = to_pillow(image)
    if whole.width % SIDE == whole.height % SIDE == 0:
        # These are the same averages, several times as fast.
        small = whole.reduce((whole.width // SIDE, whole.height // SIDE))
    else:
        small = whole.resize((SIDE, SIDE), Image.Resampling.BOX)
    return (small if small.mode == "RGB" else small.convert("RGB")).tobytes()


def from_bytes(pixels: Sequence[bytes], originals: Sequence[Original]) -> Thumbnails:
    """Gather results of `shrink`, with what is known of their files."""
    stacked = np.frombuffer(b"".join(pixels), np.uint8).reshape(-1, *SHAPE)
    return Thumbnails(stacked, np.array(list(originals), ORIGINAL))


def describe(thumbnails: Thumbnails) -> np.ndarray:
    """Give each image a vector, float32 [count, DESCRIPTOR_WIDTH], that its copies lie close to.

    It has the lowest frequencies of brightness and the mean colour. The distance between two is
    the root mean square difference of the blurred images.
    """
    descriptors = np.empty((len(thumbnails), DESCRIPTOR_WIDTH), np.float32)
    for start in range(0, len(thumbnails), _BATCH):
        batch = thumbnails.pixels[start : start + _BATCH]
        rows = batch.reshape(len(batch), -1).astype(np.float32)
        descriptors[start : start + _BATCH] = rows @ _projection()
    return descriptors


def are_copies(
    ours: Thumbnails, theirs: Thumbnails, pairs: np.ndarray, leniency: float = 1
) -> np.ndarray:
    """Say of each pair, a place in `ours` and one in `theirs`, whether it is one image twice."""
    found = np.empty(len(pairs), bool)
    for start in range(0, len(pairs), _BATCH):
        batch = pairs[start : start + _BATCH]
        found[start : start + _BATCH] = _match(ours[batch[:, 0]], theirs[batch[:, 1]], leniency)
    return found


def _match(ours: Thumbnails, theirs: Thumbnails, leniency: float) -> np.ndarray:
    """Say of each image in `ours` whether the one at its place in `theirs` is a copy of it."""
    count = len(ours)
    our_pixels = ours.pixels.astype(np.float32)
    difference = theirs.pixels - our_pixels
    blur = _blur(_BRIGHTNESS_BLUR)
    errors = _brightness(difference) @ blur  # [count, SIDE * SIDE], like the next three
    brightness = _brightness(our_pixels) @ blur + errors / 2
    planes = brightness.reshape(count, SIDE, SIDE)
    slopes = [each.reshape(count, -1) for each in np.gradient(planes, axis=(1, 2))]
    edges = np.sqrt(slopes[0] ** 2 + slopes[1] ** 2)
    slack, max_shift, max_error = _allowances(ours.originals, theirs.originals)

    # What a small shift does not explain must be small, both on the whole and at its worst place.
    errors = np.abs(errors - _explained_by_motion(errors, slopes, max_shift)) / leniency

    # The contrast bounds it too, or any two nearly empty pages would pass for copies.
    limit = np.minimum(
        _NOISE + slack * _root_mean_square(edges), _MAX_SHARE_OF_CONTRAST * brightness.std(axis=1)
    )
    matches = _root_mean_square(errors) <= np.minimum(limit, max_error)
    # A shift brings new content in at the border, which no fit explains.
    peaks = (errors - 1.5 * slack[:, None] * edges).max(axis=1)
    matches &= peaks <= _MAX_PEAK * (1 + 1.5 * max_shift)
    for weights in _TO_YCBCR[1:]:  # The two axes of colour.
        colour = (difference.reshape(-1, 3) @ weights).reshape(count, -1) @ _blur(_COLOUR_BLUR)
        matches &= np.abs(colour).max(axis=1) <= leniency * _MAX_COLOUR_PEAK

    # Two drawings of one size that were never compressed have no noise to allow for. Whatever
    # differs between them was drawn so: a shape moved by a pixel, or an emoji's skin tone.
    exact = matches & (ours.originals == theirs.originals) & ours.originals["is_lossless"]
    exact[exact] = _is_drawing(ours.pixels[exact]) & _is_drawing(theirs.pixels[exact])
    matches[exact] = np.abs(difference[exact]).max(axis=(1, 2, 3)) <= leniency * _MAX_ROUNDING
    return matches


def _explained_by_motion(
    errors: np.ndarray, slopes: Sequence[np.ndarray], max_shift: np.ndarray
) -> np.ndarray:
    """Fit a shift and a stretch along each axis, of a fraction of a pixel, by least squares."""
    ramps = np.linspace(-1, 1, SIDE, dtype=np.float32)[np.indices((SIDE, SIDE)).reshape(2, -1)]
    stretches = [slope * ramp for slope, ramp in zip(slopes, ramps, strict=True)]
    basis = np.stack([*slopes, *stretches], axis=1)  # [count, 4, SIDE * SIDE]
    gram = basis @ basis.transpose(0, 2, 1) + np.eye(4, dtype=np.float32)
    amounts = np.linalg.solve(gram, basis @ errors[..., None])[..., 0]
    amounts = amounts.clip(-max_shift[:, None], max_shift[:, None])
    return (amounts[:, None] @ basis)[:, 0]


def _allowances(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, ...]:
    """Give the slack for blurred edges, the largest shift, and the largest error in levels.

    A smaller copy has less detail, and rounding its size moves the part that is cut from it.
    """
    side = np.minimum.reduce([ours["width"], ours["height"], theirs["width"], theirs["height"]])
    is_same = (ours["width"] == theirs["width"]) & (ours["height"] == theirs["height"])
    coarse_pixel = np.minimum(SIDE / np.maximum(side, 1), 1)
    cases = [side == 0, is_same]
    slack = np.select(cases, [_SLACK_AT_UNKNOWN_SIZE, _SLACK], _SLACK + 0.3 * coarse_pixel)
    is_square = (ours["width"] == ours["height"]) & (theirs["width"] == theirs["height"])
    rounding = np.where(is_square, 0.6, 1.5) * coarse_pixel
    shift = np.select(cases, [_SHIFT_AT_UNKNOWN_SIZE, 0], rounding)
    max_error = _MAX_ERROR + _MAX_ERROR_IF_COARSE * coarse_pixel**2
    max_error[~is_square & ~is_same] *= 1.5  # A fit leaves some of a large shift unexplained.
    return slack.astype(np.float32), shift.astype(np.float32), max_error


def _is_drawing(pixels: np.ndarray) -> np.ndarray:
    """Say of each thumbnail whether it has areas of exactly one colour, as no photograph has."""
    differs = pixels[:, 1:] != pixels[:, :-1]
    is_flat = ~(differs[..., 0] | differs[..., 1] | differs[..., 2])
    return is_flat.mean(axis=(1, 2)) >= _MIN_FLAT_SHARE


def _brightness(pixels: np.ndarray) -> np.ndarray:
    return (pixels.reshape(-1, 3) @ _TO_YCBCR[0]).reshape(len(pixels), -1)


def _root_mean_square(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.mean(rows**2, axis=1))


@functools.cache
def _blur(sigma: float) -> np.ndarray:
    """Make the matrix that applies a Gaussian blur to flattened planes."""
    places = np.arange(SIDE)
    weights = np.exp(-0.5 * ((places[:, None] - places) / sigma) ** 2)
    weights[weights < 1e-4] = 0  # Products of smaller ones are denormal, and so very slow.
    weights /= weights.sum(axis=0)
    return np.kron(weights, weights).astype(np.float32)


@functools.cache
def _projection() -> np.ndarray:
    """Make the matrix that leads from a flattened thumbnail to its descriptor."""
    cosines = np.cos(np.pi * np.outer(np.arange(SIDE) + 0.5, np.arange(_FREQUENCIES)) / SIDE)
    cosines /= np.linalg.norm(cosines, axis=0)
    waves = np.kron(cosines, cosines) / SIDE
    brightness = np.kron(waves, _TO_YCBCR[:1].T)
    colour = np.kron(waves[:, :1], _TO_YCBCR[1:].T) / 2  # Compression is harder on colour.
    return np.concatenate([brightness, colour], axis=1).astype(np.float32)
