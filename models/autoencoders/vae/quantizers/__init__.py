"""Quantizers turn the encoder's features into one code per cell, and codes back into vectors.

Each value of `VaeConfig.quantizer` is a module here with a `create` function. So is `gaussian`,
which stands in for a quantizer where `VaeConfig.type` is `kl`.
Features are [batch, channels, rows, columns]; codes are [batch, rows, columns].
"""

import importlib

from torch import Tensor, nn

from ....config import VaeConfig


class Quantizer(nn.Module):
    input_dim: int
    output_dim: int

    def forward(self, features: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor | float]:
        """Return differentiable quantized vectors, and the quantizer's own loss for each image.

        In training, the Gaussian one also takes a key for each image's noise.
        """
        raise NotImplementedError

    def codes(self, features: Tensor) -> Tensor:
        raise NotImplementedError

    def vectors(self, codes: Tensor) -> Tensor:
        raise NotImplementedError


def create_quantizer(config: VaeConfig) -> Quantizer:
    name = "gaussian" if config.type == "kl" else config.quantizer
    return importlib.import_module(f"{__name__}.{name}").create(config)
