"""What a generator is given: examples to learn from, and prompts to draw for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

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


@dataclass(frozen=True)
class Text:
    """A caption or a prompt, as a `TextEncoder` gives it. An empty one has no ids."""

    ids: Sequence[int] = ()
    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Whatever else the encoder made of it, by name."""

    def __len__(self) -> int:
        return len(self.ids)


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
    grid: Shape | None = None
    """The rows and the columns to draw for a prompt. By default, the model's commonest."""

    @property
    def text_states(self) -> np.ndarray | None:
        """What is read in place of the text's ids. A text that is predicted needs its ids."""
        return self.text.arrays.get(STATES) if TASKS[self.task].predicts == "image" else None


def contrasts(examples: Sequence[Example], guidance: float) -> list[Example]:
    """Return what guidance steers each prompt away from, or nothing if it would have no effect."""
    if guidance == 1 or not any(each.text or each.negative for each in examples):
        return []
    return [each.negative or replace(each, text=Text()) for each in examples]


def stack_latents(examples: Sequence[Example]) -> np.ndarray:
    return np.stack([each.latents for each in examples if each.latents is not None])
