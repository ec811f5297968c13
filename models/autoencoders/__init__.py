"""The kinds of autoencoder, which turn pixels into latents and back. No torch is needed here."""

import importlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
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


def _from_module(name: str) -> Callable[[Any], Any]:
    return lambda spec: importlib.import_module(name, __name__).create(spec)


def _codes(config: VaeConfig, channels: int) -> LatentSpec:
    reduction = config.stack_factor * 2 ** len(config.stages)
    if config.quantizer == "fsq":
        return LatentSpec.fsq(reduction, config.levels)
    return LatentSpec(reduction, config.num_codes)


def _pixels(config: VaeConfig, channels: int) -> LatentSpec:
    return LatentSpec(reduction=1, channels=channels, levels=(256,) * channels)


def _vae_parameters(config: VaeConfig) -> int:
    widths = [config.stack_factor**2, *(width for _, width in config.stages)]
    # A residual layer has two 3 x 3 convolutions, in the encoder and again in the decoder.
    count = sum(36 * (layers - 1) * width**2 for layers, width in config.stages)
    # Between stages, a 4 x 4 convolution goes down and a 3 x 3 one with four outputs goes up.
    count += sum(52 * fine * coarse for fine, coarse in itertools.pairwise(widths))
    if config.quantizer == "gumbel":
        count += config.num_codes * (config.code_dim + widths[-1])
    return count


KINDS = {
    "vae": AutoencoderKind(_codes, _from_module(".vae.model"), min_parameters=_vae_parameters),
    "pixels": AutoencoderKind(_pixels, _from_module(".pixels"), is_trained=False),
    "published": AutoencoderKind(_codes, _from_module(".published"), is_trained=False),
}
"""By the name in `vae.model.type`."""


def published_config(widths: list[int], num_codes: int) -> VaeConfig:
    """Describe a VQGAN whose levels have these widths. Each level but the last halves the side."""
    stages = tuple((1, width) for width in widths[:-1])
    return VaeConfig(stages, quantizer="gumbel", num_codes=num_codes, type="published")
