"""Predicting an FSQ code in two halves: its high digits, and then its low ones given those.

A softmax over 15,625 codes becomes two over 125, so a small model can afford a fine VAE.
"""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from ...layers import Embedding, Linear


class LowHalf(nn.Module):
    """Embeds and predicts the low half. The transformer's own table and head serve the high one."""

    def __init__(self, width: int, levels: Sequence[int]) -> None:
        super().__init__()
        self.size = math.prod(levels[: len(levels) // 2])
        """A code is its high half times this, plus its low half."""
        num_high_values = math.prod(levels) // self.size
        self.embedding = Embedding(self.size, width)
        self.gate_embedding = Embedding(num_high_values, width)
        self.shift_embedding = Embedding(num_high_values, width)
        self.mix = Linear(width, width)
        self.head = Linear(width, self.size)

    def forward(self, hidden: Tensor, high: Tensor) -> Tensor:
        """Return the low half's logits. `hidden` [..., width] and `high` [...] are broadcast."""
        # The gate lets the high half change what the context means, and not just add to it.
        mixed = self.mix(hidden) * (1 + self.gate_embedding(high))
        return self.head(F.silu(mixed + self.shift_embedding(high))).float()
