"""The transformer's blocks, and the stem through which it reads a condition."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...layers import Conv2d, LayerNorm, Linear
from ...layers.attention import Attention, KvCache, Packing
from ...layers.dropout import branch, dropout
from ...layers.lowering import for_products
from .config import TransformerConfig


class SwiGLU(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.gate = Linear(config.width, config.inner_width)
        self.up = Linear(config.width, config.inner_width)
        self.out = Linear(config.inner_width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(F.silu(self.gate(x)) * self.up(x))


def _norm(config: TransformerConfig, wanted: bool = True) -> nn.Module:
    # LayerNorm has a fused kernel on every device; RMSNorm has none on the CPU.
    return LayerNorm(config.width) if wanted else nn.Identity()


class Block(nn.Module):
    def __init__(self, config: TransformerConfig, layer: int) -> None:
        super().__init__()
        self.attention_norm = _norm(config)
        self.attention = Attention(config.width, config.head_dim, config.attention_dropout, layer)
        self.mlp_norm = _norm(config)
        self.mlp = SwiGLU(config)
        self.after_attention_norm = _norm(config, config.sandwich_norm)
        self.after_mlp_norm = _norm(config, config.sandwich_norm)
        self.dropout_rate = config.residual_dropout

    def forward(
        self,
        x: Tensor,
        rope_cos_sin: Tensor,
        packing: Packing,
        cache: KvCache | None,
        dropout_keys: Tensor | None,
        *modulation: Tensor,
    ) -> Tensor:
        """Add attention and then the MLP to the residual stream `x`.

        Any `modulation` is a scale and a shift for the input of each branch. They are
        separate arguments, since XLA's recomputation gives no gradient to tensors in a list.
        """
        normal = _modulated(self.attention_norm(x), *modulation[:2])
        mixed = self.attention(normal, rope_cos_sin, packing, cache, dropout_keys)
        mixed = self.after_attention_norm(mixed)
        x = x + dropout(mixed, self.dropout_rate, branch(dropout_keys, 0))
        normal = _modulated(self.mlp_norm(x), *modulation[2:])
        mixed = self.after_mlp_norm(self.mlp(normal))
        return x + dropout(mixed, self.dropout_rate, branch(dropout_keys, 1))


def _modulated(x: Tensor, scale: Tensor | None = None, shift: Tensor | None = None) -> Tensor:
    return for_products(x if scale is None or shift is None else torch.addcmul(shift, x, scale))


class ConditionStem(nn.Module):
    """Makes each cell's vector from the condition's pixels in that cell and the eight around it.

    It has no biases, so a condition of zeros adds exactly nothing.
    """

    def __init__(self, config: TransformerConfig, channels: int, cell: int) -> None:
        super().__init__()
        width = config.width
        self._normalises = config.condition_norm
        self.patches = Conv2d(channels, width, 3 * cell, cell, padding=cell, bias=False)
        self.mix = Linear(width, width)

    def forward(self, conditions: Tensor) -> Tensor:
        patches = self.patches(conditions.movedim(-1, 1).float() / 128)
        cells = patches.movedim(1, -1).flatten(1, 2)
        if self._normalises:  # Or a trained model gets rid of the new input by silencing all units.
            cells = cells - cells.mean(-1, keepdim=True)
            cells = cells * (cells.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
        return self.mix(F.silu(cells))
