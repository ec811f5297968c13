"""What takes a run's memory: an encode batch, a step and a preview, on weights of zero.

The same work is traced on fake tensors in the tests, and measured on a GPU by `make gpu-check`.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import torch

from infra.devices.backends import Backend
from models.config import SamplingConfig
from models.examples import STATES, Example, Text
from models.interfaces import Autoencoder, Trainable
from models.io.loading import create_autoencoder, trainable_generator
from models.io.quantizing import quantize
from models.io.weights import named_tensors
from models.spec import ModelSpec
from tasks.training.config import TrainConfig
from tasks.training.sampling import sampler_on
from tasks.training.state import TrainState, place
from tasks.training.step import TrainStep

_SCHEDULERS = {"sdxl": "EulerDiscreteScheduler"}


def activities(
    spec: ModelSpec,
    config: TrainConfig,
    text_length: int,
    batch_sizes: Mapping[str, int],
    backend: Backend,
) -> Iterator[str]:
    """Do each activity in the largest bucket, and yield its name once it is done.

    `config` has its savings settled. `batch_sizes` are those of "encode", "step" and "preview".
    """
    spec = with_unpublished_parts(spec)
    grid = max(spec.grids, key=math.prod)
    for each in {grid, spec.grid}:  # More of the square's images may go through in one pass.
        _encode(spec, each, batch_sizes["encode"], backend)
    yield "encode"

    model = trainable_generator(spec)
    if config.frozen_weights != "full":
        quantize(model, config.frozen_weights)
    size = batch_sizes["step"]
    config = replace(config, batch_size=min(config.batch_size, 2 * size), microbatch_size=size)
    state = TrainState.allocate(model, config, backend)
    _zero(model, backend)
    # Only beside a pipeline is the autoencoder let go between previews.
    vae = None if model.CAN_BE_QUANTIZED else _autoencoder(spec, backend)
    text = _text(spec, text_length)
    example = Example("text_to_image", text, spec.latents.zeros(*grid), text_weight=1.0)
    inputs = model.inputs([example] * size, None)
    # A second microbatch finds the first one's gradients there.
    batch = [backend.put(inputs)] * (config.batch_size // size)
    TrainStep(state, config, backend, seed=0)(batch, 1e-4)
    del batch
    yield "step"

    vae = vae or _autoencoder(spec, backend)
    prompts = [Example("text_to_image", text, grid=grid)] * batch_sizes["preview"]
    keys = [(0, index) for index in range(len(prompts))]
    sampler = sampler_on(backend, model.eval(), text_length)
    with backend.autocast():
        latents = sampler.images(prompts, keys, SamplingConfig(guidance=2, top_p=0.9, steps=1))
    with torch.no_grad():
        vae.decode(latents[:1].to(backend.device)).cpu()
    yield "preview"


def with_unpublished_parts(spec: ModelSpec) -> ModelSpec:
    """Add what the description of a well-known base leaves out, since no size depends on it."""
    if spec.base is None:
        return spec
    scheduler = _SCHEDULERS.get(spec.config.type, "FlowMatchEulerDiscreteScheduler")
    parts = {"scheduler": {"_class_name": scheduler}, "token_ids": {"bos": 0, "boi": 1, "pad": 2}}
    return replace(spec, base=spec.base | parts)


def _text(spec: ModelSpec, length: int) -> Text:
    if not spec.text_encoder:
        return Text([3] * length)
    states = {STATES: np.zeros(spec.text_encoder["shape"], np.float32)}
    return Text([3] * length, states, blank=Text((), states))


@torch.no_grad()
def _encode(spec: ModelSpec, grid: tuple[int, int], count: int, backend: Backend) -> None:
    height, width = (side * spec.latents.reduction for side in grid)
    pixels = torch.zeros(count, height, width, spec.autoencoder.image_shape[2], dtype=torch.uint8)
    _autoencoder(spec, backend).encode(backend.put(pixels)).cpu()


def _autoencoder(spec: ModelSpec, backend: Backend) -> Autoencoder:
    model = create_autoencoder(spec.autoencoder).requires_grad_(False)
    place(model, backend)
    _zero(model, backend)
    return model.eval()


def _zero(model: Trainable, backend: Backend) -> None:
    for tensor in named_tensors(model).values():
        backend.fill(tensor, lambda _: torch.zeros(()))
