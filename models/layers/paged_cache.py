"""A KV cache from which a CPU decodes as fast as it can read memory.

For one query, attention is two weighted sums of rows: the keys' channels, weighted by the query,
and then the values, weighted by the softmax. `embedding_bag` computes exactly such sums, and is
about three times as fast at it as torch's attention, which is built for many queries.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .attention import KvCache

_PAGE = 32  # Slots. A row of keys is one channel of one page, so empty pages are never read.


class PagedKvCache(KvCache):
    """Takes a whole prompt first, and from then on one token at a time."""

    def advance(self, count: int) -> None:
        super().advance(count)
        self._rows: tuple[Tensor, Tensor] | None = None
        self._hidden = ~self.mask

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if layer not in self._layers:
            self._store_prompt(layer, key, value)
            return F.scaled_dot_product_attention(query, key, value, self.mask, scale=scale)
        keys, values = self._layers[layer]
        slot = self._length - 1
        keys[:, :, slot // _PAGE, :, slot % _PAGE] = key[:, :, 0]
        values[:, :, slot] = value[:, :, 0]
        key_rows, value_rows = self._rows_in_use(keys, values)
        scores = _sum_rows(keys, key_rows, (query * scale).expand(key_rows.shape))
        scores = scores.flatten(2)[:, :, None, : self._length]
        weights = scores.masked_fill(self._hidden, -torch.inf).softmax(-1)
        return _sum_rows(values, value_rows, weights)

    def _store_prompt(self, layer: int, key: Tensor, value: Tensor) -> None:
        """Keys are [batch, heads, pages, head_dim, page], and values are as in any cache."""
        num_pages = math.ceil(self._real.shape[1] / _PAGE)
        room = 0, 0, 0, num_pages * _PAGE - key.shape[2]
        keys = F.pad(key, room).unflatten(2, (num_pages, _PAGE)).mT
        self._layers[layer] = keys.contiguous(), F.pad(value, room).contiguous()

    def _rows_in_use(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Number the rows that have been written. They are the same for every layer."""
        if self._rows is None:
            key_rows = _numbered(keys)[:, :, : math.ceil(self._length / _PAGE)]
            value_rows = _numbered(values)[:, :, None, : self._length]
            self._rows = key_rows.contiguous(), value_rows.contiguous()
        return self._rows


def _numbered(table: Tensor) -> Tensor:
    return torch.arange(table.shape[:-1].numel(), dtype=torch.int32).view(table.shape[:-1])


def _sum_rows(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Add up the [..., count] rows of a table, each times its weight, into [..., width]."""
    sums = F.embedding_bag(
        rows.flatten(0, -2),
        table.flatten(0, -2),
        mode="sum",
        per_sample_weights=weights.flatten(0, -2),
    )
    return sums.unflatten(0, rows.shape[:-1])
