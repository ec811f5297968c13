"""Settings of the models. Plain dataclasses: the run configuration nests and validates them."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from .errors import ModelError
from .io.migrations import stated

COMPONENTS = ("vae", "transformer", "tokenizer")
"""A bundle's parts. The names of a part's files begin with its own."""
ADAPTERS = "transformer-lora"
"""The name of a bundle's files that hold the adapters."""
CAVEATS = "caveats.json"
"""A bundle's sentence for each task that evaluation found it bad at, if there is any."""
MAX_STEPS = 1000
TABLE_MULTIPLE = 128
"""Tables are padded to a multiple of this, so that a mesh can divide them."""


@dataclass(frozen=True)
class VaeConfig:
    stages: tuple[tuple[int, int], ...] = ((2, 64), (2, 128), (3, 256))
    """[layers, channels] for each stage. A stage halves the image's side."""
    stack_factor: int = field(default=1, metadata={"ge": 1})
    """Fold squares of this side into channels before the first stage: a cheap reduction."""
    quantizer: Literal["fsq", "gumbel"] = "fsq"
    """Finite scalar quantization, which has no codebook to collapse, or Gumbel-softmax."""
    levels: tuple[int, ...] = (8, 5, 5, 5)
    """FSQ: the levels of each latent channel. Their product is the number of codes."""
    num_codes: int = field(default=512, metadata={"ge": 2})
    """Gumbel: the number of codes."""
    code_dim: int = field(default=64, metadata={"ge": 1})
    """Gumbel: the width of a code's vector."""
    hard: bool = True
    """Gumbel: train on one code per cell (straight-through) instead of a soft mixture."""
    eval_hard: bool = True
    """Gumbel: the same for the held-out loss. Tokens and PSNR always use one code per cell."""
    temperature: float = field(default=1.0, metadata={"gt": 0})
    """Gumbel: the softmax temperature, once annealed."""
    temperature_start: float | None = field(default=None, metadata={"gt": 0})
    """Gumbel: anneal linearly from this temperature."""
    anneal_steps: int | None = field(default=None, metadata={"ge": 1})
    """Gumbel: the steps that annealing takes; by default the whole of training."""
    kl_weight: float = field(default=0.0, metadata={"ge": 0})
    """The weight of each cell's KL divergence: for Gumbel from a uniform choice of code, and for
    `kl` from the standard normal distribution. With `kl` it is 0.0001 unless you set it."""
    norm: bool = False
    """Normalise the channels at each place before every residual branch and the quantizer."""
    extra_decoder_layers: int = field(default=0, metadata={"ge": 0})
    """Give each stage of the decoder this many more layers than the encoder's has."""
    type: str = "vae"
    """The kind of autoencoder. `vae` gives codes. The others are for a flow model: `kl` gives
    continuous latents, and `pixels` has nothing to train or set."""
    latent_channels: int = field(default=4, metadata={"ge": 1})
    """`kl`: how many numbers each cell of the latents holds."""

    def __post_init__(self) -> None:
        if not self.stages or min(min(stage) for stage in self.stages) < 1:
            raise ModelError("stages needs at least one [layers, channels] pair, both positive")
        if not self.levels or min(self.levels) < 2:
            raise ModelError("levels needs at least one number, each 2 or more")

    def temperature_at(self, step: int, progress: float) -> float:
        if self.temperature_start is None:
            return self.temperature
        done = min(1.0, step / self.anneal_steps if self.anneal_steps else progress)
        return self.temperature_start + done * (self.temperature - self.temperature_start)


@dataclass(frozen=True)
class LossConfig:
    perceptual_weight: float = field(default=0.0, metadata={"ge": 0})
    """The weight of a distance between `network`'s features, beside that of squared error."""
    adversarial_weight: float = field(default=0.0, metadata={"ge": 0})
    """The size of the discriminators' gradient, as a share of that of the other losses."""
    adversarial_start: float = field(default=0.2, metadata={"ge": 0, "lt": 1})
    """The share of training before that gradient is used. It then rises over the next tenth."""
    network: str = field(default="microsoft/resnet-18", metadata={"key": "never"})
    """The ResNet-18 whose features both losses use, by name or folder."""
    enlarge: int = field(default=1, metadata={"ge": 1})
    """Enlarge images this many times for that network, which suits those under 128 px."""

    def __post_init__(self) -> None:
        if self.adversarial_weight and not self.perceptual_weight:
            raise ModelError("adversarial_weight needs a perceptual_weight")

    def adversarial_weight_at(self, progress: float) -> float:
        ramp = 10 * (progress - self.adversarial_start)
        return self.adversarial_weight * min(1.0, max(0.0, ramp))


@dataclass(frozen=True)
class GeneratorConfig:
    """Each family extends this with settings of its own."""

    type: str = "transformer"
    """The family of generator: `transformer`, or `flow` for flow matching. That of a published
    model is found from its files."""


@dataclass(frozen=True)
class SamplingConfig:
    guidance: float = field(default=3.0, metadata={"ge": 0})
    """Classifier-free guidance: 1 is none, and more follows the prompt more closely."""
    temperature: float = field(default=1.0, metadata={"ge": 0})
    """Below 1 is safer and less varied; 0 always takes the likeliest token. For a flow model, it
    scales the noise that an image starts from."""
    top_k: int = field(default=0, metadata={"ge": 0})
    """Draw among this many likeliest tokens; 0 is all of them."""
    top_p: float = field(default=1.0, metadata={"ge": 0, "le": 1})
    """Draw among the likeliest tokens that reach this probability; 1 or 0 is all of them."""
    steps: int = field(default=16, metadata={"ge": 1, "le": MAX_STEPS})
    """Flow: the steps from noise to an image. It has no use for `top_k` and `top_p`."""
    adapter_strength: float = 1.0
    """A pipeline of `diffusers`: how much of its adapter is applied. 0 is the untuned base."""
    extrapolate: float = field(default=0.0, metadata={"ge": 0, "lt": 1})
    """A pipeline of `diffusers`: the share of its steps that are extrapolated from earlier ones,
    and not computed. At 0.6 the denoiser runs in two steps of five. The image changes a little."""

    def __post_init__(self) -> None:
        for name in ("guidance", "temperature", "top_k"):
            if not 0 <= getattr(self, name) < math.inf:
                raise ModelError(f"{name} must be 0 or more, not {getattr(self, name)}")
        if not 0 <= self.top_p <= 1:
            raise ModelError(f"top_p must be between 0 and 1, not {self.top_p}")
        if not math.isfinite(self.adapter_strength):
            raise ModelError(f"adapter_strength must be a number, not {self.adapter_strength}")
        if not 0 <= self.extrapolate < 1:
            raise ModelError(f"extrapolate must be at least 0 and below 1, not {self.extrapolate}")
        if not 1 <= self.steps <= MAX_STEPS:
            raise ModelError(f"steps must be between 1 and {MAX_STEPS:,}, not {self.steps}")

    def as_json(self) -> dict[str, Any]:
        return stated(self)
