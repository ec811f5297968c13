"""Attention as plain matrix products, in tiles that stay in a processor's cache.

torch's own kernel for the CPU makes many tiny calls to MKL, and on AMD's processors reaches a third
of their speed. Like that kernel, this keeps no weights for the backward pass, and holds its scores
in float32.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .onednn import fastest_matmuls

_SCORES_IN_A_TILE = 2**19
_MOST_QUERIES = 512
_MOST_CAUSAL_QUERIES = 128  # Fewer queries leave out more of the keys that none of them sees.


def tiled_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Attend with [batch, heads, length, head_dim] inputs.

    `visible` is bool [batch, 1, 1, keys], and has to leave every query some key.
    """
    batch_and_heads = query.shape[:2]
    bias = None
    if visible is not None:
        bias = torch.where(visible, 0.0, -torch.inf).expand(*batch_and_heads, 1, -1).flatten(0, 1)
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else value.dtype
    inputs = (each.to(dtype).contiguous().flatten(0, 1) for each in (query, key, value))
    with torch.autocast("cpu", enabled=False):
        mixed = _Attention.apply(*inputs, bias, is_causal, scale or query.shape[-1] ** -0.5)
    return mixed.unflatten(0, batch_and_heads)


class _Tile(NamedTuple):
    """Indices into the queries and into the keys, and the weights between those."""

    queries: tuple[slice, slice]
    keys: tuple[slice, slice]
    weights: Tensor


def _tiles(
    query: Tensor, key: Tensor, bias: Tensor | None, is_causal: bool, scale: float
) -> Iterator[_Tile]:
    """Yield the attention weights of [heads, length, head_dim] inputs, a tile at a time."""
    num_heads, length, _ = query.shape
    dtype = query.dtype
    query = query.float() * scale
    key = key.float()
    num_rows = _even_part(length, _MOST_CAUSAL_QUERIES if is_causal else _MOST_QUERIES)
    for first_row in range(0, length, num_rows):
        end = min(length, first_row + num_rows)
        num_keys = end if is_causal else key.shape[1]
        step = _even_part(num_heads, max(1, _SCORES_IN_A_TILE // (num_rows * num_keys)))
        if is_causal:
            future = torch.full((end - first_row, num_keys), -torch.inf).triu_(first_row + 1)
        for first_head in range(0, num_heads, step):
            heads = slice(first_head, first_head + step)
            queries = heads, slice(first_row, end)
            keys = heads, slice(num_keys)
            scores = torch.bmm(query[queries], key[keys].mT)
            if is_causal:
                scores += future
            if bias is not None:
                scores += bias[heads, :, :num_keys]
            yield _Tile(queries, keys, scores.softmax(-1).to(dtype))


def _even_part(total: int, most: int) -> int:
    """Return the size of the fewest about equal parts of `total`, none of which is above `most`."""
    return math.ceil(total / math.ceil(total / most))


class _Attention(torch.autograd.Function):
    @staticmethod
    @fastest_matmuls()
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, *options: Any
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, bias)
        ctx.options = options
        mixed = value.new_empty(*query.shape[:2], value.shape[2])
        for queries, keys, weights in _tiles(query, key, bias, *options):
            mixed[queries] = torch.bmm(weights, value[keys])
        return mixed

    @staticmethod
    @fastest_matmuls()
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, bias = ctx.saved_tensors
        is_causal, scale = ctx.options
        to_query = torch.empty_like(query)
        to_key = torch.zeros_like(key, dtype=torch.float32)
        to_value = torch.zeros_like(value, dtype=torch.float32)
        for queries, keys, weights in _tiles(query, key, bias, is_causal, scale):
            to_mixed = gradient[queries].contiguous()
            to_value[keys] += torch.bmm(weights.mT, to_mixed)
            to_weights = torch.bmm(to_mixed, value[keys].mT)
            to_scores = torch._softmax_backward_data(to_weights, weights, -1, weights.dtype)
            torch.mul(torch.bmm(to_scores, key[keys]), scale, out=to_query[queries])
            to_key[keys].add_(torch.bmm(to_scores.mT, query[queries]), alpha=scale)
        return to_query, to_key, to_value, None, None, None
