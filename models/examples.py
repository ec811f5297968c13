"""What a generator is given: examples to learn from, and prompts to draw for."""

import functools
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from .tasks import TASKS

Shape = tuple[int, int]
"""The height and the width of an image in pixels, or the rows and the columns of its latents."""
NoiseKey = tuple[int, ...]
"""Seeds the noise of one example, so that it does not depend on the rest of its batch.

In training it is (seed, step, row). In drawing it is (seed, index), which says which of a prompt's
endless samples is meant, and a window's number may follow.
"""
STATES = "states"
"""The name of a frozen text encoder's [states, width] output among a text's arrays."""
_NOISE_STREAM = 4  # Training's other uses of a key have other numbers.
_NUM_PROJECTIONS = 64  # Fewer would give like images the same noise, and more would feel rounding.
_VALUES_PROJECTED = 8192


@dataclass(frozen=True)
class Text:
    """A caption or a prompt, as a `TextEncoder` gives it. An empty one has no ids."""

    ids: Sequence[int] = ()
    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Whatever else the encoder made of it, by name."""
    blank: "Text | None" = None
    """What its encoder gives for no text, if that is not simply nothing."""

    def dropped(self) -> "Text":
        """Return what takes its place when a caption is dropped, or guidance steers away."""
        return Text() if self.blank is None else self.blank

    def __len__(self) -> int:
        return len(self.ids)


class Level(NamedTuple):
    """One of several fixed noise levels, which stand for equal shares of those in training."""

    number: int
    out_of: int

    @property
    def quantile(self) -> float:
        return (self.number + 0.5) / self.out_of


@dataclass(frozen=True)
class Example:
    task: str
    text: Text
    latents: np.ndarray | None = None
    """In the shape that `LatentSpec` describes. A prompt whose image is to be drawn has none."""
    text_weight: float = 0.0
    """The weight of the text's mean loss beside the image's."""
    condition: np.ndarray | None = None
    """An image that says what to draw at each place: see `conditions`."""
    negative: "Example | None" = None
    """The prompt that guidance steers away from. By default, the same one without its text."""
    noise_key: NoiseKey = ()
    """Held-out examples have none, and get the same noise every time."""
    level: Level | None = None
    """For a held-out example of a model that denoises. By default its level is random too."""
    grid: Shape | None = None
    """The rows and the columns to draw for a prompt. By default, the model's commonest."""
    original_size: Shape | None = None
    """The height and the width of a training image's file, if its family reads them."""
    loss_weights: np.ndarray | None = None
    """float32 [rows, columns] with a mean of 1: how much each cell counts, if not all alike."""

    @property
    def text_states(self) -> np.ndarray | None:
        """What is read in place of the text's ids. A text that is predicted needs its ids."""
        return self.text.arrays.get(STATES) if TASKS[self.task].predicts == "image" else None


def contrasts(examples: Sequence[Example], guidance: float) -> list[Example]:
    """Return what guidance steers each prompt away from, or nothing if it would have no effect."""
    if guidance == 1 or not any(each.text or each.negative for each in examples):
        return []
    return [each.negative or replace(each, text=each.text.dropped()) for each in examples]


def stack_latents(examples: Sequence[Example]) -> np.ndarray:
    return np.stack([each.latents for each in examples if each.latents is not None])


def noise_source(example: Example, latents: np.ndarray) -> np.random.Generator:
    """Return what a denoiser draws an example's noise from, given that example's latents."""
    key = example.noise_key or [held_out_key(latents), *(example.level or ())]
    return np.random.default_rng([_NOISE_STREAM, *key])


def held_out_key(latents: np.ndarray) -> int:
    """Seed a held-out image's noise from its latents, so that every model gets the same noise."""
    if latents.dtype.kind == "f":
        # Their last bits vary with the device and with storage. Rounding seldom changes the signs
        # of a few projections.
        values = latents.ravel()[:: latents.size // _VALUES_PROJECTED | 1].astype(np.float32)
        return zlib.crc32(np.packbits(_directions(len(values)) @ values > 0).tobytes())
    # Each cell is padded to whole 64-bit words, so the type that a code is stored in has no effect.
    cells = np.ascontiguousarray(latents).reshape(*latents.shape[:2], -1).view(np.uint8)
    return zlib.crc32(np.pad(cells, [(0, 0), (0, 0), (0, -cells.shape[2] % 8)]).tobytes())


@functools.lru_cache(maxsize=4)
def _directions(size: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((_NUM_PROJECTIONS, size), np.float32)
