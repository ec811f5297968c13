"""Which task each training sample is used for, and the example that it then becomes."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from models.examples import Example
from models.interfaces import TextEncoder
from models.tasks import TASKS
from tasks.stages.train_dalle.config import DalleSettings

# Upscaling and tracing are often asked for without a prompt.
_CONDITIONED_CAPTION_DROPOUT = 0.5


class Mixture:
    def __init__(self, settings: DalleSettings, tokenizer: TextEncoder) -> None:
        shares = settings.tasks.shares()
        self.tasks = list(shares)
        self._bounds = np.cumsum(list(shares.values()))[:-1]
        self._tokenizer = tokenizer
        self._text_weight = settings.text_loss_weight
        self._captioning_weight = settings.captioning_weight
        self._dropout = {n: _CONDITIONED_CAPTION_DROPOUT for n in TASKS if TASKS[n].condition}
        # A captioning example begins with an image that has no caption, so it counts as one.
        dropped = shares.get("image_to_text", 0.0)
        self._dropout["text_to_image"] = max(0.0, settings.caption_dropout - dropped)

    def draw(
        self,
        latents: np.ndarray,
        captions: Sequence[str],
        pixels: Callable[[], np.ndarray],
        uniforms: np.ndarray,
    ) -> Example:
        """Choose a sample's task and caption, by three random numbers in [0, 1).

        `pixels` reads the image, which only a task with a condition needs.
        """
        for_caption, for_dropout, for_task = uniforms
        task = self.tasks[np.searchsorted(self._bounds, for_task, "right")]
        example = self.example(task, latents, captions[int(for_caption * len(captions))], pixels)
        if for_dropout < self._dropout.get(task, 0.0):  # It then teaches drawing unprompted.
            return replace(example, text=example.text.dropped(), text_weight=0.0)
        return example

    def example(
        self, task: str, latents: np.ndarray, caption: str, pixels: Callable[[], np.ndarray]
    ) -> Example:
        """Make the example for one task."""
        make_condition = TASKS[task].condition
        condition = make_condition(pixels()) if make_condition else None
        (text,) = self._tokenizer.encode([caption])
        weight = self._captioning_weight if task == "image_to_text" else self._text_weight
        return Example(task, text, latents, weight, condition)
