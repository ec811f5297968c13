"""Turning records into a batch of tensors: images, their Canny edges and captions' tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import torch

from infra.images import ImageError, ImagePolicy, decode_image, fit_image, open_image
from infra.runtime.memory import populate
from tasks.data.loaders.common import Tokenize
from tasks.data.shards.resizing import quick_bicubic
from tasks.data.sources.base import Record, Reject


class Batch(NamedTuple):
    image: torch.Tensor
    """float32 [batch, 3, resolution, resolution], from -1 to 1."""
    control_image: torch.Tensor | None
    """The image's edges in the same shape, 0 or 1. None without `canny`."""
    input_ids: torch.Tensor
    """int64 [batch, max_length]."""
    input_ids_2: torch.Tensor | None
    """The same from the second tokenizer, if there is one."""


class DecodedSample(NamedTuple):
    pixels: np.ndarray  # uint8 [size, size, 3]
    caption: str


@dataclass(frozen=True)
class Batcher:
    """Decodes and augments records one by one, and then stacks them into a batch."""

    policy: ImagePolicy
    canny: tuple[float, float] | None
    """The edge detector's low and high thresholds, or None for no control image."""
    tokenize: Tokenize
    tokenize_two: Tokenize | None
    random_crop: bool
    random_flip: bool
    proportion_empty_prompts: float

    def decode(self, record: Record, rng: np.random.Generator | None) -> DecodedSample | Reject:
        """Decode a record. Without `rng`, take the middle, unflipped, with the first caption."""
        assert isinstance(record.image, bytes)
        try:
            image = decode_image(open_image(record.image), self.policy, oversampling=1)
        except ImageError as error:
            return Reject(record.where, error.reason, error.detail)
        if rng is None:
            return DecodedSample(fit_image(image, self.policy, quick_bicubic), record.captions[0])

        # Always draw four numbers, so that switching one option leaves the others' choices alone.
        place, flip, drop, choice = rng.random(4)
        if self.random_crop:
            side = min(image.size)
            left, top = (int(place * (each - side + 1)) for each in image.size)
            image = image.crop((left, top, left + side, top + side))
        pixels = fit_image(image, self.policy, quick_bicubic)
        if self.random_flip and flip < 0.5:
            pixels = cv2.flip(pixels, 1)
        caption = record.captions[int(choice * len(record.captions))]
        return DecodedSample(pixels, "" if drop < self.proportion_empty_prompts else caption)

    def batch(self, samples: Sequence[DecodedSample]) -> Batch:
        """Stack samples, with their edges and their captions' tokens."""
        shape = len(samples), 3, self.policy.size, self.policy.size
        image = _empty(shape)
        control = None if self.canny is None else _empty(shape)
        # Go image by image, so that each is still in the processor's cache for the next step.
        for number, (pixels, _) in enumerate(samples):
            planes = image.numpy()[number]  # [3, size, size], which shares the tensor's memory.
            np.divide(cv2.split(pixels), np.float32(127.5), out=planes)
            planes -= 1
            if control is not None and self.canny is not None:
                edges = cv2.Canny(pixels, *self.canny) > 0  # [size, size]
                control.numpy()[number] = edges.astype(np.float32)
        captions = [sample.caption for sample in samples]
        input_ids_2 = self.tokenize_two(captions) if self.tokenize_two else None
        return Batch(image, control, self.tokenize(captions), input_ids_2)


def _empty(shape: tuple[int, ...]) -> torch.Tensor:
    """Allocate float32. A worker does so in shared memory, which saves copying it there."""
    if torch.utils.data.get_worker_info() is None:
        return torch.empty(shape, dtype=torch.float32)
    storage = torch.UntypedStorage._new_shared(4 * int(np.prod(shape)))
    populate(storage.data_ptr(), storage.nbytes())
    return torch.empty(0, dtype=torch.float32).set_(storage).view(shape)
