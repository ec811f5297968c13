"""Finite scalar quantization: each channel is squashed, then rounded to one of a few levels."""

import math

import torch
from torch import Tensor

from ....config import VaeConfig
from ....layers.lowering import floor_divide
from . import Quantizer

_SATURATED = 2.5
_SATURATION_WEIGHT = 0.1


class Fsq(Quantizer):
    def __init__(self, config: VaeConfig) -> None:
        super().__init__()
        self.levels = tuple(config.levels)
        self.input_dim = len(self.levels)
        self.output_dim = len(self.levels)

    def forward(self, features: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
        scaled = self._scaled(features)
        # On plain backgrounds, a whole channel can drift to where tanh has no slope, and then
        # every cell has one code for good. This pulls it back, and is otherwise exactly 0.
        excess = (features.float().mean((2, 3)).abs() - _SATURATED).relu()
        penalty = _SATURATION_WEIGHT * excess.square().mean(1)
        rounded = scaled + (scaled.round() - scaled).detach()  # Gradients pass straight through.
        return self._centred(rounded), penalty

    def codes(self, features: Tensor) -> Tensor:
        digits = self._scaled(features).round().long().unbind(1)
        return torch.stack([d * p for d, p in zip(digits, self._places(), strict=True)]).sum(0)

    def vectors(self, codes: Tensor) -> Tensor:
        places = zip(self._places(), self.levels, strict=True)
        digits = [floor_divide(codes, place) % level for place, level in places]
        return self._centred(torch.stack(digits, 1).float())

    def _scaled(self, features: Tensor) -> Tensor:
        """Squash into (-0.5, levels - 0.5), so that every level gets an equal interval."""
        levels = self._levels(features)
        return (features.float().tanh() * (levels - 1e-2) + levels - 1) / 2

    def _centred(self, digits: Tensor) -> Tensor:
        return digits * (2 / (self._levels(digits) - 1)) - 1

    def _levels(self, like: Tensor) -> Tensor:
        """Return [channels, 1, 1] levels, filled in on the device since a copy would block."""
        return torch.stack([like.new_full((1, 1), n, dtype=torch.float32) for n in self.levels])

    def _places(self) -> list[int]:
        return [math.prod(self.levels[:place]) for place in range(len(self.levels))]


create = Fsq
