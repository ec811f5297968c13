"""The Gumbel VAE's noise on XLA, hashed from a key and each element's place.

XLA's own generator is not partitioned: every device would make the bits of the whole batch. Its
state also lives on the host, where a replayed step would not advance it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class HashedNoise(TorchFunctionMode):
    """Replaces `torch.rand_like` during one step. `key` is an int32 scalar on the device."""

    def __init__(self, key: Tensor) -> None:
        super().__init__()
        self._key = key

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        own = self._uniform if func is torch.rand_like else func
        return own(*args, **kwargs or {})

    def _uniform(self, like: Tensor) -> Tensor:
        self._key = _mix(self._key + 1)  # The next draw of the step gets other noise.
        bits = self._key
        for size in like.shape:  # Each device hashes only its own part of every dimension.
            places = torch.arange(size, dtype=torch.int32, device=like.device)
            bits = _mix(bits[..., None] + _mix(places))
        return (bits & 0xFFFFFF).float() / 2**24


def _mix(x: Tensor) -> Tensor:
    """Scramble int32 values, whose products wrap around. A TPU would have to emulate 64 bits."""
    for factor in (0x45D9F3B, 0x45D9F3B, 1):
        # torch-xla lowers `>>` to a division, which rounds negative numbers the other way.
        x = (x ^ x.bitwise_right_shift(torch.full_like(x, 16)) & 0xFFFF) * factor
    return x
