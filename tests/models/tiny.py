"""Small models with random weights."""

import contextlib
from unittest import mock

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from models.config import VaeConfig
from models.examples import Example, Text
from models.generators import family_named
from models.spec import AutoencoderSpec, ModelSpec

CONDITIONED = ("text_to_image", "edges_to_image")
"""The tasks of a model that reads conditions."""


def autoencoder(grid=(3, 3), **settings):
    """By default it has 30 codes, with one for every 2 by 2 pixels."""
    if not settings.keys() & {"levels", "type"}:
        settings = {"quantizer": "gumbel", "num_codes": 30} | settings
    config = VaeConfig(**{"stages": ((1, 8),)} | settings)
    cell = AutoencoderSpec(config, {"channels": 3}).latents.reduction
    height, width = (cell * side for side in grid)
    return AutoencoderSpec(config, {"size": height, "width": width, "channels": 3})


def spec(vae=None, kind="transformer", tasks=("text_to_image",), text_encoder=None, **settings):
    sizes = {"width": 32, "num_layers": 2, "num_heads": 2}
    config = family_named(kind).config_class(**sizes | settings)
    return ModelSpec(vae or autoencoder(), config, 20, 8, 8, tuple(tasks), text_encoder)


def randomised(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        parameter.data.copy_(model.initial_value(name, parameter.shape, generator))
        if name in ("modulation.weight", "frame.weight"):  # These would start with no effect.
            parameter.data.normal_(std=0.1, generator=generator)
    return model.eval()


def transformer(vae=None, **changes):
    described = spec(vae, **changes)
    return randomised(described.family.create(described))


def flow(vae, **changes):
    """Its blocks would start as the identity, so every weight is drawn here."""
    described = spec(vae, "flow", **{"num_layers": 1, "stages": ((1, 8),)} | changes)
    model = described.family.create(described)
    generator = torch.Generator().manual_seed(0)
    for each in model.parameters():
        each.data.copy_(torch.randn(each.shape, generator=generator) / each[0].numel() ** 0.5)
    return model.eval()


@contextlib.contextmanager
def plain_attention():
    """Attend by the bare formula, which computes nothing twice."""
    with (
        mock.patch("models.layers.attention.onednn_is_better", lambda: False),
        sdpa_kernel(SDPBackend.MATH),
    ):
        yield


def examples(lengths, task="text_to_image", seed=0, grid=(3, 3)):
    rng = np.random.default_rng(seed)
    return [
        Example(
            task,
            Text(rng.integers(20, size=n).tolist()),
            rng.integers(30, size=grid),
            0.5 * (n > 0),
        )
        for n in lengths
    ]
