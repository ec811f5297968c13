"""Two operations that train faster on a CPU than torch's own. Any other case gets torch's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_ROWS = 112  # Of queries at once, so that their scores stay in the processor's cache.
_MAX_LENGTH = 512  # The weights are kept for the backward pass, which flash attention spares.


def _applies(x: Tensor) -> bool:
    is_eager = type(x) is Tensor and x.is_cpu and not torch.compiler.is_compiling()
    return is_eager and x.requires_grad and not torch.is_autocast_enabled("cpu")


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Of [batch, heads, length, head_dim]. When short, torch's computes the masked half too."""
    if _applies(query) and query.shape[2] <= _MAX_LENGTH:
        flat = (each.flatten(0, 1) for each in (query, key, value))
        return _CausalAttention.apply(*flat, scale).view(query.shape)
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """For each row. `logits` may be overwritten, where torch would fill three more of its size."""
    if _applies(logits) and logits.is_contiguous():
        return _CrossEntropy.apply(logits, targets[:, None])
    return F.cross_entropy(logits, targets, reduction="none")


class _CausalAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        length = query.shape[1]
        weights = []
        mask = query.new_full((length, length), -torch.inf).triu_(1)
        for start in range(0, length, _ROWS):
            rows = slice(start, start + _ROWS)
            seen = slice(start + _ROWS)
            scores = torch.baddbmm(mask[rows, seen], query[:, rows], key[:, seen].mT, alpha=scale)
            weights.append(torch.softmax(scores, -1, out=scores))
        ctx.scale = scale
        ctx.save_for_backward(query, key, value, *weights)
        return _joined([each @ value[:, : each.shape[2]] for each in weights])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *weights = ctx.saved_tensors
        of_queries: list[Tensor] = []
        totals: list[Tensor] = []
        for each in reversed(weights):  # The last queries see every key.
            _, count, end = each.shape
            own = gradient[:, end - count : end]
            queries = query[:, end - count : end]
            of_scores = torch._softmax_backward_data(own @ value[:, :end].mT, each, -1, each.dtype)
            of_queries.insert(0, of_scores.mul_(ctx.scale) @ key[:, :end])
            parts = [of_scores.mT @ queries, each.mT @ own]
            for total, part in zip(totals, parts, strict=False):
                total[:, :end] += part
            totals = totals or parts
        return _joined(of_queries), *totals, None


def _joined(blocks: list[Tensor]) -> Tensor:
    return torch.cat(blocks, 1) if len(blocks) > 1 else blocks[0]


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        logs = logits.detach()
        ctx.save_for_backward(torch.log_softmax(logs, -1, out=logs), targets)
        return -logs.gather(1, targets)[:, 0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (logs, targets) = ctx.saved_tensors
        column = gradient[:, None]
        return logs.exp_().mul_(column).scatter_add_(1, targets, -column), None
