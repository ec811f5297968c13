"""Plain torch on many devices, a process for each: FSDP2 over DTensor's tensor parallelism."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)

from infra.devices.backends.base import Backend, device_type, mesh_for, whole
from infra.devices.backends.hosts import Group, Hosts, patience
from infra.devices.compute import ComputeConfig
from infra.devices.mesh import AXES, Box, Mesh, Spec, Split

_STYLES: dict[Split, Callable[[], ParallelStyle]] = {
    "outputs": ColwiseParallel,
    "inputs": RowwiseParallel,
    "table": functools.partial(RowwiseParallel, input_layouts=Replicate()),
    "logits": functools.partial(ColwiseParallel, output_layouts=Replicate()),
}


class FsdpBackend(Backend):
    def __init__(self, device: torch.device, precision: str, mesh: Mesh, hosts: Hosts) -> None:
        super().__init__(device, precision, mesh, hosts)
        self._root: Any = None
        self._reduces_once = True

    def use_mesh(self, mesh: Mesh) -> None:
        super().use_mesh(mesh)
        vars(self).pop("_devices", None)

    @functools.cached_property
    def _devices(self) -> DeviceMesh:
        return init_device_mesh(self.device.type, self.mesh.shape, mesh_dim_names=AXES)

    def prepare(self, model: Any, recompute: float) -> None:
        blocks = model.blocks()
        splits = model.splits()
        if splits and self.mesh.model > 1:
            plan = {name: _STYLES[split]() for name, split in splits.items()}
            parallelize_module(model, self._devices["model"], plan)
        self._wrap(blocks, recompute)
        replicas = self._devices[("data", "fsdp") if self.mesh.data > 1 else "fsdp"]
        gathered = torch.float32 if model.NEEDS_FLOAT32 else self.dtype
        policy = MixedPrecisionPolicy(gathered, torch.float32, cast_forward_inputs=False)
        options: dict[str, Any] = {"mp_policy": policy, "shard_placement_fn": self._placement}
        # The root reshards too, or a checkpoint after evaluation would see its weights whole.
        for unit in (*blocks, model):
            self._root = fully_shard(unit, mesh=replicas, reshard_after_forward=True, **options)
        num_trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
        self._reduces_once = self.mesh.reduces_once(num_trained, self.accelerator.memory_bytes)
        for name in model.METHODS:
            register_fsdp_forward_method(model, name)
        model.to_empty(device=self.device)

    def _placement(self, parameter: Tensor) -> Shard:
        """Shard the first dimension that the model axis has left, as `Mesh.spec` does."""
        return Shard(int(self.mesh.fsdp > 1 and self._spec(parameter)[0] == "model"))

    def _spec(self, tensor: Tensor) -> Spec:
        """Read from a tensor which axis of the mesh splits each of its dimensions."""
        axes: list[str | None] = [None] * tensor.ndim
        if isinstance(tensor, DTensor):
            names = tensor.device_mesh.mesh_dim_names or ()
            for axis, placement in zip(names, tensor.placements, strict=True):
                if getattr(self.mesh, axis) > 1 and isinstance(placement, Shard):
                    axes[placement.dim] = axis
        return tuple(axes)

    def boxes(self, tensor: Tensor) -> list[Box]:
        return [self.local(tensor)[1]]

    def local(self, tensor: Tensor) -> tuple[Tensor, Box]:
        if not isinstance(tensor, DTensor):
            return tensor, whole(tensor)
        box = self.mesh.box(tensor.shape, self._spec(tensor), self.hosts.index)
        with torch.no_grad():
            return tensor.to_local(), box

    def parts(self, tensor: Tensor) -> list[tuple[Sequence[int], Tensor]]:
        values, box = self.local(tensor)
        is_ours = self.mesh.holds_first_copy(self._spec(tensor), self.hosts.index)
        if not values.numel() or not is_ours:
            return []
        return [([side.start for side in box], values.detach().to("cpu", copy=True))]

    def sum_over_parts(self, value: Tensor, of: Tensor) -> Tensor:
        return _summed(value) / self.mesh.num_copies(self._spec(of))

    def join_parts(self, values: Tensor, of: Tensor) -> Tensor:
        assert isinstance(of, DTensor)
        layout: dict[str, Any] = {"shape": of.shape, "stride": of.stride()}
        return DTensor.from_local(values, of.device_mesh, of.placements, **layout).full_tensor()

    def seed(self, seed: int) -> None:
        # Devices that work on the same rows must draw the same noise, and others must not.
        replica = self.hosts.index // self.mesh.model
        super().seed((seed + replica * 0x9E3779B9) % 2**32)

    def map_shared(self, function: Callable[[Tensor], Tensor], stack: Tensor) -> Tensor:
        stack = stack.contiguous()
        shares = stack.tensor_split(min(len(stack), self.hosts.count))
        if self.hosts.index < len(shares):
            shares[self.hosts.index].copy_(function(shares[self.hosts.index]))
        for owner, share in enumerate(shares):
            dist.broadcast(share, owner)
        return stack

    def reduce_gradients(self, wanted: bool) -> None:
        self._root.set_requires_gradient_sync(wanted or not self._reduces_once)
        self._root.set_requires_all_reduce(wanted)

    def backward(self, loss: Tensor) -> None:
        (loss * self.num_replicas).backward()  # FSDP takes the mean over replicas.

    def norm(self, gradients: Sequence[Tensor]) -> Tensor:
        squares = [
            torch.linalg.vector_norm(self.local(each)[0]).square()
            / self.mesh.num_copies(self._spec(each))
            for each in gradients
        ]
        return _summed(torch.stack(squares).sum()).sqrt()

    def sum_over_replicas(self, value: Tensor) -> Tensor:
        return _summed(value) / self.mesh.model

    def collect(self, rows: Tensor) -> Tensor:
        rows = rows.contiguous()
        everyone = [torch.empty_like(rows) for _ in range(self.hosts.count)]
        dist.all_gather(everyone, rows)
        return torch.cat(everyone[:: self.mesh.model]).cpu()


def _summed(value: Tensor) -> Tensor:
    value = value.clone()
    dist.all_reduce(value)
    return value


def create(compute: ComputeConfig, precision: str, divisible: bool) -> Backend:
    device = torch.device(device_type(compute.device))
    if device.type == "mps":  # Processes cannot share out Apple's GPU.
        device = torch.device("cpu")
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    hosts = Group("nccl" if device.type == "cuda" else "gloo", patience(compute))
    return FsdpBackend(device, precision, mesh_for(compute, hosts.count, divisible), hosts)
