"""Quantizers turn the encoder's features into one code per cell, and codes back into vectors.

Features are [batch, channels, rows, columns]; codes are [batch, rows, columns].
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import VaeConfig

_SATURATED, _SATURATION_WEIGHT = 2.5, 0.1


class Quantizer(nn.Module):
    input_dim: int
    output_dim: int

    def forward(self, features: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor | float]:
        """The differentiable round trip, and a loss of its own for each picture."""
        raise NotImplementedError

    def codes(self, features: Tensor) -> Tensor:
        raise NotImplementedError

    def vectors(self, codes: Tensor) -> Tensor:
        raise NotImplementedError


class Fsq(Quantizer):
    """Finite scalar quantization: each channel is squashed, then rounded to one of a few levels."""

    def __init__(self, config: VaeConfig) -> None:
        super().__init__()
        self.levels = tuple(config.levels)
        self.input_dim = self.output_dim = len(self.levels)

    def forward(self, features: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
        scaled = self._scaled(features)
        # On plain backgrounds, a whole channel can drift to where tanh has no slope, and then
        # every cell has one code for good. This pulls it back, and is otherwise exactly 0.
        excess = (features.float().mean((2, 3)).abs() - _SATURATED).relu()
        penalty = _SATURATION_WEIGHT * excess.square().mean(1)
        return self._centred(scaled + (scaled.round() - scaled).detach()), penalty

    def codes(self, features: Tensor) -> Tensor:
        digits = self._scaled(features).round().long().unbind(1)
        return torch.stack([d * p for d, p in zip(digits, self._places(), strict=True)]).sum(0)

    def vectors(self, codes: Tensor) -> Tensor:
        digits = [codes // p % n for p, n in zip(self._places(), self.levels, strict=True)]
        return self._centred(torch.stack(digits, 1).float())

    def _scaled(self, features: Tensor) -> Tensor:
        """Squash into (-0.5, levels - 0.5), so that every level gets an equal interval."""
        levels = self._levels(features)
        return (features.float().tanh() * (levels - 1e-2) + levels - 1) / 2

    def _centred(self, digits: Tensor) -> Tensor:
        return digits * (2 / (self._levels(digits) - 1)) - 1

    def _levels(self, like: Tensor) -> Tensor:
        return torch.tensor(self.levels, dtype=torch.float32, device=like.device).view(-1, 1, 1)

    def _places(self) -> list[int]:
        return [math.prod(self.levels[:place]) for place in range(len(self.levels))]


class Gumbel(Quantizer):
    """The features are logits over a learned codebook, relaxed by Gumbel-softmax."""

    def __init__(self, config: VaeConfig) -> None:
        super().__init__()
        self.config = config
        self.input_dim, self.output_dim = config.num_codes, config.code_dim
        self.codebook = nn.Embedding(config.num_codes, config.code_dim)

    def forward(self, features: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor | float]:
        logits = noisy = features.movedim(1, -1).float()
        if self.training:
            noisy = logits - (-torch.rand_like(logits).clamp(1e-10, 1 - 1e-7).log()).log()
        weights = (noisy / temperature).softmax(-1)
        if self.config.hard if self.training else self.config.eval_hard:
            choice = torch.zeros_like(weights).scatter(-1, noisy.argmax(-1, keepdim=True), 1.0)
            weights = choice + (weights - weights.detach())
        vectors = (weights @ self.codebook.weight).movedim(-1, 1)
        if not self.config.kl_weight:
            return vectors, 0.0
        log_p = F.log_softmax(logits, -1)
        divergence = (log_p.exp() * log_p).sum(-1).mean((1, 2)) + math.log(self.input_dim)
        return vectors, self.config.kl_weight * divergence

    def codes(self, features: Tensor) -> Tensor:
        return features.argmax(1)

    def vectors(self, codes: Tensor) -> Tensor:
        return self.codebook(codes).movedim(-1, 1)


QUANTIZERS = {"fsq": Fsq, "gumbel": Gumbel}
