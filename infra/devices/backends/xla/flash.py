"""The Pallas flash-attention kernel for TPUs. Without it, XLA builds every score matrix."""

import functools
import importlib.util
import logging
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch_xla import runtime

from infra.devices.backends.base import AttentionKernel

_log = logging.getLogger(__name__)

_BLOCK = 512
_LANES = 128


def is_available() -> bool:
    on_tpu = runtime.device_type() == "TPU"
    has_jax = bool(importlib.util.find_spec("jax"))
    if on_tpu and not has_jax:
        _log.warning("Attention is slow and large without jax. Install torch-xla[pallas].")
    return on_tpu and has_jax


def kernel(mesh: Any, spec: tuple[Any, ...], num_replicas: int) -> AttentionKernel:
    """Return the kernel for tensors that are split over `mesh` by `spec`."""
    from torch_xla.experimental.custom_kernel import FlashAttention, flash_attention

    # Each block must divide its dimension: of the length once padded, and of any microbatch.
    FlashAttention.DEFAULT_BLOCK_SIZES.update(block_b=1, block_q_dq=_BLOCK)
    on_mesh = functools.partial(flash_attention, partition_spec=spec, mesh=mesh)
    return functools.partial(_padded, on_mesh, num_replicas)


def _padded(
    attend: Callable[..., Tensor],
    num_replicas: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
) -> Tensor:
    """Add zeros until the mesh divides the rows, and the kernel the length and a wide head.

    They change nothing: causal attention never looks past the end of a sequence.
    """
    rows, _, length, head_dim = query.shape
    channels = -head_dim % _LANES if head_dim > _LANES else 0
    # `F.pad` takes a pair for each dimension, from the last to the first.
    padding = (0, channels, 0, -length % _BLOCK, 0, 0, 0, -rows % num_replicas)
    padded = (F.pad(each, padding) for each in (query, key, value))
    return attend(*padded, causal=True, sm_scale=scale)[:rows, :, :length, :head_dim]
