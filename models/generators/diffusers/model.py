"""A pipeline's denoiser as one of Tessera's generators. The network is the library's own."""

import functools
import math
import re
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from ...errors import ModelError
from ...examples import STATES, Example, Shape, noise_source, stack_latents
from ...interfaces import Estimate, Generator, Runtime
from ...io.published import import_library, quiet
from ...layers.onednn import fastest_matmuls
from ...spec import ModelSpec, Reference
from .kernels import attend_in_tiles
from .sampling import PipelineSampler
from .traits import PipelineTraits, Prompts

_PIXELS_IN_A_PASS = 2**21  # These keep a GPU busy, and a larger batch might not fit.


class Batch(NamedTuple):
    prompts: Prompts
    noisy: Tensor  # [batch, channels, rows, columns]
    times: Tensor  # [batch]
    target: Tensor  # The shape of `noisy`
    weights: Tensor  # [batch, 1, rows, columns]


class Denoiser(Generator):
    """Its tensors have the names that they have in the published files, after `model.`."""

    METHODS = ("predict",)
    IS_PUBLISHED_IN_16_BITS = True
    CAN_BE_QUANTIZED = True

    def __init__(self, spec: ModelSpec, family: PipelineTraits) -> None:
        super().__init__(spec)
        self.family = family
        # Much of what a U-Net keeps lies between its blocks, so only their sum is estimated well.
        self.suits_partial_recomputing = family.components["denoiser"] == "transformer"
        self._base = cast(Reference, spec.base)
        with quiet(import_library("diffusers")):
            self.model = library_class(family.architecture).from_config(self._base["config"])
        with torch.device("cpu"):
            family.mend_after_building(self.model)
        for block in self.blocks():
            attend_in_tiles(block)

    def blocks(self) -> list[nn.Module]:
        return list(self._named_blocks().values())

    def layers_to_adapt(self) -> list[str]:
        pattern = re.compile(rf".*\.{self.family.lora_targets}")
        linear = (name for name, each in self.named_modules() if isinstance(each, nn.Linear))
        return list(filter(pattern.fullmatch, linear))

    def estimate(
        self, text_length: float = 0, value_bytes: int = 4, tensor_parallel_size: int = 1
    ) -> Estimate:
        family = self.family
        grid = max(self.spec.grids, key=math.prod)
        most_states, text_width = cast(Reference, self.spec.text_encoder)["shape"]
        text_length = most_states if family.pads_prompts else min(text_length, most_states)
        is_frozen = bool(self.spec.lora or self.spec.has_base_weights)
        flops = 0.0
        inputs: list[float] = []
        insides = []
        for name, block in self._named_blocks().items():
            # A backend may have given the block a subclass of its own.
            (cost,) = (each for kind, each in family.block_costs.items() if _is_a(block, kind))
            tokens, width = family.block_shape(self.model, name, grid, text_length)
            # A frozen weight saves one of its three products.
            flops += (4 if is_frozen else 6) * cost.weights_used * tokens * width**2
            if any("attn" in part or "attention" in part for part, _ in block.named_children()):
                flops += 12 * tokens**2 * width
            inputs.append(value_bytes * tokens * width)
            # The input of each layer that is trained is kept too.
            kept = cost.values_kept + (0 if is_frozen else cost.weights_used)
            insides.append(kept * inputs[-1])
        rest = 2 * 4 * text_length * text_width + 8 * max(inputs)
        return Estimate(family.num_tokens(grid) + text_length, flops, inputs, insides, rest)

    def bytes_to_draw(
        self, text_length: float, value_bytes: int, tensor_parallel_size: int
    ) -> float:
        """Its guidance takes a second pass, and not a second row."""
        return super().bytes_to_draw(text_length, value_bytes, tensor_parallel_size) / 2

    def images_in_a_pass(self, grid: Shape) -> int:
        return max(1, _PIXELS_IN_A_PASS // (math.prod(grid) * self.spec.latents.reduction**2))

    def scheduler(self) -> Any:
        """Make the pipeline's own scheduler. It has state, so each drawing needs a new one."""
        config = self._base["scheduler"]
        with quiet(import_library("diffusers")):
            return library_class(config["_class_name"]).from_config(config)

    def prompts(self, examples: Sequence[Example]) -> Prompts:
        states = [_as_floats(each.text.arrays[STATES]) for each in examples]
        lengths = tuple(map(len, states))
        mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        frames = torch.tensor([self._frame(each) for each in examples], dtype=torch.float32)
        padded = nn.utils.rnn.pad_sequence(states, batch_first=True)
        return Prompts(padded, lengths, None if len(set(lengths)) == 1 else mask, frames)

    def inputs(self, examples: Sequence[Example], text_length: int | None) -> tuple[Batch]:
        """Give each example its noise and a noise level, both from its own key.

        Held-out examples ignore `noise_shift`, so that the losses of any two models can be paired.
        """
        latents = stack_latents(examples)
        clean = torch.from_numpy(self.spec.latents.to_floats(latents)).movedim(-1, 1)
        noise = np.empty(clean.shape, np.float32)
        levels = np.empty(len(clean), np.float32)
        own_shift = self.family.noise_shift(self._base)
        for row, example in enumerate(examples):
            rng = noise_source(example, latents[row])
            shift = (example.noise_key and self.spec.config.noise_shift) or own_shift
            level = example.level.quantile if example.level else rng.random()
            levels[row] = shift * level / (1 + (shift - 1) * level)
            rng.standard_normal(dtype=np.float32, out=noise[row])
        drawn = torch.from_numpy(noise), torch.from_numpy(levels)
        diffused = self.family.diffuse(self._training_scheduler, clean.contiguous(), *drawn)
        weights = torch.ones_like(clean[:, :1])
        for row, example in enumerate(examples):
            if example.loss_weights is not None:
                weights[row] = torch.from_numpy(example.loss_weights)
        return (Batch(self.prompts(examples), *diffused, weights),)

    def sampler(self, runtime: Runtime) -> PipelineSampler:
        return PipelineSampler(self, runtime)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return each example's mean squared error."""
        predicted = self.family.predict(self.model, batch.noisy, batch.times, batch.prompts)
        loss = (batch.weights * (predicted.float() - batch.target).square()).mean((1, 2, 3))
        return {"loss": loss, "image_loss": loss, "text_loss": torch.zeros_like(loss)}

    def predict(self, noisy: Tensor, times: Tensor, prompts: Prompts) -> Tensor:
        with fastest_matmuls() if noisy.is_cpu else nullcontext():
            return self.family.predict(self.model, noisy, times, prompts).float()

    @functools.cached_property
    def _training_scheduler(self) -> Any:
        return self.family.training_scheduler(self.scheduler())

    def _named_blocks(self) -> dict[str, nn.Module]:
        kinds = self.family.block_costs
        modules = self.model.named_modules()
        return {name: each for name, each in modules if any(_is_a(each, kind) for kind in kinds)}

    def _frame(self, example: Example) -> list[int]:
        """Say how an image was fitted. The corner is that of the crop, once it had been scaled."""
        size = np.array(self.spec.grid_of(example)) * self.spec.latents.reduction
        original = np.array(example.original_size or size)
        corner = (original * max(size / original) - size) / 2
        if self.spec.autoencoder.image.get("fit") == "pad":
            corner *= 0
        return [*original, *corner.round().astype(int), *size]


def library_class(name: str) -> Any:
    """Find a class of `diffusers`. Older releases lack those of the newer models."""
    if not (found := getattr(import_library("diffusers"), name, None)):
        raise ModelError(f"This model needs {name}. Upgrade diffusers to open it.")
    return found


def _as_floats(states: np.ndarray) -> Tensor:
    """Stored states are bfloat16, which NumPy holds as int16."""
    tensor = torch.tensor(states)
    return tensor.view(torch.bfloat16).float() if tensor.dtype == torch.int16 else tensor


def _is_a(module: nn.Module, class_name: str) -> bool:
    return any(each.__name__ == class_name for each in type(module).__mro__)
