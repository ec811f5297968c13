"""Quicker float32 products on AMD's processors.

torch multiplies matrices with MKL, which keeps to AVX2 there. It hands them to oneDNN, which uses
AVX-512, only if bfloat16 is allowed; and without Intel's AMX, oneDNN then stays in float32.
"""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .lowering import is_training_on_cpu

_MIN_ROWS = 256
# Each new shape costs oneDNN milliseconds, so the rows are rounded up to few sizes.
ROW_MULTIPLE = 16


@contextlib.contextmanager
def _allowing_bfloat16() -> Iterator[None]:
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = matmul.fp32_precision
    matmul.fp32_precision = "bf16"
    try:
        yield
    finally:
        matmul.fp32_precision = before


@functools.cache
def onednn_is_better() -> bool:
    """Whether this is such a processor, and oneDNN really does stay in float32 on it."""
    try:
        with Path("/proc/cpuinfo").open() as info:
            first = info.read(8192)
    except OSError:
        return False
    if "AuthenticAMD" not in first or " avx512f " not in first:
        return False
    fine = torch.full((_MIN_ROWS, _MIN_ROWS), 1 + 2**-20)  # Rounding to bfloat16 would make it 1.
    with _allowing_bfloat16(), torch.autocast("cpu", enabled=False):
        return torch.equal(fine @ torch.eye(_MIN_ROWS), fine)


@contextlib.contextmanager
def fastest_matmuls() -> Iterator[None]:
    """Multiply float32 matrices through oneDNN in this context, where that is quicker."""
    with _allowing_bfloat16() if onednn_is_better() else contextlib.nullcontext():
        yield


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """Do what `F.linear` does, through oneDNN when training in float32 on enough rows."""
    if is_training_on_cpu(x) and not torch.is_autocast_enabled("cpu"):
        is_whole = type(weight) in (nn.Parameter, Tensor)
        if is_whole and x.numel() >= _MIN_ROWS * x.shape[-1] and onednn_is_better():
            return linear_in_few_shapes(x, weight)
    return F.linear(x, weight)


def linear_in_few_shapes(x: Tensor, weight: Tensor) -> Tensor:
    """Pad the rows to one of few sizes, multiply through oneDNN, and cut the padding off."""
    rows = x.flatten(0, -2)
    count = len(rows)
    spare = -len(rows) % ROW_MULTIPLE
    rows = _Product.apply(F.pad(rows, (0, 0, 0, spare)) if spare else rows, weight)
    return (rows[:count] if spare else rows).unflatten(0, x.shape[:-1])


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        with fastest_matmuls():
            return rows @ weight.T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        rows, weight = ctx.saved_tensors
        with fastest_matmuls():
            return gradient @ weight, gradient.T @ rows
