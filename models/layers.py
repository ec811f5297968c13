"""torch's layers, without first values of their own, and a quicker product for AMD's processors.

A model's `initial_value` gives the values. Drawing them here, even on the meta device, would have
torch import its compiler, which takes seconds.
"""

import contextlib
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MIN_ROWS = 256
# Each new shape of a convolution costs milliseconds, so the rows are rounded up to few sizes.
_ROW_MULTIPLE = 64


def _mkl_leaves_half_unused() -> bool:
    """torch multiplies matrices with MKL, which keeps to AVX2 on AMD. Convolutions do not."""
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as info:
        first = info.read(8192)
        return "AuthenticAMD" in first and " avx512f " in first
    return False


CONVOLVES = _mkl_leaves_half_unused()


def linear(x: Tensor, weight: Tensor) -> Tensor:
    if CONVOLVES and x.is_cpu and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        is_whole = type(weight) in (nn.Parameter, Tensor)
        if is_whole and x.numel() >= _MIN_ROWS * x.shape[-1]:
            return linear_by_convolution(x, weight)
    return F.linear(x, weight)


def linear_by_convolution(x: Tensor, weight: Tensor) -> Tensor:
    rows = x.flatten(0, -2)
    count, spare = len(rows), -len(rows) % _ROW_MULTIPLE
    rows = F.pad(rows, (0, 0, 0, spare)) if spare else rows
    picture = rows.reshape(1, len(rows), 1, -1).permute(0, 3, 1, 2)
    rows = F.conv2d(picture, weight[..., None, None]).permute(0, 2, 3, 1).flatten(0, 2)
    return (rows[:count] if spare else rows).unflatten(0, x.shape[:-1])


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def reset_parameters(self) -> None: ...

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight)


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None: ...


class Conv2d(nn.Conv2d):
    def reset_parameters(self) -> None: ...
