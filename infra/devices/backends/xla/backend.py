"""The XLA backend, which lays tensors out on the mesh and moves them there and back."""

import functools
import importlib
import inspect
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch_xla
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary
from torch_xla import runtime
from torch_xla.distributed import spmd
from torch_xla.utils.checkpoint import checkpoint

from infra import storage
from infra.devices import accelerators
from infra.devices.accelerators import Accelerator
from infra.devices.backends.base import Backend, Tree, mesh_for, num_recomputed
from infra.devices.backends.hosts import Group, Hosts, launched_hosts, patience
from infra.devices.backends.xla import flash
from infra.devices.backends.xla.compilation_cache import CompilationCache
from infra.devices.backends.xla.noise import HashedNoise
from infra.devices.backends.xla.replay import Replay
from infra.devices.compute import ComputeConfig
from infra.devices.mesh import AXES, Box, Mesh, Spec
from infra.errors import UserError

_native = torch_xla._XLAC  # Only this can make a tensor from shards without making it whole.

_BATCH = ("data", "fsdp")


class XlaBackend(Backend):
    fixed_shapes = True
    has_fused_optimizer = False

    def __init__(
        self, precision: str, mesh: Mesh, hosts: Hosts, named: Accelerator | None = None
    ) -> None:
        if precision == "fp16":
            raise UserError("XLA does not train in fp16. Set the precision to bf16 or auto.")
        self._on_tpu = runtime.device_type() == "TPU"
        self._named = named
        super().__init__(torch_xla.device(), precision, mesh, hosts)
        # Host by host, whatever the chips' own numbers, so that a host's rows are consecutive.
        self._device_names = _native._xla_get_runtime_devices()
        numbers = hosts.gather([int(name.rpartition(":")[2]) for name in self._device_names])
        self._devices = spmd.Mesh([n for host in numbers for n in host], mesh.shape, AXES)
        self._specs: Any = WeakIdKeyDictionary()
        self._parameters: list[Tensor] = []
        self.seed(0)
        self._cache: CompilationCache | None = None
        if flash.is_available():
            spec = (_BATCH, "model", None, None)
            self.attention_kernel = flash.kernel(self._devices, spec, self.num_replicas)

    def keep_programs_in(self, url: str) -> None:
        if not _native._xla_computation_cache_is_initialized():
            self._cache = CompilationCache(storage.join(url, f"host-{self.hosts.index}"))

    def _best_precision(self) -> str:
        return "bf16" if self._on_tpu else "fp32"

    @functools.cached_property
    def accelerator(self) -> Accelerator:
        if not self._on_tpu:
            return super().accelerator
        tpu = importlib.import_module("torch_xla._internal.tpu")
        known = self._named or accelerators.find(tpu.get_tpu_env()["ACCELERATOR_TYPE"])
        return known or Accelerator("tpu", 0, 0.0, self.mesh.size)

    def prepare(self, model: Any, recompute: float) -> None:
        blocks = model.blocks()
        splits = model.splits()
        for prefix, module in model.named_modules():
            split = splits.get(prefix)
            own = list(module.named_parameters(recurse=False))
            for name, meta in own:
                spec = self.mesh.even(meta.shape, self.mesh.spec(meta.ndim, split))
                parameter = nn.Parameter(self._allocate(meta, spec), meta.requires_grad)
                self._specs[parameter] = spec
                module.register_parameter(name, parameter)
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, self._replicate(torch.zeros_like(buffer, device="cpu")))
            # Left alone, the compiler may split activations as the weights are, not by rows.
            if self.mesh.size > 1 and (own or module in blocks):
                last = "model" if split in ("outputs", "logits") else None
                module.register_forward_hook(functools.partial(self._split_by_rows, last))
        self._parameters = list(model.parameters())
        for block in blocks[: num_recomputed(len(blocks), recompute)]:
            block.forward = functools.partial(_recomputed, block.forward)

    def _split_by_rows(self, last: str | None, module: nn.Module, _: Any, outputs: Tree) -> Tree:
        """Split a layer's outputs by rows, and their last dimension along the axis `last`."""

        def split(x: Tensor) -> Tensor:
            first = None if len(x) % self.num_replicas else _BATCH
            spec = (first, *[None] * (x.ndim - 2), last)
            return _Constrain.apply(x, self._devices.get_op_sharding(spec))

        return tree_map_only(Tensor, split, outputs)

    def _allocate(self, like: Tensor, spec: Spec) -> Tensor:
        sides = [side.stop for side in self.mesh.box(like.shape, spec, 0)]
        part = torch.zeros(sides, dtype=like.dtype)
        return self._assemble([part] * len(self._own_devices), like.shape, spec)

    def _assemble(self, parts: list[Tensor], shape: Sequence[int], spec: tuple[Any, ...]) -> Tensor:
        """Make a tensor of the whole mesh from a part for each of this host's devices."""
        sharding = self._devices.get_op_sharding(spec if any(spec) else ())
        return _native._global_tensor_from_cpu_shards(parts, sharding, list(shape))

    def _replicate(self, x: Tensor) -> Tensor:
        return self._assemble([x.contiguous()] * len(self._own_devices), x.shape, ())

    def zeros(self, shape: Sequence[int]) -> Tensor:
        return self._replicate(torch.zeros(shape))

    def zeros_like(self, parameter: Tensor) -> Tensor:
        tensor = self._allocate(parameter, self._spec(parameter))
        self._specs[tensor] = self._spec(parameter)
        return tensor

    def _spec(self, tensor: Tensor) -> Spec:
        return self._specs.get(tensor, (None,) * tensor.ndim)

    def boxes(self, tensor: Tensor) -> list[Box]:
        return [self.mesh.box(tensor.shape, self._spec(tensor), n) for n in self._own_devices]

    @torch.no_grad()
    def fill(self, tensor: Tensor, read: Callable[[Box], Tensor]) -> None:
        parts = [read(box).to(tensor.dtype).contiguous() for box in self.boxes(tensor)]
        if any(self._spec(tensor)):
            _native._load_local_shards(tensor, parts, self._device_names)
        else:
            tensor.copy_(self._assemble(parts, tensor.shape, ()))
        self.active_at = time.monotonic()

    def swap(self, first: Tensor, second: Tensor) -> None:
        """Exchange their buffers, which takes no program."""
        first.data, second.data = second.data, first.data

    def parts(self, tensor: Tensor) -> list[tuple[Sequence[int], Tensor]]:
        if not any(self._spec(tensor)):
            copy = self.fetch(tensor.detach())  # By every host, since it may take a collective.
            return [([0] * tensor.ndim, copy)] if self.hosts.index == 0 else []
        parts: list[tuple[Sequence[int], Tensor]] = []
        for shard in spmd.XLAShardedTensor(tensor).local_shards:
            if shard.replica_id == 0:
                # `unpadded_data` indexes by a list, which torch has deprecated.
                unpadded = tuple(slice(side.stop - side.start) for side in shard.indices)
                parts.append(([side.start for side in shard.indices], shard.data[unpadded]))
        return parts

    def put(self, batch: Tree) -> Tree:
        return tree_map_only(Tensor, self._put, batch)

    def _put(self, x: Tensor) -> Tensor:
        """Split rows over the replicas, or copy a scalar. `to` would compile a 0 or a 1 in."""
        if x.ndim == 0 or self.num_replicas == 1:
            return self._replicate(x)
        replicas = [device // self.mesh.model for device in self._own_devices]
        rows = x.contiguous().chunk(len(set(replicas)))
        parts = [rows[replica - replicas[0]] for replica in replicas]
        shape = (len(rows[0]) * self.num_replicas, *x.shape[1:])
        return self._assemble(parts, shape, (_BATCH, *[None] * (x.ndim - 1)))

    def scalar(self, value: float) -> Tensor:
        return self._put(torch.tensor(value, dtype=torch.float32))

    def fetch(self, tensor: Tensor) -> Tensor:
        # `cpu` on a split tensor compiles a program to join it, anew each time.
        if _native._get_xla_sharding_spec(tensor).startswith("{devices"):
            tensor = _Constrain.apply(tensor, self._devices.get_op_sharding(()))
        return tensor.cpu()

    def seed(self, seed: int) -> None:
        self._noise_key = self._put(torch.tensor(seed - 2**31, dtype=torch.int32))

    def _with_noise(self, step: Callable[..., Tree]) -> Callable[..., Tree]:
        def traced(*inputs: Any) -> Tree:
            with HashedNoise(self._noise_key):
                return step(*inputs)

        return traced

    def program(self, step: Callable[..., Tree], state: Sequence[Tensor]) -> Callable[..., Tree]:
        replay = Replay(self._with_noise(step), lambda: [self._noise_key, *state])

        def run(*inputs: Any) -> Tree:
            results = replay(*inputs)
            self._note_progress()
            return results

        return run

    def backward(self, loss: Tensor) -> None:
        loss.backward()
        for parameter in self._parameters:
            if parameter.grad is not None and any(spec := self._spec(parameter)):
                sharding = self._devices.get_op_sharding(spec)
                _native._xla_annotate_custom_sharding(parameter.grad, sharding)

    def norm(self, gradients: Sequence[Tensor]) -> Tensor:
        return torch.stack([each.square().sum() for each in gradients]).sum().sqrt()

    def end_step(self) -> None:
        torch_xla.sync()
        self._note_progress()

    def _note_progress(self) -> None:
        self.active_at = time.monotonic()
        if self._cache:
            self._cache.store_new()


def _recomputed(forward: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
    """Call a block's `forward`, and recompute its activations in the backward pass."""
    if not torch.is_grad_enabled():
        return forward(*inputs, **named)
    # torch-xla passes arguments only by position.
    bound = inspect.signature(forward).bind(*inputs, **named)
    bound.apply_defaults()
    x, *others = bound.args
    # Given a method of the block, torch-xla keeps the compiler from holding on to its gathered
    # weights. It gives them no gradient unless an input wants one.
    x = x if x.requires_grad else x.detach().requires_grad_()
    return checkpoint(forward, x, *others)


class _Constrain(torch.autograd.Function):
    """Tells the compiler how a tensor, and its gradient, are split."""

    @staticmethod
    def forward(context: Any, x: Tensor, sharding: Any) -> Tensor:
        context.sharding = sharding
        x = x.clone()
        _native._xla_annotate_custom_sharding(x, sharding)
        return x

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Constrain.forward(context, gradient, context.sharding), None


def connect(compute: ComputeConfig) -> tuple[Hosts, int]:
    """Start the runtime, and return the hosts and the number of devices that they have in all."""
    os.environ.setdefault("CPU_NUM_DEVICES", str(compute.mesh.min_devices))
    if not runtime.is_spmd():
        runtime.use_spmd()
    if runtime.process_count() < launched_hosts():
        raise UserError(
            f"{launched_hosts()} processes were started, but XLA sees {runtime.process_count()}. "
            "Run one on each host of a TPU slice, or set compute.device to cpu or cuda."
        )
    hosts = Hosts()
    if runtime.process_count() > 1:
        importlib.import_module("torch_xla.distributed.xla_backend")  # Registers xla://.
        hosts = Group("gloo", patience(compute), "env://" if launched_hosts() > 1 else "xla://")
    return hosts, runtime.global_runtime_device_count()


def create(compute: ComputeConfig, precision: str, divisible: bool) -> Backend:
    hosts, num_devices = connect(compute)
    mesh = mesh_for(compute, num_devices, divisible)
    return XlaBackend(precision, mesh, hosts, compute.named_accelerator)
