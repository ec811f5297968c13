"""Causal self-attention with QK-norm, RoPE and a preallocated KV cache.

Activations are [batch, length, width], or [tokens, width] when padding is packed away.
"""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..interfaces import Kernel
from . import Linear
from .dropout import dropout
from .lowering import floor_divide, is_training_on_cpu, layer_norm
from .onednn import onednn_is_better
from .tiled_attention import tiled_attention

# Normalised queries and keys have length sqrt(head_dim), so scores lie within plus or minus this:
# enough to single out one token among thousands, and too little to overflow.
MAX_SCORE = 12.0
_TIME_BASE = 1000.0
_SPACE_BASE = 100.0


def rope_table(positions: Tensor, head_dim: int) -> Tensor:
    """Turn [..., 3] positions into the [..., 1, 1, 2, head_dim] cosines and sines of RoPE.

    Rows and columns each rotate a third of a head's pairs of channels, and time rotates the rest.
    """
    space = head_dim // 6
    axes = [(head_dim // 2 - 2 * space, _TIME_BASE), (space, _SPACE_BASE), (space, _SPACE_BASE)]
    by_axis = [
        position[..., None] * base ** -(torch.arange(count, device=positions.device) / count)
        for position, (count, base) in zip(positions.float().unbind(-1), axes, strict=True)
    ]
    angles = torch.cat(by_axis, -1)[..., None, None, :]
    # Both channels of a pair get its cosine, and the first gets its sine negated.
    cos = torch.stack([angles.cos()] * 2, -1).flatten(-2)
    sin = torch.stack([-angles.sin(), angles.sin()], -1).flatten(-2)
    return torch.stack([cos, sin], -2)


def apply_rope(x: Tensor, rope_cos_sin: Tensor) -> Tensor:
    """Rotate each pair of neighbouring channels by the angle that `rope_table` gives it."""
    cos, sin = rope_cos_sin.unbind(-2)
    pairs = x.unflatten(-1, (-1, 2))
    if is_training_on_cpu(x):  # This is one operation in place of four, but no compiler takes it.
        turns = torch.complex(cos[..., ::2].float(), sin[..., 1::2].float())
        return torch.view_as_real(torch.view_as_complex(pairs) * turns).flatten(-2)
    return x * cos + pairs.flip(-1).flatten(-2) * sin


class Packing(NamedTuple):
    """Moves between the padded [batch, length, ...] form and the packed [tokens, ...] one.

    Without indices nothing is packed away, and both forms are the padded one.
    """

    shape: tuple[int, ...]
    real: Tensor | None = None  # [tokens]: each token's flat slot
    source: Tensor | None = None  # [batch * length]: each slot's token; padding repeats the last

    @classmethod
    def of(cls, ids: Tensor, real: Tensor | None) -> "Packing":
        if real is None:
            return cls(tuple(ids.shape))
        source = ids.new_zeros(ids.numel()).index_fill_(0, real, 1).cumsum(0) - 1
        return cls(tuple(ids.shape), real, source)

    def pack(self, x: Tensor) -> Tensor:
        return x if self.real is None else x.flatten(0, 1).index_select(0, self.real)

    def unpack(self, x: Tensor) -> Tensor:
        return x if self.source is None else x.index_select(0, self.source).unflatten(0, self.shape)

    def to_tokens(self, x: Tensor) -> Tensor:
        """Give each token its own example's row of the [batch, width] tensor `x`."""
        return x[:, None] if self.real is None else x[floor_divide(self.real, self.shape[1])]


def attention_inputs(
    query_key: Tensor, value: Tensor, rope_cos_sin: Tensor, packing: Packing | None = None
) -> list[Tensor]:
    """Split projections into the [batch, heads, length, head_dim] queries, keys and values.

    Queries and keys are normalised and rotated.
    """
    head_dim = rope_cos_sin.shape[-1]
    value = value.unflatten(-1, (-1, head_dim))
    query_key = query_key.unflatten(-1, (-1, 2, head_dim))
    query_key = apply_rope(layer_norm(query_key).float(), rope_cos_sin).to(value.dtype)
    if packing is not None:
        query_key = packing.unpack(query_key)
        value = packing.unpack(value)
    return [each.transpose(1, 2) for each in (*query_key.unbind(-2), value)]


def attend(
    query: Tensor, key: Tensor, value: Tensor, scale: float, visible: Tensor | None = None
) -> Tensor:
    """Attend to the keys that the [batch, 1, 1, keys] mask `visible` shows, or else causally."""
    is_causal = visible is None
    if is_training_on_cpu(query) and onednn_is_better():
        return tiled_attention(query, key, value, visible, is_causal, scale)
    fused = functools.partial(
        F.scaled_dot_product_attention, attn_mask=visible, is_causal=is_causal, scale=scale
    )
    if not query.is_cpu:
        return fused(query, key, value)
    with torch.autocast("cpu", enabled=False):  # In bfloat16, its backward pass is far slower.
        return fused(query.float(), key.float(), value.float())


class KvCache:
    """The keys and values of one decoding, allocated once and written by position.

    With `fixed_shapes`, every step reads the whole cache through a mask and its position is a
    tensor, so that a compiler sees the same program at each token.
    """

    def __init__(self, prompt_mask: Tensor, num_steps: int, fixed_shapes: bool = False) -> None:
        self._real = F.pad(prompt_mask, (0, num_steps), value=True)
        self._fixed_shapes = fixed_shapes
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}
        self._length = 0
        self.context: Tensor | None = None
        """What a model has made of the whole prompt, and needs again at each step."""
        self._next = torch.zeros((), dtype=torch.int64, device=prompt_mask.device)

    def advance(self, count: int) -> None:
        """Make room for `count` more tokens, and set `mask` to what each of them may look at."""
        self._slots = self._next + torch.arange(count, device=self._next.device)
        self._next.add_(count)
        self._length += count
        self._visible = self._real.shape[1] if self._fixed_shapes else self._length
        keys = torch.arange(self._visible, device=self._next.device)
        queries = self._slots[:, None]
        # Padding sees itself: a row that saw nothing would be NaN.
        real = self._real[:, None, None, : self._visible]
        self.mask = ((keys < queries) & real) | (keys == queries)

    def extend(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Write a layer's new keys and values, and return all that attention is to read."""
        if layer not in self._layers:  # Shaped by the first use: a device may hold few heads.
            shape = (*key.shape[:2], self._real.shape[1], key.shape[3])
            self._layers[layer] = key.new_zeros(shape), value.new_zeros(shape)
        keys, values = self._layers[layer]
        keys.index_copy_(2, self._slots, key)
        values.index_copy_(2, self._slots, value)
        return keys[:, :, : self._visible], values[:, :, : self._visible]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Write a layer's new keys and values, and attend to all that it has."""
        keys, values = self.extend(layer, key, value)
        return F.scaled_dot_product_attention(query, keys, values, self.mask, scale=scale)


class Attention(nn.Module):
    def __init__(self, width: int, head_dim: int, dropout_rate: float, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.head_dim = head_dim
        self.dropout_rate = dropout_rate
        # Rows are grouped by head, so splitting them across devices splits the heads.
        self.query_key = Linear(width, 2 * width)
        self.value = Linear(width, width)
        self.out = Linear(width, width)
        self.kernel: Kernel | None = None

    def forward(
        self,
        x: Tensor,
        rope_cos_sin: Tensor,
        packing: Packing,
        cache: KvCache | None,
        dropout_keys: Tensor | None,
    ) -> Tensor:
        query, key, value = attention_inputs(
            self.query_key(x), self.value(x), rope_cos_sin, packing
        )
        scale = MAX_SCORE / self.head_dim
        if cache is not None:
            mixed = cache.attend(self.layer, query, key, value, scale)
        elif self.dropout_rate and dropout_keys is not None:
            keys = packing.unpack(dropout_keys)
            mixed = _attend_with_dropout(query, key, value, scale, self.dropout_rate, keys)
        elif self.kernel:
            mixed = self.kernel(query, key, value, scale)
        else:
            mixed = attend(query, key, value, scale)
        mixed = mixed.transpose(1, 2).flatten(2)
        return self.out(packing.pack(mixed))


def _attend_with_dropout(
    query: Tensor, key: Tensor, value: Tensor, scale: float, rate: float, keys: Tensor
) -> Tensor:
    """Compute causal attention step by step, since fused kernels would draw their own masks.

    `keys` are [batch, length]. All heads share a mask, however a mesh divides them.
    """
    places = torch.arange(key.shape[2], device=key.device)
    # `@` would flatten the rows and the heads into one dimension, which no mesh can split.
    scores = torch.einsum("bhqc,bhkc->bhqk", query, key).float() * scale
    weights = scores.masked_fill(places > places[:, None], -torch.inf).softmax(-1)
    kept = dropout(weights, rate, keys[:, None])
    return torch.einsum("bhqk,bhkc->bhqc", kept.to(value.dtype), value)
