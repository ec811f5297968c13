"""What training a model takes, in memory and arithmetic, worked out from its shapes alone.

The figures for weights, gradients and the optimizer's state are exact. The rest is an estimate.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

from infra.devices.accelerators import Accelerator
from infra.devices.backends.base import num_recomputed
from infra.devices.compute import ComputeConfig
from infra.devices.mesh import Mesh
from infra.errors import UserError
from models.interfaces import Autoencoder, Generator, Trainable, count_parameters
from models.io.loading import create_autoencoder
from models.layers import quantized
from tasks.training.averaging import averaged_parameters
from tasks.training.config import TrainConfig
from tasks.training.optimizers import OPTIMIZERS, names_in_blocks
from tasks.training.sizing import inference

USABLE = 0.85
"""The share of a device's memory that is planned for. The rest is the runtime's and slack."""
_MOST_FOR_COPIES = 0.5
"""Weights are sharded by default only if a whole copy would take more of the memory than this."""
_FP32 = 4
_SHARES = [tenths / 10 for tenths in range(1, 11)]  # Of the blocks, for recomputing.


def usable(device_bytes: float) -> float:
    """Return the bytes of a device that are planned for. 0 bytes is unknown, and sets no limit."""
    return USABLE * (device_bytes or math.inf)


@dataclass(frozen=True)
class Memory:
    """Bytes on one device."""

    weights: int
    gradients: int
    optimizer: int
    working: int
    """Weights that are gathered or cast for use."""
    autoencoder: int
    """A generator's, if it stays loaded between previews."""
    per_sample: int
    """Activations."""

    def total(self, microbatch_size: int) -> int:
        fixed = self.weights + self.gradients + self.optimizer + self.working
        return fixed + self.autoencoder + microbatch_size * self.per_sample

    def largest_microbatch(self, rows: int, device_bytes: float) -> int:
        """Return the largest divisor of a device's `rows` that fits, or else 1."""
        sizes = (size for size in range(rows, 0, -1) if rows % size == 0)
        return next((size for size in sizes if self.total(size) <= USABLE * device_bytes), 1)


@dataclass(frozen=True)
class Layout:
    """How a model is trained on some devices, and what that takes on each."""

    mesh: Mesh
    microbatch_size: int
    memory: Memory
    preview: inference.Preview | None
    """A generator's. An autoencoder's own preview takes less than its step."""

    def fits(self, device_bytes: int) -> bool:
        """Whether there is room for a step, and for a preview that draws one image at a time."""
        least = self.preview.total(1) if self.preview else 0
        return max(least, self.memory.total(self.microbatch_size)) <= usable(device_bytes)


@dataclass(frozen=True)
class Cost:
    """A model, on any device, and the size of its samples."""

    model: Trainable
    text_length: float = 0
    """A caption's tokens, for a generator."""

    @property
    def num_parameters(self) -> int:
        return count_parameters([self.model])

    @property
    def num_trained(self) -> int:
        return sum(each.numel() for each in self.model.parameters() if each.requires_grad)

    @functools.cached_property
    def autoencoder(self) -> Autoencoder | None:
        """A generator's, on the meta device. Settings alone do not describe a published one."""
        if not isinstance(self.model, Generator):
            return None
        spec = self.model.spec.autoencoder
        is_unknown = spec.config.type.startswith("published") and not spec.base
        return None if is_unknown else create_autoencoder(spec)

    def least_lossy(
        self, config: TrainConfig, compute: ComputeConfig, mesh: Mesh, half: bool, device_bytes: int
    ) -> TrainConfig:
        """Settle `frozen_weights` and `activation_checkpointing`, with the first choice that fits.

        Recomputing costs only time, so it is tried before any fewer bits.
        """
        formats: list[Any] = [config.frozen_weights]
        if not self.model.CAN_BE_QUANTIZED:
            if config.frozen_weights in quantized.BITS:
                raise UserError("frozen_weights is for a pipeline of diffusers. Leave it out.")
            formats = ["full"]
        elif compute.uses_xla:
            if config.frozen_weights in quantized.BITS:
                raise UserError("XLA holds no weights in fp8 or nf4. Leave frozen_weights out.")
            formats = ["full"]
        elif config.frozen_weights == "auto":
            formats = ["full", *quantized.BITS] if self._quantizable else ["full"]
        for format in formats:
            for way in self._ways_to_recompute(config):
                chosen = replace(way, frozen_weights=format)
                if self.layout(chosen, compute, mesh, half, device_bytes).fits(device_bytes):
                    return chosen
        return chosen

    def _ways_to_recompute(self, config: TrainConfig) -> list[TrainConfig]:
        """List what `activation_checkpointing` allows, the quickest first."""
        if config.activation_checkpointing != "auto":
            return [config]
        shares = _SHARES if self.model.suits_partial_recomputing else [1.0]
        recomputing = replace(config, activation_checkpointing=True)
        keeping = replace(config, activation_checkpointing=False)
        return [keeping, *(replace(recomputing, recomputed_share=each) for each in shares)]

    @functools.cached_property
    def _quantizable(self) -> set[int]:
        """The ids of the weights that can be held in fewer bits."""
        return {id(layer.weight) for _, _, layer in quantized.quantizable(self.model.blocks())}

    def layout(
        self, config: TrainConfig, compute: ComputeConfig, mesh: Mesh, half: bool, device_bytes: int
    ) -> Layout:
        """Choose the fastest layout that fits and that the settings allow. 0 bytes is unknown."""
        xla = compute.uses_xla
        limit = device_bytes or math.inf
        # A TPU's links are fast enough to gather weights, and it updates whole ones slowly.
        if not (xla or compute.mesh.data or compute.mesh.fsdp):
            whole = self.memory(config, mesh.without_fsdp_axis(), half).total(1)
            mesh = mesh.without_fsdp_axis() if whole <= _MOST_FOR_COPIES * device_bytes else mesh
        memory = self.memory(config, mesh, half, xla)
        rows = config.batch_size // mesh.num_replicas
        size = min(rows, config.microbatch_size or memory.largest_microbatch(rows, limit))
        accumulates_whole = mesh.fsdp > 1 and mesh.reduces_once(self.num_trained, device_bytes)
        if size < rows and accumulates_whole and not xla:
            gradients = memory.gradients + _FP32 * self.num_trained // mesh.model
            memory = replace(memory, gradients=gradients)
            size = config.microbatch_size or memory.largest_microbatch(size, limit)
        return Layout(mesh, size, memory, self._preview(memory, mesh, half))

    def batches(
        self, layout: Layout, device: Accelerator, most_drawn: int, most_encoded: int
    ) -> tuple[dict[str, int], dict[str, int]]:
        """Return the samples that a device takes at once, and its peak in bytes, by activity."""
        room = usable(device.memory_bytes)
        sizes = {"step": layout.microbatch_size}
        peaks = {"step": layout.memory.total(layout.microbatch_size)}
        if layout.preview and self.autoencoder:
            sizes["preview"] = min(most_drawn, layout.preview.largest_batch(room))
            peaks["preview"] = layout.preview.total(sizes["preview"])
            fitting = inference.images_to_encode(self.autoencoder, device.name == "cpu", room)
            sizes["encode"] = min(most_encoded, fitting)
            peaks["encode"] = inference.encoding_bytes(self.autoencoder, sizes["encode"])
        return sizes, peaks

    def _preview(self, memory: Memory, mesh: Mesh, half: bool) -> inference.Preview | None:
        if not (self.autoencoder and isinstance(self.model, Generator)):
            return None
        per_image = self.model.bytes_to_draw(self.text_length, 2 if half else _FP32, mesh.model)
        return inference.Preview(
            held=memory.weights + memory.optimizer + inference.weight_bytes(self.autoencoder),
            working=memory.working,
            per_image=math.ceil(per_image),
            images_in_a_pass=max(map(self.model.images_in_a_pass, self.model.spec.grids)),
            decoding=inference.decoding_bytes(self.autoencoder),
        )

    def memory(self, config: TrainConfig, mesh: Mesh, half: bool, xla: bool = False) -> Memory:
        """Work out what one device holds.

        `half` is for 16-bit arithmetic. XLA leaves whole what does not split evenly.
        """
        model = self.model
        value_bytes = 2 if half else _FP32
        splits = model.splits()
        in_blocks = names_in_blocks(model)
        weight_bytes = 0
        num_gradients = 0
        num_in_state = 2  # The step count and the loss scale.
        num_cast = 0  # Values that are held in float32 and copied into 16 bits for use.
        averaged = {id(each) for each in averaged_parameters(model, config.ema_decay).values()}
        widened = 0  # The largest quantized weight, which is made whole while it is used.
        for name, parameter in model.named_parameters():
            if config.frozen_weights in quantized.BITS and id(parameter) in self._quantizable:
                # These become buffers, which every device holds whole.
                weight_bytes += quantized.num_bytes(parameter.numel(), config.frozen_weights)
                widened = max(widened, value_bytes * parameter.numel())
                continue
            spec = mesh.spec(parameter.ndim, splits.get(name.rpartition(".")[0]))
            spec = mesh.even(parameter.shape, spec) if xla else spec
            own = math.prod(side.stop for side in mesh.box(parameter.shape, spec, 0))
            is_cast = model.IS_PUBLISHED_IN_16_BITS and not parameter.requires_grad
            weight_bytes += own * (value_bytes if is_cast else _FP32)
            num_cast += 0 if is_cast else parameter.numel()
            if parameter.requires_grad:
                slots = OPTIMIZERS[config.optimizer].slots(parameter.shape, name in in_blocks)
                num_gradients += own
                num_in_state += sum(
                    own if shape is None else math.prod(shape) for _, shape in slots
                )
                num_in_state += own if id(parameter) in averaged else 0

        blocks = [0, *(count_parameters([block]) for block in model.blocks())]
        at_once = self.num_parameters - sum(blocks) + 2 * max(blocks)  # The next is prefetched.
        recomputed = config.activation_checkpointing
        working = 2 * _FP32 * at_once if mesh.fsdp > 1 else 0  # With their gradients.
        if half:
            working += value_bytes * (at_once if recomputed and mesh.size > 1 else num_cast)
        estimate = model.estimate(self.text_length, value_bytes, mesh.model)
        largest = max(estimate.block_insides, default=0)
        insides = estimate.block_insides
        count = num_recomputed(len(insides), config.recomputed_share if recomputed else 0)
        # The later blocks have let go of theirs by the time that an earlier one is recomputed.
        kept = sum(estimate.block_inputs[:count]) + max([sum(insides[count:]), *insides[:count]])
        loaded = None if model.CAN_BE_QUANTIZED else self.autoencoder
        return Memory(
            weights=weight_bytes,
            gradients=_FP32 * num_gradients,
            optimizer=_FP32 * num_in_state,
            working=working // mesh.model + widened,
            autoencoder=inference.weight_bytes(loaded) if loaded else 0,
            # The backward pass needs room for about one more block's worth.
            per_sample=round(kept + largest + estimate.rest),
        )


def savings_in_words(config: TrainConfig) -> str:
    """Say what `Cost.least_lossy` chose."""
    bits = "at full precision" if config.frozen_weights == "full" else f"in {config.frozen_weights}"
    activations = "recomputed" if config.activation_checkpointing else "kept"
    if config.activation_checkpointing and config.recomputed_share < 1:
        activations += f" in {config.recomputed_share:.0%} of the blocks"
    return f"Frozen weights are held {bits}, and activations are {activations}."
