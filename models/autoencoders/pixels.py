"""No compression at all, for a generator that works on pixels.

A code is one pixel, whose channels are its digits in base 256, as an FSQ code's are its latents.
"""

import torch
from torch import Tensor, nn

from ..config import VaeConfig
from ..interfaces import Estimate, ImageTokenizer
from ..layers.lowering import floor_divide


class Pixels(ImageTokenizer):
    def __init__(self, config: VaeConfig, channels: int) -> None:
        super().__init__()
        self.config, self._places = config, [256**place for place in range(channels)]

    def blocks(self) -> list[nn.Module]:
        return []

    def initial_value(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        raise AssertionError("it has no weights")

    def estimate(self, size: float, value_bytes: int = 4, ways: int = 1) -> Estimate:
        return Estimate(size**2, 0.0, [], [], 8 * size**2 * len(self._places))

    def forward(self, pixels: Tensor, temperature: Tensor) -> dict[str, Tensor]:
        return {"loss": torch.zeros(len(pixels), device=pixels.device)}

    def encode(self, pixels: Tensor) -> Tensor:
        channels = zip(pixels.long().unbind(-1), self._places, strict=True)
        return torch.stack([channel * place for channel, place in channels]).sum(0)

    def decode(self, codes: Tensor) -> Tensor:
        channels = [(floor_divide(codes, place) % 256).to(torch.uint8) for place in self._places]
        return torch.stack(channels, -1)

    def code_vectors(self) -> Tensor:
        values = torch.meshgrid([torch.arange(256.0)] * len(self._places), indexing="ij")
        return torch.stack(values[::-1], -1).flatten(0, -2)


create = Pixels
