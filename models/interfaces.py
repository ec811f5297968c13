"""What the rest of Tessera knows of a model that has been built. Only `models` names the kinds."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .config import SamplingConfig
from .errors import ModelError
from .examples import Example, NoiseKey, Shape, Text
from .io.progress import track
from .spec import AutoencoderSpec, ModelSpec

Tree = TypeVar("Tree")
Split = Literal["outputs", "inputs", "table", "logits"]
"""How tensor parallelism divides a layer. `infra.devices.mesh` explains each."""
Kernel = Callable[[Tensor, Tensor, Tensor, float], Tensor]
"""Causal attention of [batch, heads, length, head_dim] queries, keys and values, at a scale."""


class Estimate(NamedTuple):
    """What training takes for one sample. All but the first two are bytes of activations."""

    tokens: float
    flops: float
    """Of the forward and backward passes."""
    block_inputs: list[float]
    """What enters each block, which is all that is kept of it if it is recomputed."""
    block_insides: list[float]
    """What each block otherwise keeps for the backward pass."""
    rest: float
    """What lies outside the blocks, such as the logits."""


class Trainable(nn.Module, ABC):
    """A model whose `forward` returns losses by name, each with a value for every sample.

    Training lowers the one called "loss". The model is built on the meta device. Its parameters
    may be frozen, and its buffers are stored with them.
    """

    METHODS: Sequence[str] = ()
    """Those besides `forward` that use the weights, which a backend may have to gather first."""
    NEEDS_FLOAT32 = False
    """Whether its weights are used in float32 too, whatever the precision of training."""
    IS_PUBLISHED_IN_16_BITS = False
    """Whether its frozen weights lose nothing by being held in the precision of training."""
    CAN_BE_QUANTIZED = False
    """Whether its blocks' frozen layers may be held in 8 or 4 bits."""
    suits_partial_recomputing = False
    """Whether one sample keeps a device busy, and `estimate` holds for any run of its blocks."""
    inherited_tensor_names: frozenset[str] = frozenset()
    """The tensors that stay its parent's, as under LoRA, so that training need not store them."""

    @abstractmethod
    def estimate(
        self, text_length: float = 0, value_bytes: int = 4, tensor_parallel_size: int = 1
    ) -> Estimate:
        """Work out what one sample takes, from shapes alone. `text_length` is in tokens."""

    def blocks(self) -> list[nn.Module]:
        """Return the units that a backend may recompute, compile or shard."""
        return []

    def layers_to_adapt(self) -> list[str]:
        """Name the layers that LoRA adapts: by default, a block's linear ones and convolutions."""
        inside = {module for block in self.blocks() for module in block.modules()}
        return [
            name
            for name, module in self.named_modules()
            if module in inside
            and isinstance(module, nn.Linear | nn.Conv2d)
            and getattr(module, "groups", 1) == 1
        ]

    def initial_value(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        """Draw the first value of a parameter or a buffer."""
        raise ModelError("This model is never trained from nothing.")

    def exported_model(self) -> "Trainable":
        """Return the part that is stored as the trained model. The rest only serves training."""
        return self

    def cast_frozen_weights(self, dtype: torch.dtype) -> None:
        """Have frozen weights take up only `dtype` where that is harmless. Call it on meta."""
        for parameter in self.parameters():
            if self.IS_PUBLISHED_IN_16_BITS and not parameter.requires_grad:
                parameter.data = parameter.data.to(dtype)

    def splits(self) -> dict[str, Split]:
        """Return the layers that tensor parallelism divides, and along what."""
        return {}

    def attend_with(self, kernel: Kernel | None) -> None:
        """Use a backend's own attention kernel wherever it applies."""


class Autoencoder(Trainable):
    """Turns uint8 [batch, height, width, channels] pixels into a batch of latents, and back.

    Its `forward` takes pixels and a temperature.
    """

    METHODS = ("encode", "decode")
    NEEDS_FLOAT32 = True

    def __init__(self, spec: AutoencoderSpec) -> None:
        super().__init__()
        self.spec = spec

    @abstractmethod
    def encode(self, pixels: Tensor) -> Tensor:
        """Return int64 [batch, rows, columns] codes, or [batch, rows, columns, channels] values."""

    @abstractmethod
    def decode(self, latents: Tensor) -> Tensor: ...

    def bytes_to_encode(self, num_images: int, num_pixels: int) -> float:
        """Estimate the most that the activations of `encode` take, for images of this area."""
        return num_images * self.bytes_to_decode(num_pixels)

    def bytes_to_decode(self, num_pixels: int) -> float:
        """Estimate the same for `decode`, with one image."""
        return self.estimate().rest * num_pixels / math.prod(self.spec.image_shape[:2])

    def reconstruct(
        self, pixels: Tensor, temperature: Tensor, *noise: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the images, their differentiable reconstructions and the loss of each.

        Both kinds of image have channels first and run from -1 to 1. A perceptual loss needs this.
        """
        raise ModelError(f"vae.model.type={self.spec.config.type} has no use for vae.loss.")

    def noise_inputs(self, keys: Sequence[NoiseKey]) -> tuple[Tensor, ...]:
        """Return any further arguments of `forward` in training, given a key for each image."""
        return ()

    def vectors(self, latents: np.ndarray) -> Tensor:
        """Return a vector for each cell, such that cells which look alike lie close together."""
        return torch.from_numpy(self.spec.latents.to_floats(latents))


class TextEncoder(Protocol):
    vocab_size: int
    max_tokens: int

    def encode(self, texts: Sequence[str]) -> list[Text]: ...

    def decode(self, ids: Sequence[int]) -> str: ...

    def read(self, prompt: str) -> tuple[Sequence[int], bool]:
        """Return the tokens of a prompt that reach the generator, and whether its end was cut."""

    def with_noise(self, text: Text, strength: float, key: NoiseKey) -> Text:
        """Disturb a training caption's encoding, if that is of any use."""


class Start(NamedTuple):
    """The images that drawing starts from."""

    latents: Tensor
    kept: Tensor
    """bool [batch, rows, columns]: the cells that stay as they are."""
    strength: float = 1.0
    """How much noise a denoiser adds to the others. At 1, nothing is left of them."""


@dataclass(frozen=True)
class Runtime:
    """What a backend asks of a sampler. A tracing compiler needs the first three."""

    text_length: int | None = None
    """Pad prompts to this, so that shapes never change."""
    end_step: Callable[[], None] = lambda: None
    """Called after each token or each step of denoising."""
    fetch: Callable[[Tensor], Tensor] = Tensor.cpu
    """Brings a result to the host."""
    allows_cuda_graph: bool = False
    """Whether the whole model lies on one GPU, so that a step may be recorded and replayed."""


class Sampler(ABC):
    """A generator at work on its device. Arguments and results are on the host."""

    def __init__(self, model: Any, runtime: Runtime) -> None:
        self.model = model
        self.spec: ModelSpec = model.spec
        self.runtime = runtime
        self.device: torch.device = next(model.parameters()).device

    def to_device(self, tensors: Tree) -> Tree:
        """Move any nest of tensors to the model's device."""
        return tree_map_only(Tensor, lambda each: each.to(self.device), tensors)

    @abstractmethod
    def images(
        self,
        examples: Sequence[Example],
        keys: Sequence[NoiseKey],
        config: SamplingConfig,
        start: Start | None = None,
    ) -> Tensor:
        """Draw a batch of latents, with a prompt and a key for each."""

    def texts(
        self, latents: np.ndarray, keys: Sequence[NoiseKey], config: SamplingConfig, max_tokens: int
    ) -> list[list[int]]:
        """Write a caption for each image. Only a family with the task `image_to_text` can."""
        raise NotImplementedError

    def scores(self, latents: np.ndarray, texts: Sequence[Text]) -> list[float]:
        """Return the log-probability of each text, its end included, as its image's caption."""
        raise NotImplementedError


def draw_in_pieces(
    draw: Callable[..., Tensor],
    size: int,
    examples: Sequence[Example],
    keys: Sequence[NoiseKey],
    config: SamplingConfig,
    start: Start | None,
) -> Tensor:
    """Draw a batch `size` images at a time, with a function like `Sampler.images`."""
    drawn = []
    for first in track(range(0, len(examples), size)):
        rows = slice(first, first + size)
        own = start and Start(start.latents[rows], start.kept[rows], start.strength)
        drawn.append(draw(examples[rows], keys[rows], config, own))
    return torch.cat(drawn)


class Generator(Trainable):
    """Learns to draw latents from text. Its losses are "loss", "image_loss" and "text_loss"."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec

    @abstractmethod
    def inputs(self, examples: Sequence[Example], text_length: int | None) -> tuple[Any, ...]:
        """Make the arguments of `forward`, on the host. With `text_length`, shapes never change."""

    @abstractmethod
    def sampler(self, runtime: Runtime) -> Sampler: ...

    def bytes_to_draw(
        self, text_length: float, value_bytes: int, tensor_parallel_size: int
    ) -> float:
        """Estimate the most that drawing one image takes. Guidance makes it two rows of a batch."""
        estimate = self.estimate(text_length, value_bytes, tensor_parallel_size)
        return 2 * (max(estimate.block_insides, default=0) + estimate.rest)

    def images_in_a_pass(self, grid: Shape) -> int:
        """Return the most images of this grid that its sampler draws together."""
        return sys.maxsize

    def sampler_for_inference(self) -> Sampler:
        """Return the quickest sampler for one device. The model is of no other use afterwards."""
        return self.sampler(Runtime())

    def baseline_losses(self, train: np.ndarray, held_out: np.ndarray) -> dict[str, np.ndarray]:
        """Return the image losses that need no network, by the name of their metric.

        The arguments are latents. A model that does no better on the first of them is junk.
        """
        return {}


def count_parameters(modules: Iterable[nn.Module | None]) -> int:
    return sum(p.numel() for module in modules if module is not None for p in module.parameters())
