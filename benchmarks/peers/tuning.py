"""The setting that makes a peer's products quickest on this processor."""

import contextlib
from collections.abc import Iterator

import torch

from models.layers import CONVOLVES


@contextlib.contextmanager
def quickest_products() -> Iterator[None]:
    """Where we go round MKL, allowing bfloat16 does so too. Without AMX it stays float32."""
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16" if CONVOLVES else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before
