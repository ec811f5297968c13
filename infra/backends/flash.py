"""The Pallas flash-attention kernel for TPUs. Without it, XLA builds every score matrix."""

import functools
import importlib
import importlib.util
import logging
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from infra.backends.base import AttentionKernel

_log = logging.getLogger(__name__)

_BLOCK = 512


def flash_kernel(mesh: Any, spec: tuple[Any, ...]) -> AttentionKernel | None:
    """The kernel for tensors that are split over `mesh` by `spec`, if it can be had."""
    if importlib.util.find_spec("jax") is None:
        _log.warning("Attention is slow and large without jax. Install torch-xla[pallas].")
        return None
    kernels = importlib.import_module("torch_xla.experimental.custom_kernel")
    # Each block must divide its dimension: of the length once padded, and of any microbatch.
    kernels.FlashAttention.DEFAULT_BLOCK_SIZES.update(block_b=1, block_q_dq=_BLOCK)
    kernel = functools.partial(kernels.flash_attention, partition_spec=spec, mesh=mesh)
    return functools.partial(in_whole_blocks, kernel)


def in_whole_blocks(
    kernel: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, scale: float
) -> Tensor:
    """Pad the sequence at its end, where causal attention never looks."""
    length = query.shape[2]
    padded = (F.pad(each, (0, 0, 0, -length % _BLOCK)) for each in (query, key, value))
    return kernel(*padded, causal=True, sm_scale=scale)[:, :, :length]
