"""Examples as the denoiser's inputs. All noise is drawn here, on the host, from explicit seeds.

The denoiser works on [rows, columns, channels] floats, as `LatentSpec.to_floats` gives them. At
the noise level sigma they are `(1 - sigma) * clean + sigma * noise`.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...examples import Example, noise_source, stack_latents
from ...layers.dropout import example_keys
from ...spec import ModelSpec
from ..common import Control

LEAST_SIGMA = 0.05
"""Below this noise level, the weight of the loss grows no further."""
_INPAINTING_SHARE = 0.1


class Prompts(NamedTuple):
    ids: Tensor  # [batch, length]: START and the text, padded on the right
    mask: Tensor  # [batch, length]: False on padding
    text_states: Tensor | None  # [batch, length, width], if the model reads them
    conditions: Tensor | None  # [batch, height, width, channels], if the model reads them


class Batch(NamedTuple):
    prompts: Prompts
    clean: Tensor  # [batch, rows, columns, channels]
    noise: Tensor  # The same shape
    sigma: Tensor  # [batch]
    kept: Tensor  # [batch, rows, columns, 1]: True where the clean latent is shown
    dropout_keys: Tensor | None  # [batch], if the model has dropout


def noise_shift(spec: ModelSpec) -> float:
    """Return what is added to the logit of sigma, which is 0.4 for 32 px in colour.

    The more values an image's latents have, the more noise it takes to hide their layout (Esser
    et al., 2024).
    """
    return max(0.0, 0.4 + math.log(spec.num_cells * spec.latents.channels / 3072) / 2)


def build_prompts(
    examples: Sequence[Example], spec: ModelSpec, fixed_text_length: int | None
) -> Prompts:
    found = [each.text_states for each in examples]
    texts = [
        each.text.ids if own is None else [Control.STATE.id_in(spec)] * len(own)
        for each, own in zip(examples, found, strict=True)
    ]
    lengths = np.array([1 + len(text) for text in texts])
    least = 0 if fixed_text_length is None else 1 + spec.text_slots(fixed_text_length)
    mask = np.arange(max(least, *lengths)) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = [each for text in texts for each in (Control.START.id_in(spec), *text)]
    states = None
    if spec.text_width:
        states = torch.zeros(*mask.shape, spec.text_width)
        for row, own in zip(states.numpy(), found, strict=True):
            if own is not None:
                row[1 : 1 + len(own)] = own
    conditions = None
    if spec.condition_channels:
        conditions = torch.from_numpy(spec.stack_conditions(examples))
    return Prompts(torch.from_numpy(ids), torch.from_numpy(mask), states, conditions)


def build_batch(
    examples: Sequence[Example], spec: ModelSpec, fixed_text_length: int | None
) -> Batch:
    """Give each example its noise, and a sigma whose logit is normal around `noise_shift`.

    Some training examples are also shown a clean region, which teaches inpainting.
    """
    latents = stack_latents(examples)
    clean = spec.latents.to_floats(latents)
    noise = np.empty_like(clean, order="C")
    logits = np.empty(len(clean), np.float32)
    kept = np.zeros((*clean.shape[:3], 1), bool)
    for row, example in enumerate(examples):
        rng = noise_source(example, latents[row])
        logits[row] = rng.normal(noise_shift(spec))
        if example.level:
            logits[row] = NormalDist(noise_shift(spec)).inv_cdf(example.level.quantile)
        rng.standard_normal(dtype=np.float32, out=noise[row])
        if example.noise_key and rng.random() < _INPAINTING_SHARE:
            kept[row, ..., 0] = _region(rng, clean.shape[1:3])
    return Batch(
        build_prompts(examples, spec, fixed_text_length),
        torch.from_numpy(clean),
        torch.from_numpy(noise),
        torch.from_numpy(logits).sigmoid(),
        torch.from_numpy(kept),
        example_keys(examples) if spec.config.has_dropout else None,
    )


def _region(rng: np.random.Generator, grid: Sequence[int]) -> np.ndarray:
    """Draw a rectangle, which often reaches the rim, or all that is outside one."""
    middles = rng.random(2)
    reaches = rng.uniform(0.2, 0.6, 2)
    rows, columns = (
        np.abs((np.arange(size) + 0.5) / size - middle) < reach
        for size, middle, reach in zip(grid, middles, reaches, strict=True)
    )
    return (rows[:, None] & columns) ^ (rng.random() < 0.5)
