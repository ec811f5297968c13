"""Dropout whose masks are hashed from each example's own key and each value's place.

The masks therefore do not depend on the size of the microbatch, on padding or on the mesh, and a
block that is recomputed draws them again. Keys are int32, whose products wrap around.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..examples import Example

_STREAM = 6  # Training's other uses of an example's key have 0 to 5.


def example_keys(examples: Sequence[Example]) -> Tensor:
    """Return a key for each example."""
    seeds = (np.random.SeedSequence([_STREAM, *each.noise_key]) for each in examples)
    return torch.from_numpy(np.concatenate([each.generate_state(1) for each in seeds]).view("i4"))


def branch(keys: Tensor | None, number: int) -> Tensor | None:
    """Return other keys for each number, so that no two layers share their masks."""
    return None if keys is None else _mix(keys + number + 1)


def spread(keys: Tensor, size: int) -> Tensor:
    """Turn [...] keys into [..., size] keys, one for each place along a new dimension."""
    return _mix(keys[..., None] + _places(size, keys.device))


def dropout(x: Tensor, rate: float, keys: Tensor | None) -> Tensor:
    """Zero a share of `x`. `keys` has its first dimensions, and is None outside training."""
    if keys is None or not rate:
        return x
    for size in x.shape[keys.ndim : -1]:
        keys = spread(keys, size)
    # The top bits of a product with a random odd number are as good as random, and cost far less
    # than mixing every value would.
    bits = keys[..., None] * (_places(x.shape[-1], x.device) | 1)
    return torch.where(bits < round((rate - 0.5) * 2**32), 0.0, x / (1 - rate))


def _places(size: int, device: torch.device) -> Tensor:
    return _mix(torch.arange(1, size + 1, dtype=torch.int32, device=device))


def _mix(x: Tensor) -> Tensor:
    """Scramble the bits, so that each affects all others and no two values collide."""
    for factor in (0x45D9F3B, 0x45D9F3B, 1):
        # torch-xla lowers `>>` to a division, which rounds negative numbers the other way.
        x = (x ^ x.bitwise_right_shift(torch.full_like(x, 16)) & 0xFFFF) * factor
    return x
