"""From records to a batch of tensors: images, their Canny edges and their captions' tokens."""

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


class ImageInput(NamedTuple):
    pixels: np.ndarray  # uint8 [size, size, 3]
    caption: str


@dataclass(frozen=True)
class Augmentation:
    """What is random about a training sample, beside which of its captions it gets."""

    random_crop: bool
    random_flip: bool
    empty_prompts: float


@dataclass(frozen=True)
class Batcher:
    policy: ImagePolicy
    canny: tuple[float, float] | None
    tokenize: Tokenize
    tokenize_two: Tokenize | None
    augmentation: Augmentation

    def image(self, record: Record, random: np.random.Generator | None) -> ImageInput | Reject:
        """Without `random`, as for evaluation: the middle, unflipped, with the first caption."""
        assert isinstance(record.image, bytes)
        try:
            image = decode_image(open_image(record.image), self.policy, oversampling=1)
        except ImageError as error:
            return Reject(record.where, error.reason, error.detail)
        if random is None:
            return ImageInput(fit_image(image, self.policy, quick_bicubic), record.captions[0])

        # Always four draws, so that switching one option leaves the others' choices alone.
        place, flip, drop, choice = random.random(4)
        if self.augmentation.random_crop:
            side = min(image.size)
            left, top = (int(place * (each - side + 1)) for each in image.size)
            image = image.crop((left, top, left + side, top + side))
        pixels = fit_image(image, self.policy, quick_bicubic)
        if self.augmentation.random_flip and flip < 0.5:
            pixels = cv2.flip(pixels, 1)
        caption = record.captions[int(choice * len(record.captions))]
        return ImageInput(pixels, "" if drop < self.augmentation.empty_prompts else caption)

    def batch(self, images: Sequence[ImageInput]) -> Batch:
        shape = len(images), 3, self.policy.size, self.policy.size
        image = _empty(shape)
        control = None if self.canny is None else _empty(shape)
        # Image by image, so that each is still in the processor's cache for the next step.
        for number, (pixels, _) in enumerate(images):
            planes = image.numpy()[number]
            np.divide(cv2.split(pixels), np.float32(127.5), out=planes)
            planes -= 1
            if control is not None and self.canny is not None:
                control.numpy()[number] = canny_edges(pixels, *self.canny).astype(np.float32)
        captions = [sample.caption for sample in images]
        second = self.tokenize_two(captions) if self.tokenize_two else None
        return Batch(image, control, self.tokenize(captions), second)


def canny_edges(pixels: np.ndarray, low: float, high: float) -> np.ndarray:
    """bool [height, width] for uint8 [height, width, channels]."""
    return cv2.Canny(pixels, low, high) > 0


def _empty(shape: tuple[int, ...]) -> torch.Tensor:
    """In a worker, a tensor that is born in shared memory, which saves copying it there."""
    if torch.utils.data.get_worker_info() is None:
        return torch.empty(shape, dtype=torch.float32)
    storage = torch.UntypedStorage._new_shared(4 * int(np.prod(shape)))
    populate(storage.data_ptr(), storage.nbytes())
    return torch.empty(0, dtype=torch.float32).set_(storage).view(shape)
