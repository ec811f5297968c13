"""The denoiser's layers. Activations are channels-last, and `context` is [batch, width]."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...layers import Conv2d, Linear
from ...layers.attention import MAX_SCORE, attend, attention_inputs
from ...layers.dropout import branch, dropout
from ...layers.lowering import for_products, layer_norm, pixel_shuffle, pixel_unshuffle
from .config import FlowConfig


def convolve(layer: nn.Module, x: Tensor) -> Tensor:
    return layer(x.movedim(-1, 1)).movedim(1, -1)


def fold(x: Tensor, side: int) -> Tensor:
    """Move each square of this side into the channels of one cell."""
    return pixel_unshuffle(x.movedim(-1, 1), side).movedim(1, -1)


def unfold(x: Tensor, side: int) -> Tensor:
    return pixel_shuffle(x.movedim(-1, 1), side).movedim(1, -1)


class ConvBlock(nn.Module):
    def __init__(self, channels: int, config: FlowConfig) -> None:
        super().__init__()
        self.inner = Conv2d(channels, channels, 3, padding=1, bias=False)
        self.modulation = Linear(config.width, 2 * channels)
        self.out = Conv2d(channels, channels, 3, padding=1, bias=False)
        self.dropout_rate = config.residual_dropout

    def forward(self, x: Tensor, context: Tensor, dropout_keys: Tensor | None) -> Tensor:
        scale, shift = self.modulation(context)[:, None, None].chunk(2, -1)
        hidden = convolve(self.inner, F.silu(layer_norm(x)))
        hidden = F.silu(torch.addcmul(shift, hidden, 1 + scale))
        return x + dropout(convolve(self.out, hidden), self.dropout_rate, dropout_keys)


class Down(nn.Module):
    def __init__(self, channels: int, coarser: int) -> None:
        super().__init__()
        self.mix = Linear(4 * channels, coarser)

    def forward(self, x: Tensor) -> Tensor:
        return self.mix(fold(x, 2)).float()  # The residual streams are float32.


class Up(nn.Module):
    def __init__(self, coarser: int, channels: int) -> None:
        super().__init__()
        self.mix = Linear(coarser, 4 * channels)

    def forward(self, x: Tensor) -> Tensor:
        return unfold(self.mix(layer_norm(x)), 2)


class Level(nn.Module):
    """One resolution of the U-Net: what comes before the coarser ones, and what comes after."""

    def __init__(self, depth: int, channels: int, coarser: int, config: FlowConfig) -> None:
        super().__init__()
        self.before = nn.ModuleList(ConvBlock(channels, config) for _ in range(depth))
        self.down = Down(channels, coarser)
        self.up = Up(coarser, channels)
        self.after = nn.ModuleList(ConvBlock(channels, config) for _ in range(depth))


class JointBlock(nn.Module):
    """A transformer block in which the image's and the caption's tokens all see each other."""

    def __init__(self, config: FlowConfig) -> None:
        super().__init__()
        width = config.width
        self.head_dim = config.head_dim
        self.modulation = Linear(width, 4 * width)
        # Rows are grouped by head, so splitting them across devices splits the heads.
        self.query_key = Linear(width, 2 * width)
        self.value = Linear(width, width)
        self.attention_out = Linear(width, width)
        self.gate = Linear(width, config.inner_width)
        self.up = Linear(width, config.inner_width)
        self.out = Linear(config.inner_width, width)
        self.dropout_rate = config.residual_dropout

    def forward(
        self,
        x: Tensor,
        context: Tensor,
        rope_cos_sin: Tensor,
        mask: Tensor,
        dropout_keys: Tensor | None,
    ) -> Tensor:
        scale, shift, mlp_scale, mlp_shift = self.modulation(context)[:, None].chunk(4, -1)
        hidden = for_products(torch.addcmul(shift, layer_norm(x), 1 + scale))
        mixed = self._attend(hidden, rope_cos_sin, mask)
        x = x + dropout(mixed, self.dropout_rate, branch(dropout_keys, 0))
        hidden = for_products(torch.addcmul(mlp_shift, layer_norm(x), 1 + mlp_scale))
        mixed = self.out(F.silu(self.gate(hidden)) * self.up(hidden))
        return x + dropout(mixed, self.dropout_rate, branch(dropout_keys, 1))

    def _attend(self, x: Tensor, rope_cos_sin: Tensor, mask: Tensor) -> Tensor:
        query, key, value = attention_inputs(self.query_key(x), self.value(x), rope_cos_sin)
        mixed = attend(query, key, value, MAX_SCORE / self.head_dim, mask)
        return self.attention_out(mixed.transpose(1, 2).flatten(2))
