"""What an autoencoder turns an image into. Everything downstream asks this, and not the model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .errors import ModelError


@dataclass(frozen=True)
class LatentSpec:
    """An image becomes a grid of cells, each of which holds a code or some channels.

    The latents of one image are [rows, columns] codes, or else [rows, columns, channels] numbers.
    """

    reduction: int
    """The pixels along the side of one cell."""
    num_codes: int = 0
    """The size of the vocabulary, or 0 if the latents are not codes."""
    channels: int = 0
    """How many numbers a cell holds or its code stands for. A learned codebook has none."""
    levels: tuple[int, ...] = ()
    """If each channel is a whole number, as in FSQ or a pixel, how many values it can take."""
    mean: float = 0.0
    std: float = 1.0
    """With `mean`, this normalises channels that have no levels."""

    @classmethod
    def fsq(cls, reduction: int, levels: Sequence[int]) -> "LatentSpec":
        """Describe codes whose digits, the lowest first, are the channels."""
        return cls(reduction, math.prod(levels), len(levels), tuple(levels))

    @property
    def is_continuous(self) -> bool:
        return not (self.num_codes or self.levels)

    @property
    def dtype(self) -> np.dtype:
        """The type in which latents are stored."""
        if count := self.num_codes or max(self.levels, default=0):
            return np.min_scalar_type(count - 1)
        return np.dtype(np.float16)

    def to_stored(self, latents: np.ndarray) -> np.ndarray:
        """Convert latents to `dtype`. Raise for any that would be rounded, overflow or be NaN."""
        if self.is_continuous:
            check_fits_float16(latents)
        is_float = latents.dtype.kind == "f"
        return latents.astype(self.dtype, casting="same_kind" if is_float else "unsafe")

    def zeros(self, *shape: int) -> np.ndarray:
        """Return latents for cells in this shape, in the types that autoencoders work in."""
        if self.num_codes:
            return np.zeros(shape, np.int64)
        return np.zeros((*shape, self.channels), self.dtype if self.levels else np.float32)

    def to_floats(self, latents: np.ndarray) -> np.ndarray:
        """Return float32 [..., channels]. Levels run from -1 to 1, and the rest are normalised."""
        if self.num_codes:
            latents = np.stack(np.unravel_index(latents, self.levels, order="F"), -1)
        values = latents.astype(np.float32)
        if self.levels:
            return values * (2 / self._top_levels) - 1
        return (values - self.mean) / self.std

    def from_floats(self, values: np.ndarray) -> np.ndarray:
        """Undo `to_floats`, taking the nearest level where there are levels."""
        if not self.levels:
            return values * self.std + self.mean
        digits = ((values + 1) / 2 * self._top_levels).round().clip(0, self._top_levels)
        if not self.num_codes:
            return digits.astype(self.dtype)
        by_channel = tuple(np.moveaxis(digits.astype(np.int64), -1, 0))
        return np.asarray(np.ravel_multi_index(by_channel, self.levels, "clip", "F"))

    @property
    def _top_levels(self) -> np.ndarray:
        return np.array(self.levels, np.float32) - 1


def check_fits_float16(latents: np.ndarray) -> None:
    largest = np.abs(latents).max(initial=0)
    if not largest <= np.finfo(np.float16).max:  # NaN fails this too.
        raise ModelError(
            f"The autoencoder gave a latent of {largest:g}, which cannot be stored in 16 bits. Its "
            "weights or its scaling factor are wrong, so use another."
        )
