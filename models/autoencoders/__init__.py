"""The kinds of autoencoder, which turn pixels into latents and back. No torch is needed here."""

import importlib
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..config import VaeConfig
from ..latents import LatentSpec


@dataclass(frozen=True)
class AutoencoderKind:
    latents: Callable[[VaeConfig, int], LatentSpec]
    """Says what it gives for images with so many channels."""
    create: Callable[[Any], Any]
    """Builds the `Autoencoder` of an `AutoencoderSpec`, on the meta device."""
    is_trained: bool = True
    """Whether Tessera trains it."""
    min_parameters: Callable[[VaeConfig], int] = lambda _: 0
    """A lower bound, by which a model that is far too large is refused at once."""
    settings: tuple[str, ...] = ()
    """The fields of `VaeConfig` that it reads. A user who sets another is refused."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Its own values for settings whose usual defaults do not suit it."""


def _from_module(name: str) -> Callable[[Any], Any]:
    return lambda spec: importlib.import_module(name, __name__).create(spec)


def _reduction(config: VaeConfig) -> int:
    return config.stack_factor * 2 ** len(config.stages)


def _codes(config: VaeConfig, channels: int) -> LatentSpec:
    if config.quantizer == "fsq":
        return LatentSpec.fsq(_reduction(config), config.levels)
    return LatentSpec(_reduction(config), config.num_codes)


def _continuous(config: VaeConfig, channels: int) -> LatentSpec:
    return LatentSpec(_reduction(config), channels=config.latent_channels)


def _pixels(config: VaeConfig, channels: int) -> LatentSpec:
    return LatentSpec(reduction=1, channels=channels, levels=(256,) * channels)


def _vae_parameters(config: VaeConfig) -> int:
    widths = [config.stack_factor**2, *(width for _, width in config.stages)]
    # A residual layer has two 3 x 3 convolutions, in the encoder and again in the decoder.
    count = sum(36 * (layers - 1) * width**2 for layers, width in config.stages)
    # Between stages, a 4 x 4 convolution goes down and a 3 x 3 one with four outputs goes up.
    count += sum(52 * fine * coarse for fine, coarse in itertools.pairwise(widths))
    if config.type == "kl":
        count += 11 * config.latent_channels * widths[-1]  # Two outputs, and a 3 x 3 input.
    elif config.quantizer == "gumbel":
        count += config.num_codes * (config.code_dim + widths[-1])
    return count


_OF_THE_NETWORK = ("stages", "stack_factor", "norm", "extra_decoder_layers", "kl_weight")
_OF_QUANTIZERS = (
    *("quantizer", "levels", "num_codes", "code_dim", "hard", "eval_hard"),
    *("temperature", "temperature_start", "anneal_steps"),
)

KINDS = {
    "vae": AutoencoderKind(
        _codes,
        _from_module(".vae.model"),
        min_parameters=_vae_parameters,
        settings=(*_OF_THE_NETWORK, *_OF_QUANTIZERS),
    ),
    "kl": AutoencoderKind(
        _continuous,
        _from_module(".vae.model"),
        min_parameters=_vae_parameters,
        settings=(*_OF_THE_NETWORK, "latent_channels"),
        defaults={"kl_weight": 1e-4},
    ),
    "pixels": AutoencoderKind(_pixels, _from_module(".pixels"), is_trained=False),
    "published": AutoencoderKind(_codes, _from_module(".published"), is_trained=False),
    "published_continuous": AutoencoderKind(
        _continuous, _from_module(".continuous"), is_trained=False
    ),
}
"""By the name in `vae.model.type`."""


def published_config(widths: list[int], num_codes: int) -> VaeConfig:
    """Describe a VQGAN whose levels have these widths. Each level but the last halves the side."""
    stages = tuple((1, width) for width in widths[:-1])
    return VaeConfig(stages, quantizer="gumbel", num_codes=num_codes, type="published")
