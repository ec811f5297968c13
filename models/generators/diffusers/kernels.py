"""Our own attention for training a library's blocks, on the processors where that is quicker."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...layers.lowering import is_training_on_cpu
from ...layers.onednn import onednn_is_better
from ...layers.tiled_attention import tiled_attention


def attend_in_tiles(block: nn.Module) -> None:
    """Wrap a block's `forward`, so that a block which is recomputed attends in the same way.

    It stays a method with the same signature, which recomputing on XLA relies on.
    """
    plain = type(block).forward

    @functools.wraps(plain)
    def forward(self: nn.Module, /, *inputs: Any, **named: Any) -> Any:
        if not (is_training_on_cpu(next(self.parameters())) and onednn_is_better()):
            return plain(self, *inputs, **named)
        with _TiledAttention():
            return plain(self, *inputs, **named)

    block.forward = MethodType(forward, block)


class _TiledAttention(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        own = _attend if function is F.scaled_dot_product_attention else function
        return own(*args, **kwargs or {})


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *,
    scale: float | None = None,
    **others: Any,
) -> Tensor:
    """Leave to torch whatever has a mask, dropout or any other option."""
    if attn_mask is None and not any(others.values()):
        return tiled_attention(query, key, value, scale=scale)
    return F.scaled_dot_product_attention(query, key, value, attn_mask, scale=scale, **others)
