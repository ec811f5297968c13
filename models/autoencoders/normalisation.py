"""The statistics that bring a trained autoencoder's continuous latents to mean 0 and variance 1."""

import torch
from torch import Tensor, nn


class Normalisation(nn.Module):
    """A mean and a deviation for each channel. They are 0 and 1 until training has ended.

    The train_vae stage then finds this module in a model, and measures them.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("std", torch.ones(channels))

    def forward(self, raw: Tensor) -> Tensor:
        """Normalise [..., channels] latents."""
        return (raw.float() - self.mean) / self.std

    def undo(self, latents: Tensor) -> Tensor:
        return latents.float() * self.std + self.mean
