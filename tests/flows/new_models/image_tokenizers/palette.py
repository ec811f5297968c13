"""An image tokenizer that paints each cell in the nearest of some learned colours."""

import torch
import torch.nn.functional as F

from models.interfaces import Autoencoder, Estimate


class Palette(Autoencoder):
    def __init__(self, config, channels):
        super().__init__()
        self.config = config
        self.colours = torch.nn.Parameter(torch.empty(config.vocab_size, channels))

    def blocks(self):
        return []

    def initial_value(self, name, shape, generator):
        return torch.rand(shape, generator=generator)

    def estimate(self, size, value_bytes=4, ways=1):
        return Estimate((size // self.config.reduction) ** 2, 1e3, [], [], 1e3)

    def _errors(self, pixels):
        cells = F.avg_pool2d(pixels.movedim(-1, 1) / 255, self.config.reduction).movedim(1, -1)
        return (cells[..., None, :] - self.colours).square().sum(-1)

    def forward(self, pixels, temperature):
        return {"loss": self._errors(pixels).amin(-1).mean((1, 2))}

    def encode(self, pixels):
        return self._errors(pixels).argmin(-1)

    def decode(self, codes):
        cells, side = (self.colours[codes].clamp(0, 1) * 255).byte(), self.config.reduction
        return cells.repeat_interleave(side, 1).repeat_interleave(side, 2)

    def code_vectors(self):
        return self.colours


create = Palette
