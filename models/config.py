"""Settings of the models. Plain dataclasses: the run configuration nests and validates them."""

import itertools
import math
import pkgutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from types import ModuleType
from typing import Any, Literal

from . import autoencoders as image_tokenizers
from . import generators

BUNDLE_FORMAT = 2
COMPONENTS = {"vae": "vae", "transformer": "transformer", "tokenizer": "tokenizers"}
"""A bundle's parts, with their types by default. A part's files have names that start with its."""
_ADDED = {"key": "unless default"}
_FORMAT_2 = _ADDED | {"format": 2}
"""A setting that a description leaves out at its default, so that digests stay the same."""
CAVEATS = "caveats.json"
"""A bundle's sentence for each task that evaluation found it bad at, if there is any."""
MAX_STEPS = 1000
TABLE_MULTIPLE = 128
"""Tables are padded to a multiple of this, so that a mesh can divide them."""


class ModelError(ValueError):
    """A request or a file that a model cannot take. The message names the cause."""


def check_bundle_format(contents: dict[str, Any], where: str) -> None:
    if contents["format"] > BUNDLE_FORMAT:
        raise ModelError(
            f"{where} has bundle format {contents['format']}, and this Tessera reads up to "
            f"{BUNDLE_FORMAT}. Upgrade Tessera to open it."
        )
    if unknown := contents.get("components", {}).keys() - COMPONENTS.keys():
        raise ModelError(f"{where} has a component {min(unknown)}. Upgrade Tessera to open it.")


def _check_type(name: str, package: ModuleType) -> None:
    known = sorted(module.name for module in pkgutil.iter_modules(package.__path__))
    if name not in known:
        raise ModelError(f"type should be one of {', '.join(known)}, not {name!r}")


def describe(config: "VaeConfig | TransformerConfig | SamplingConfig") -> dict[str, Any]:
    """As a bundle stores it."""
    values = asdict(config)
    unused = [n for n, default in _newer_settings(type(config)).items() if values[n] == default]
    return {name: value for name, value in values.items() if name not in unused}


def _newer_settings(cls: Any) -> dict[str, Any]:
    return {each.name: each.default for each in fields(cls) if "format" in each.metadata}


def bundle_format(descriptions: Mapping[str, Any], sampling: Mapping[str, Any]) -> int:
    """The oldest that can hold these, so that earlier releases open all that they can."""
    for part, description in descriptions.items():
        newer = _newer_settings(VaeConfig if part == "vae" else TransformerConfig)
        if (
            description.keys() & {"base", "lora", "text_encoder"}
            or newer.keys() & description["model"]
        ):
            return 2
    return 2 if _newer_settings(SamplingConfig).keys() & sampling else 1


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
    """Gumbel: the weight of the KL divergence from a uniform choice of code."""
    norm: bool = field(default=False, metadata=_FORMAT_2)
    """Normalise the channels at each place before every residual branch and the quantizer."""
    extra_decoder_layers: int = field(default=0, metadata={"ge": 0} | _FORMAT_2)
    """Give each stage of the decoder this many more layers than the encoder's has."""

    type: str = field(default="vae", metadata=_FORMAT_2)
    """The kind of image tokenizer: a module in `models/autoencoders`. `pixels` is for a flow
    model, and has nothing to train or set."""

    def __post_init__(self) -> None:
        _check_type(self.type, image_tokenizers)
        if not self.stages or min(min(stage) for stage in self.stages) < 1:
            raise ModelError("stages needs at least one [layers, channels] pair, both positive")
        if not self.levels or min(self.levels) < 2:
            raise ModelError("levels needs at least one number, each 2 or more")

    @property
    def reduction(self) -> int:
        """Pixels along the side of one token."""
        if self.type == "pixels":
            return 1
        return self.stack_factor * 2 ** len(self.stages)

    @property
    def vocab_size(self) -> int:
        return self.num_codes if self.digits(3) == () else math.prod(self.digits(3))

    def digits(self, channels: int) -> tuple[int, ...]:
        """The base of each digit of a code, if its digits have meanings."""
        if self.type == "pixels":
            return (256,) * channels
        return tuple(self.levels) if self.quantizer == "fsq" else ()

    @property
    def min_parameters(self) -> int:
        """A lower bound, known without building the model."""
        if self.type == "pixels":
            return 0
        stages = sum(36 * (layers - 1) * channels**2 for layers, channels in self.stages)
        stages += sum(52 * a * b for (_, a), (_, b) in itertools.pairwise(self.stages))
        stages += 52 * self.stack_factor**2 * self.stages[0][1]
        codebook = self.num_codes * (self.code_dim + self.stages[-1][1])
        return stages + (codebook if self.quantizer == "gumbel" else 0)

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
class TransformerConfig:
    width: int = field(default=512, metadata={"ge": 8})
    """The width of the residual stream."""
    num_layers: int = field(default=8, metadata={"ge": 1})
    """The number of blocks."""
    num_heads: int = field(default=8, metadata={"ge": 1})
    """Attention heads. `width / num_heads` must be even and at least 8; 128 suits TPUs."""
    mlp_width: int | None = field(default=None, metadata={"ge": 1})
    """The SwiGLU MLP's inner width; by default 8/3 of `width`, rounded up to 64."""
    embed_dropout: float = field(default=0.0, metadata={"ge": 0, "lt": 1})
    """Dropout on the embeddings."""
    attention_dropout: float = field(default=0.0, metadata={"ge": 0, "lt": 1})
    """Dropout on the attention weights."""
    residual_dropout: float = field(default=0.0, metadata={"ge": 0, "lt": 1})
    """Dropout on each branch's output."""
    sandwich_norm: bool = False
    """Normalise each branch's output as well as its input, for stability at scale."""
    z_loss: float = field(default=0.0, metadata={"ge": 0})
    """The weight of the squared log-normaliser of the logits, which keeps them small."""
    split_codes: bool = field(default=False, metadata=_ADDED)
    """Predict each FSQ code in two halves, which makes many codes cheap for a small model."""
    caption_modulation: bool = field(default=False, metadata=_FORMAT_2)
    """Let the sum of a caption's words scale and shift every block as it draws. Words then combine
    in ways that no caption had."""
    condition_norm: bool = field(default=False, metadata=_FORMAT_2)
    """Normalise what is read from a blurred image or an edge map, and add none of it at first.
    Fine-tuning switches this on when it gives a model its first such task."""
    patch_size: int = field(default=1, metadata={"ge": 1} | _FORMAT_2)
    """Flow: fold squares of this many pixels or codes each way into channels first."""
    stages: tuple[tuple[int, int], ...] = field(default=(), metadata=_FORMAT_2)
    """Flow: [blocks, channels] for each convolutional level around the transformer. A level halves
    the side on the way in, and doubles it on the way out."""
    type: str = field(default="transformer", metadata=_FORMAT_2)
    """The kind of generator: a module in `models/generators`, such as `flow` for flow matching."""

    def __post_init__(self) -> None:
        _check_type(self.type, generators)
        if self.width % (2 * self.num_heads) or self.head_dim < 8:
            raise ModelError(
                f"width {self.width} does not split into {self.num_heads} heads of an even size "
                "of at least 8; change width or num_heads"
            )
        object.__setattr__(self, "stages", tuple(map(tuple, self.stages)))  # JSON has lists.
        if any(min(stage) < 1 for stage in self.stages):
            raise ModelError("stages needs [blocks, channels] pairs, both positive")

    @property
    def reduction(self) -> int:
        """Flow: pixels or codes along the side of one of the transformer's tokens."""
        return self.patch_size * 2 ** len(self.stages)

    @property
    def head_dim(self) -> int:
        return self.width // self.num_heads

    @property
    def inner_width(self) -> int:
        return self.mlp_width or math.ceil(self.width * 8 / 3 / 64) * 64

    def min_parameters(self, num_codes: int) -> int:
        """A lower bound, known without building the model."""
        block = self.width * (4 * self.width + 3 * self.inner_width)
        if self.type == "flow":
            return self.num_layers * block + sum(36 * n * width**2 for n, width in self.stages)
        rows = math.isqrt(num_codes) if self.split_codes else num_codes
        return self.num_layers * block + 2 * rows * self.width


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
    steps: int = field(default=16, metadata={"ge": 1, "le": MAX_STEPS} | _FORMAT_2)
    """Flow: the steps from noise to an image. It has no use for `top_k` and `top_p`."""

    def __post_init__(self) -> None:
        for name in ("guidance", "temperature", "top_k"):
            if not 0 <= getattr(self, name) < math.inf:
                raise ModelError(f"{name} must be 0 or more, not {getattr(self, name)}")
        if not 0 <= self.top_p <= 1:
            raise ModelError(f"top_p must be between 0 and 1, not {self.top_p}")
        if not 1 <= self.steps <= MAX_STEPS:
            raise ModelError(f"steps must be between 1 and {MAX_STEPS:,}, not {self.steps}")

    def as_json(self) -> dict[str, Any]:
        return describe(self)
