"""The backend interface, which is also its plainest implementation: one torch device."""

import dataclasses
import functools
import logging
import math
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from infra.devices.accelerators import Accelerator, cpu, describe_devices, recognise_gpu
from infra.devices.backends.hosts import Hosts
from infra.devices.compute import ComputeConfig, local_memory_bytes
from infra.devices.local_gpus import has_apple_gpu
from infra.devices.mesh import Box, Mesh
from infra.errors import UserError

_log = logging.getLogger(__name__)

Tree = TypeVar("Tree")
AttentionKernel = Callable[[Tensor, Tensor, Tensor, float], Tensor]
"""Causal attention of [batch, heads, length, head_dim] queries, keys and values, at a scale."""

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_CODES = (torch.float8_e4m3fn, torch.uint8)  # The types of quantized weights.
# It has no float8, and for nf4 bitsandbytes would fetch a kernel from the Hub.
NO_QUANTIZING_ON_MPS = (
    "Apple's GPU (mps) cannot hold frozen weights in fp8 or nf4. If you set frozen_weights, leave "
    "it out. If the model does not fit without them, use a smaller model or data.image_size, or an "
    "NVIDIA GPU."
)


class Backend:
    """Places a model, runs its steps and brings results back. Subclasses add many devices."""

    fixed_shapes = False
    """Whether every new tensor shape costs a compilation."""
    has_fused_optimizer = True
    compiles = False
    """Whether blocks are to be trained through `torch.compile`."""
    attention_kernel: AttentionKernel | None = None
    """What to use where torch's own attention is not the fastest."""
    limits_folder: str | None = None
    """Where to remember the batch sizes that fitted after memory ran out."""
    most_drawn = sys.maxsize
    """How many images the model that it holds is estimated to have room to draw at once."""

    def __init__(
        self,
        device: torch.device,
        precision: str,
        mesh: Mesh | None = None,
        hosts: Hosts | None = None,
    ) -> None:
        self.device = device
        self.mesh = mesh or Mesh()
        self.hosts = hosts or Hosts()
        if device.type == "mps":  # Skipping a step relies on arguments that CUDA's kernel honours.
            self.has_fused_optimizer = False
        if precision == "fast":
            precision = "bf16" if device.type == "cpu" and cpu_has_bfloat16() else "auto"
        self.dtype = DTYPES[self._best_precision() if precision == "auto" else precision]
        self.num_replicas = self.mesh.num_replicas
        per_host = self.mesh.size // self.hosts.count
        self._own_devices = range(self.hosts.index * per_host, (self.hosts.index + 1) * per_host)
        self.active_at = time.monotonic()
        """When it last got something done."""

    @staticmethod
    def on(device: str, precision: str = "auto") -> "Backend":
        """Return a backend for one device, in this process alone."""
        return Backend(torch.device(device_type(device)), precision)

    def _best_precision(self) -> str:
        if self.device.type == "mps":
            return "bf16"
        if self.device.type != "cuda":
            return "fp32"
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"

    @functools.cached_property
    def accelerator(self) -> Accelerator:
        """Describe one of the devices. A figure that is not known is 0."""
        if self.device.type == "cuda":
            gpu = torch.cuda.get_device_properties(self.device)
            known = recognise_gpu(gpu.name, gpu.total_memory)
            return dataclasses.replace(known, has_bfloat16=self._best_precision() == "bf16")
        if self.device.type == "mps":  # It may use this much of the memory that it shares.
            return Accelerator("Apple GPU", torch.mps.recommended_max_memory(), 0.0)
        return cpu(local_memory_bytes(), self.mesh.size)

    def describe(self) -> str:
        """Say on which devices and in which precision it computes."""
        device = self.accelerator
        devices = describe_devices(device.name, self.mesh.size)
        if device.is_tpu:
            devices = f"a {device.name} slice"
        elif self.device.type == "xla":
            devices += " through XLA"
        precision = next(name for name, dtype in DTYPES.items() if dtype == self.dtype)
        return f"on {devices}, in {precision}"

    @functools.cached_property
    def can_compile(self) -> bool:
        """Whether this is a GPU on which `torch.compile` works. On a CPU it seldom pays."""
        if self.device.type != "cuda":
            return False
        try:
            torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=self.device))
        except RuntimeError as error:  # No Triton, C compiler or Python headers, or too old a GPU.
            _log.warning("Training will be slower without torch.compile: %s", error)
            return False
        return True

    def use_mesh(self, mesh: Mesh) -> None:
        """Arrange the same devices in another way, for the models that are prepared after this."""
        self.mesh = mesh

    # Weights and the optimizer's state

    def prepare(self, model: Any, recompute: float) -> None:
        """Give a `Trainable` on the meta device its memory. `fill` then gives the weights values.

        `recompute` is the share of its blocks whose insides are recomputed in the backward pass.
        """
        if self.device.type == "mps" and any(each.dtype in _CODES for each in model.buffers()):
            raise UserError(NO_QUANTIZING_ON_MPS)
        self._wrap(model.blocks(), recompute)
        # `to_empty` does the same, but it imports sympy, which is slow.
        model._apply(
            lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device)
        )

    def _wrap(self, blocks: Sequence[nn.Module], recompute: float) -> None:
        for block in blocks[: num_recomputed(len(blocks), recompute)]:
            block.forward = functools.partial(_recomputed, block.forward)
        for block in blocks if self.compiles else ():
            block.forward = _compiled_for_training(block.forward)

    def zeros(self, shape: Sequence[int]) -> Tensor:
        """Return zeros that every device holds whole."""
        return torch.zeros(shape, device=self.device)

    def zeros_like(self, parameter: Tensor) -> Tensor:
        """Return zeros that are split as `parameter` is."""
        return torch.zeros_like(parameter)

    def boxes(self, tensor: Tensor) -> list[Box]:
        """Return the parts of a tensor that this host's devices hold."""
        return [whole(tensor)]

    @torch.no_grad()
    def fill(self, tensor: Tensor, read: Callable[[Box], Tensor]) -> None:
        """Set a tensor's values, asking `read` only for the boxes that this host holds."""
        values, box = self.local(tensor)
        values.copy_(read(box))
        self.active_at = time.monotonic()

    @torch.no_grad()
    def swap(self, first: Tensor, second: Tensor) -> None:
        """Exchange the values of two tensors that are split alike."""
        ours = self.local(first)[0]
        theirs = self.local(second)[0]
        kept = ours.clone()
        ours.copy_(theirs)
        theirs.copy_(kept)

    def parts(self, tensor: Tensor) -> list[tuple[Sequence[int], Tensor]]:
        """Copy to the host the parts of a tensor that it has to store, each with its offset."""
        return [([0] * tensor.ndim, tensor.detach().to("cpu", copy=True))]

    def local(self, tensor: Tensor) -> tuple[Tensor, Box]:
        """Return the part of a tensor that this process computes on, and where that part lies."""
        return tensor, whole(tensor)

    def sum_over_parts(self, value: Tensor, of: Tensor) -> Tensor:
        """Add up what each process computed from its `local` part of the tensor `of`."""
        return value

    def join_parts(self, values: Tensor, of: Tensor) -> Tensor:
        """Gather values that are split as the tensor `of` is, from each process's `local` part."""
        return values

    def map_shared(self, function: Callable[[Tensor], Tensor], stack: Tensor) -> Tensor:
        """Apply `function` to a stack that every process has. They may share its items out."""
        return function(stack)

    # A step

    def own_rows(self, rows: range) -> range:
        """Return the rows of a batch that this host loads."""
        return self.mesh.own_rows(rows, self._own_devices)

    def put(self, batch: Tree) -> Tree:
        """Move this host's rows of a batch, any nest of tensors, to the device."""
        if self.device.type == "cpu":
            return batch
        if self.device.type == "mps":  # It shares the host's memory, so nothing needs pinning.
            return tree_map_only(Tensor, lambda x: x.to(self.device), batch)
        return tree_map_only(
            Tensor, lambda x: x.pin_memory().to(self.device, non_blocking=True), batch
        )

    def autocast(self) -> AbstractContextManager[Any]:
        if self.dtype == torch.float32:
            return nullcontext()
        # The cache would end up with a copy of every weight, which a mesh is there to avoid.
        cache = self.mesh.size == 1 and not self.fixed_shapes
        return torch.autocast(self.device.type, self.dtype, cache_enabled=cache)

    def scalar(self, value: float) -> Tensor | float:
        """Put a number that changes from step to step in a form that is not compiled in."""
        return value

    def seed(self, seed: int) -> None:
        """Seed the noise that is made on the device, such as a Gumbel VAE's."""
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        elif self.device.type == "mps":
            torch.mps.manual_seed(seed)

    def program(self, step: Callable[..., Tree], state: Sequence[Tensor]) -> Callable[..., Tree]:
        """Make `step` a unit of work that a compiler may trace once and replay.

        It must read no tensors but its arguments and `state`, and change none but those of `state`.
        """

        def run(*inputs: Any) -> Tree:
            results = step(*inputs)
            self.end_step()
            return results

        return run

    def keep_programs_in(self, url: str) -> None:
        """Store what is compiled at `url`, and use what is there. Call this before any work."""

    def reduce_gradients(self, wanted: bool) -> None:
        """Say whether the gradients are needed after the next `backward`, or only added to."""

    def backward(self, loss: Tensor) -> None:
        """Add to the gradients those of `loss`, summed over the replicas."""
        loss.backward()

    def norm(self, gradients: Sequence[Tensor]) -> Tensor:
        return torch.nn.utils.get_total_norm(gradients)

    def sum_over_replicas(self, value: Tensor) -> Tensor:
        return value

    def end_step(self) -> None:
        """Mark the end of a unit of work that a tracing compiler should run as one program."""
        self.active_at = time.monotonic()

    # To the host. Every host must make the same calls.

    def fetch(self, tensor: Tensor) -> Tensor:
        """Bring a tensor that all hosts computed alike to this host."""
        return tensor.cpu()

    def collect(self, rows: Tensor) -> Tensor:
        """Bring all hosts' results for the rows of a batch to this host."""
        return self.fetch(rows)


def cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def whole(tensor: Tensor) -> Box:
    return tuple(slice(0, size) for size in tensor.shape)


def num_recomputed(num_blocks: int, share: float) -> int:
    """Count the blocks that are recomputed, which are the first ones."""
    return math.ceil(share * num_blocks)


def _recomputed(forward: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
    """Recompute only for training. `checkpoint` reads the RNG, which a CUDA graph forbids."""
    if not torch.is_grad_enabled():
        return forward(*inputs, **named)
    return checkpoint(forward, *inputs, use_reentrant=False, **named)


def _compiled_for_training(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Compile only for training. Evaluation and previews are too short and varied to repay it."""
    # Importing torch_xla, as diffusers and peft do if it is installed, reverses these two defaults.
    # Each length of caption would then be compiled anew, until the compiler gives up.
    defaults = torch._dynamo.config.patch(automatic_dynamic_shapes=True, specialize_float=False)
    compiled = defaults(torch.compile(forward))

    def call(*inputs: Any, **named: Any) -> Any:
        return (compiled if torch.is_grad_enabled() else forward)(*inputs, **named)

    return call


def device_type(device: str) -> str:
    if device not in ("auto", "cuda", "mps"):
        return device
    found = "cuda" if torch.cuda.is_available() else "mps" if has_apple_gpu() else "cpu"
    if device not in ("auto", found):
        raise UserError(f"compute.device is {device}, but torch finds no GPU here. Set it to auto.")
    return found


def mesh_for(compute: ComputeConfig, num_devices: int, divisible: bool) -> Mesh:
    """Arrange the devices. A model whose layers are not `divisible` gets no model axis."""
    mesh = compute.mesh.on(num_devices)
    return mesh if divisible else mesh.without_model_axis()


def create(compute: ComputeConfig, precision: str, divisible: bool) -> Backend:
    compute.mesh.on(1)  # This raises if the mesh asks for more devices.
    return Backend.on(compute.device, precision)
