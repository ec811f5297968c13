"""What the config of an autoencoder of `diffusers` says of its latents. This needs no torch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..config import VaeConfig
from ..errors import ModelError


class _Shape(NamedTuple):
    """A class's shape at the library's defaults, which hold wherever a config leaves a key out."""

    widths_key: str
    widths: tuple[int, ...]
    """Of the encoder's levels. Each but the last halves the side."""
    latent_channels: int
    packing: int = 1
    """Its pipelines fold squares of this many cells each way into one."""


CONTINUOUS = {
    "AutoencoderKL": _Shape("block_out_channels", (64,), 4),
    "AutoencoderKLFlux2": _Shape("block_out_channels", (128, 256, 512, 512), 32, packing=2),
    "AutoencoderKLQwenImage": _Shape("dim_mult", (1, 2, 4, 4), 16),
    "AutoencoderDC": _Shape("encoder_block_out_channels", (128, 256, 512, 512, 1024, 1024), 32),
    "AutoencoderTiny": _Shape("encoder_block_out_channels", (64, 64, 64, 64), 4),
}
"""The classes with continuous latents that Tessera can use. `continuous.py` runs them."""

USUAL_KL = {
    "_class_name": "AutoencoderKL",
    "block_out_channels": [128, 256, 512, 512],
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "layers_per_block": 2,
}
"""The layers of Stable Diffusion's autoencoder, which most later ones have kept."""

KNOWN_CONFIGS = {"stabilityai/sd-vae-ft-mse": USUAL_KL}
"""Those that recipes name, so that planning needs no network."""

_QWEN_BASE_WIDTH = 96


def describe_continuous(name: str, config: Mapping[str, Any]) -> tuple[VaeConfig, int]:
    """Describe the model called `name`, and return the channels of its images too."""
    shape = CONTINUOUS[config["_class_name"]]
    widths = config.get(shape.widths_key, shape.widths)
    if shape.widths_key == "dim_mult":
        widths = [factor * config.get("base_dim", _QWEN_BASE_WIDTH) for factor in widths]
    if len(widths) < 2:
        raise ModelError(f"{name} does not make images smaller. Use vae.model.type=pixels instead.")
    inputs = config.get("in_channels", config.get("input_channels", 3))
    outputs = config.get("out_channels", inputs)
    if inputs != outputs or inputs not in (1, 3):
        raise ModelError(
            f"{name} takes images of {inputs} channels and gives back {outputs}. Name an "
            "autoencoder for grey or RGB images."
        )
    channels = config.get("latent_channels", config.get("z_dim", shape.latent_channels))
    described = VaeConfig(
        stages=tuple((1, width) for width in widths[:-1]),
        stack_factor=shape.packing,
        latent_channels=channels * shape.packing**2,
        type="published_continuous",
    )
    return described, inputs
