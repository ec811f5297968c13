"""What each pipeline's family has to say, and the answers that most of them share.

Like any family, it imports torch only where it computes. Latents here have their channels first,
and a time is what the pipeline's scheduler calls a timestep, from 1000 for pure noise down to 0.
"""

from __future__ import annotations

import math
import re
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...config import GeneratorConfig
from ...examples import Shape
from ...family import PublishedFamily
from ...spec import Reference

if TYPE_CHECKING:
    from torch import Tensor

NUM_TIMES = 1000
_DISTILLED_NAME = re.compile(r"(?i)(?<!de-)(?<!de)(turbo|lightning|distill)")


@dataclass(frozen=True)
class PipelineConfig(GeneratorConfig):
    """The architecture is that of the published model, whatever is set."""

    noise_shift: float | None = field(default=None, metadata={"gt": 0})
    """Train on uniform noise levels that are shifted by this. More favours layout over detail. By
    default it is the base's own, which is 6 for Z-Image and 1 for the others."""
    allow_distilled: bool = False
    """Tune a base that looks distilled for few steps, though that usually undoes the distilling."""


class Prompts(NamedTuple):
    states: Tensor  # [batch, length, width], padded on the right with zeros
    lengths: tuple[int, ...]
    mask: Tensor | None  # [batch, length]: False on padding, if there is any
    frames: Tensor  # [batch, 6]: the original's size, the crop's corner and the size, in pixels


class BlockCost(NamedTuple):
    """What one token takes in a block whose weights are frozen, as measured by tracing it."""

    weights_used: float
    """In multiples of the square of the block's width."""
    values_kept: float
    """For the backward pass, in multiples of that width."""


class PipelineTraits(PublishedFamily):
    """The defaults are those of a transformer that is trained by flow matching."""

    config_class = PipelineConfig
    library = "diffusers"
    loss_id = "squared error of the velocity, at uniform noise levels"
    sampling_settings = ("guidance", "steps", "adapter_strength", "extrapolate")
    regularisers = ("noise_shift", "allow_distilled")
    denoises = True
    size_multiple = 16
    keeps_adapters = True
    takes_loss_weights = True
    runs_on_xla = False
    components = MappingProxyType({"denoiser": "transformer", "text_encoder": "tokenizer"})

    name: str
    """Its key in `FAMILIES`."""
    base_to_train_on: str
    """The name of a model of this family that is not distilled."""
    published_configs: Mapping[str, Mapping[str, Any]]
    """What that model's "denoiser" and "vae" state beside their classes' defaults."""
    lora_targets: str
    """A pattern for the ends of the names of the layers that get adapters."""
    block_costs: Mapping[str, BlockCost]
    """By the name of each class of block in the denoiser."""
    sampling: Mapping[str, Any]
    distilled_sampling: Mapping[str, Any] = MappingProxyType({"guidance": 1.0, "steps": 4})
    max_text_tokens = 512
    has_fixed_text_length = False
    """Whether `dalle.text.max_tokens` cannot be lower than that."""
    template_tokens = 0
    """How many of the tokens its template takes before the prompt is cut."""
    pads_prompts = False
    """Whether every prompt has as many states as the longest."""
    blank_prompt: str = ""
    """What guidance steers away from, and what a dropped caption becomes."""

    @abstractmethod
    def text_width(self, config: Mapping[str, Any]) -> int:
        """Return the width of the text states that a denoiser with this config reads."""

    @abstractmethod
    def encode_prompt(self, pipeline: Any, prompt: str, max_tokens: int) -> Tensor:
        """Return [states, width], from a pipeline that has only its text encoders."""

    @abstractmethod
    def predict(self, denoiser: Any, noisy: Tensor, times: Tensor, prompts: Prompts) -> Tensor:
        """Return what the scheduler's step takes. For a flow that is the noise less the image."""

    def blank_states(self, states: np.ndarray, base: Reference) -> np.ndarray:
        """Turn the states of `blank_prompt` into those of no prompt."""
        return states

    def mend_after_building(self, denoiser: Any) -> None:
        """Make again any tensors that are no weights, and were left on the meta device."""

    def block_shape(self, denoiser: Any, name: str, grid: Shape, text_length: float) -> Shape:
        """Return the tokens and the width of the block with this name."""
        return self.num_tokens(grid) + math.ceil(text_length), denoiser.inner_dim

    def num_tokens(self, grid: Shape) -> int:
        """Count an image's tokens, each of which is 2 by 2 cells in most of these models."""
        return math.prod(grid) // 4

    def training_scheduler(self, scheduler: Any) -> Any:
        """Return what `diffuse` is given, from the scheduler that the pipeline draws with."""
        return scheduler

    def diffuse(
        self, scheduler: Any, clean: Tensor, noise: Tensor, levels: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the noisy latents, their times and the target, for [batch] levels from 0 to 1."""
        noisy = clean.lerp(noise, levels[:, None, None, None])
        return noisy, NUM_TIMES * levels, noise - clean

    def noise_shift(self, base: Reference) -> float:
        """Return the shift of the noise levels in training. One that varies with size has none."""
        scheduler = base["scheduler"]
        return 1.0 if scheduler.get("use_dynamic_shifting") else scheduler.get("shift", 1.0)

    def set_timesteps(self, scheduler: Any, steps: int, grid: Shape) -> None:
        sigmas = np.linspace(1, 1 / steps, steps)
        scheduler.set_timesteps(sigmas=sigmas, mu=self.log_shift(scheduler, steps, grid))

    def log_shift(self, scheduler: Any, steps: int, grid: Shape) -> float:
        """Return the shift for drawing, which grows in a straight line with the tokens."""
        config = scheduler.config
        slope = config.max_shift - config.base_shift
        slope /= config.max_image_seq_len - config.base_image_seq_len
        return config.base_shift + slope * (self.num_tokens(grid) - config.base_image_seq_len)

    def add_noise(self, scheduler: Any, clean: Tensor, noise: Tensor, time: Tensor) -> Tensor:
        """Bring an image to a time of the scheduler's, as editing needs."""
        return clean.lerp(noise, time.item() / NUM_TIMES)

    def guide(self, wanted: Tensor, unwanted: Tensor, guidance: float) -> Tensor:
        return unwanted + guidance * (wanted - unwanted)

    def adapter_tensors(self, layer: str, down: Tensor, up: Tensor) -> dict[str, Tensor]:
        """Name a layer's adapter as both `diffusers` and ComfyUI read it."""
        return {
            f"transformer.{layer}.lora_A.weight": down,
            f"transformer.{layer}.lora_B.weight": up,
        }

    def is_distilled(self, base: Reference) -> bool:
        return bool(_DISTILLED_NAME.search(Path(base["name"]).name))

    def native_size(self, config: Mapping[str, Any], reduction: int) -> int:
        return 1024

    def call_arguments(self, guidance: float) -> dict[str, Any]:
        """Return the arguments with which the library's pipeline applies our guidance."""
        return {"guidance_scale": guidance}
