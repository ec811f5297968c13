"""The tasks that a generator can learn, by their names in `dalle.tasks`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from .conditions import canny, from_edges, from_small, halve


@dataclass(frozen=True)
class Task:
    predicts: Literal["image", "text"]
    verb: str
    """Ends the sentence "This model was not trained to"."""
    usage: str
    """A call of the bundle, for the model card."""
    condition: Callable[[np.ndarray], np.ndarray] | None = None
    """Makes its condition from the image that is to be drawn."""


TASKS = {
    "text_to_image": Task("image", "draw", 'generate("a prompt", 4)'),
    "image_to_text": Task("text", "caption or score images", 'caption(["image.png"])'),
    "super_resolution": Task(
        "image", "upscale", 'upscale(["image.png"])', lambda pixels: from_small(halve(pixels))
    ),
    "edges_to_image": Task(
        "image",
        "follow edges",
        'generate("a prompt", edges="image.png")',
        lambda pixels: from_edges(canny(pixels), pixels.shape[-1]),
    ),
}
