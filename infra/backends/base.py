"""The backend interface, which is also its plainest implementation: one torch device."""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from infra.errors import UserError

Box = tuple[slice, ...]
Tree = TypeVar("Tree")

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Backend:
    host = 0
    num_hosts = 1
    """Processes that take part. Host 0 speaks for them all."""
    num_replicas = 1
    """The ways that a batch is split."""
    fixed_shapes = False
    """Whether every new tensor shape costs a compilation."""

    def __init__(self, device: torch.device, precision: str) -> None:
        self.device = device
        self.dtype = _DTYPES[self._best_precision() if precision == "auto" else precision]

    @classmethod
    def on(cls, device: str, precision: str = "auto") -> Self:
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        if device == "cuda" and not torch.cuda.is_available():
            raise UserError("compute.device is cuda, but torch finds no GPU here. Set it to auto.")
        return cls(torch.device(device), precision)

    def _best_precision(self) -> str:
        if self.device.type != "cuda":
            return "fp32"
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"

    def prepare(self, model: nn.Module, blocks: Iterable[nn.Module], recompute: bool) -> None:
        """Give a model on the meta device its memory. `fill` then gives the weights values.

        With `recompute`, the activations inside `blocks` are computed again on the way back.
        """
        if recompute:
            for block in blocks:
                block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        model.to_empty(device=self.device)

    @torch.no_grad()
    def fill(self, tensor: Tensor, read: Callable[[Box], Tensor]) -> None:
        """Set a tensor's values, asking `read` only for the boxes that this host holds."""
        tensor.copy_(read(tuple(slice(0, size) for size in tensor.shape)))

    def parts(self, tensor: Tensor) -> list[tuple[Sequence[int], Tensor]]:
        """(offset, copy on the host) of each part of a tensor that is this host's to store."""
        return [([0] * tensor.ndim, tensor.detach().to("cpu", copy=True))]

    def own_rows(self, rows: range) -> range:
        """The rows of a batch that this host loads."""
        return rows

    def put(self, batch: Tree) -> Tree:
        """Move this host's rows of a batch, any nest of tensors, to the device."""
        if self.device.type == "cpu":
            return batch
        return tree_map_only(
            Tensor, lambda x: x.pin_memory().to(self.device, non_blocking=True), batch
        )

    def collect(self, rows: Tensor) -> Tensor:
        """A result for every row of a batch, from all hosts, on this host."""
        return rows.cpu()

    def sum_over_replicas(self, value: Tensor) -> Tensor:
        return value

    def agree(self, values: Sequence[float]) -> list[float]:
        """The largest of each value over the hosts, so that all take the same decision."""
        return list(values)

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def seed(self, seed: int) -> None:
        """Seed dropout and other noise made on the device."""
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def end_step(self) -> None:
        """Mark the end of a unit of work that a tracing compiler should run as one program."""
