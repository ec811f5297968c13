"""In place of a quantizer, a normal distribution for each value, whose latents are continuous.

This makes a variational autoencoder (Kingma and Welling, 2014). Its "codes" are the means of those
distributions, [batch, rows, columns, channels], normalised by statistics measured after training.
"""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from ....config import VaeConfig
from ....examples import NoiseKey
from ....layers.dropout import spread
from ...normalisation import Normalisation
from . import Quantizer

_FIRST_LOG_VARIANCE = -6.0  # With more noise at the start, a short run would learn little.
_LOG_VARIANCE_RANGE = (-30.0, 20.0)


class Gaussian(Quantizer):
    def __init__(self, config: VaeConfig) -> None:
        super().__init__()
        self.kl_weight = config.kl_weight
        self.input_dim = 2 * config.latent_channels
        self.output_dim = config.latent_channels
        self.normalisation = Normalisation(config.latent_channels)

    def forward(
        self, features: Tensor, temperature: Tensor, keys: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        mean, log_variance = features.float().chunk(2, 1)
        log_variance = (log_variance + _FIRST_LOG_VARIANCE).clamp(*_LOG_VARIANCE_RANGE)
        # From the standard normal distribution, in nats for each value.
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance) / 2
        penalty = self.kl_weight * divergence.sum(1).mean((1, 2))
        if keys is None:
            return mean, penalty
        return mean + (log_variance / 2).exp() * _normal(keys, mean.shape[1:]), penalty

    def codes(self, features: Tensor) -> Tensor:
        return self.normalisation(features[:, : self.output_dim].movedim(1, -1))

    def vectors(self, codes: Tensor) -> Tensor:
        return self.normalisation.undo(codes).movedim(-1, 1)


def hashed_keys(keys: Iterable[NoiseKey]) -> Tensor:
    """Turn each image's key into one int32, from which its noise is hashed on the device."""
    states = [np.random.SeedSequence(key).generate_state(1) for key in keys]
    return torch.from_numpy(np.concatenate(states).view("i4"))


def _normal(keys: Tensor, shape: torch.Size) -> Tensor:
    """Hash [batch] keys into [batch, *shape] noise, which thus ignores how a batch is split."""
    for size in shape:
        keys = spread(keys, size)
    # Float32 holds 23 bits and a half exactly, so neither end of (-1, 1) is ever reached.
    uniform = ((keys & 0x7FFFFF).float() + 0.5) / 2**22 - 1
    return math.sqrt(2) * uniform.erfinv()


create = Gaussian
