"""No compression at all, for a generator that works on pixels."""

import math

import torch
from torch import Tensor

from ..interfaces import Autoencoder, Estimate


class Pixels(Autoencoder):
    def estimate(self, *_: float) -> Estimate:
        return Estimate(math.prod(self.spec.grid), 0, [], [], math.prod(self.spec.image_shape))

    def forward(self, pixels: Tensor, temperature: Tensor) -> dict[str, Tensor]:
        return {"loss": torch.zeros(len(pixels), device=pixels.device)}

    def encode(self, pixels: Tensor) -> Tensor:
        return pixels

    def decode(self, latents: Tensor) -> Tensor:
        return latents


create = Pixels
