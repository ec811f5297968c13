"""What a device holds while it encodes images or draws a preview, estimated from shapes alone."""

import bisect
import math
from dataclasses import dataclass

from infra.images import ImagePolicy
from models.interfaces import Autoencoder

_PIXELS_PER_CPU_BATCH = 2**17  # What stays in a processor's cache.
_PIXELS_PER_ACCELERATOR_BATCH = 2**22


@dataclass(frozen=True)
class Preview:
    """Bytes on one device. Images are drawn together, and then decoded one at a time."""

    held: int
    """The generator, its optimizer's state and the autoencoder."""
    working: int
    """Weights that are gathered or cast for use."""
    per_image: int
    """Activations, and any KV cache."""
    images_in_a_pass: int
    """The sampler splits a larger batch by itself."""
    decoding: int

    def total(self, num_images: int) -> int:
        return self.held + max(self.working + num_images * self.per_image, self.decoding)

    def largest_batch(self, usable_bytes: float) -> int:
        """Return how many images can be drawn at once, or else 1."""
        fitting = (usable_bytes - self.held - self.working) / self.per_image
        return int(min(max(1, fitting), self.images_in_a_pass))


def weight_bytes(model: Autoencoder) -> int:
    return sum(each.nbytes for each in model.state_dict().values())


def encoding_bytes(model: Autoencoder, num_images: int) -> int:
    return weight_bytes(model) + round(model.bytes_to_encode(num_images, _most_pixels(model)))


def decoding_bytes(model: Autoencoder) -> int:
    return round(model.bytes_to_decode(_most_pixels(model)))


def _most_pixels(model: Autoencoder) -> int:
    """Count the pixels of the largest bucket, which may have a tenth more than the square."""
    policy = ImagePolicy(**model.spec.image)
    return max(map(math.prod, [policy.shape[:2], *policy.buckets]))


def images_to_encode(model: Autoencoder, is_cpu: bool, usable_bytes: float) -> int:
    """Return how many images a device encodes at once: enough to keep it busy, if those fit."""
    height, width, _ = model.spec.image_shape  # All buckets have about its area.
    num_pixels = _PIXELS_PER_CPU_BATCH if is_cpu else _PIXELS_PER_ACCELERATOR_BATCH
    counts = range(1, num_pixels // (height * width) + 1)
    return max(1, bisect.bisect(counts, usable_bytes, key=lambda n: encoding_bytes(model, n)))
