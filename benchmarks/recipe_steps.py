"""Whole training steps of the recipes' own models, on random data."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from flows.config import load_config
from flows.planning.plan import Plan
from infra.devices.backends import Backend
from infra.devices.backends.base import DTYPES
from models.examples import Example, Text
from models.io.loading import create_autoencoder, create_generator
from tasks.training.config import TrainConfig
from tasks.training.sizing.precision import best_on_this_cpu
from tasks.training.state import TrainState, initialise
from tasks.training.step import Inputs, TrainStep

_CAPTION_LENGTHS = range(3, 9)


class Stepper(NamedTuple):
    take: Callable[[], object]
    """Makes a batch and learns from it."""
    model: Any
    flops: float
    """Of a step."""
    backend: Backend


def generator_stepper(recipe: str, *changes: str) -> Stepper:
    run = load_config(recipe, overrides=list(changes))
    spec = replace(Plan.of(run).spec, buckets=())
    model = create_generator(spec)
    rng = np.random.default_rng(0)

    def example(row: int) -> Example:
        text = Text(rng.integers(spec.text_size, size=rng.choice(_CAPTION_LENGTHS)).tolist())
        latents = spec.latents.zeros(*spec.grid)
        latents[:] = rng.integers(spec.latents.num_codes or 2, size=latents.shape)
        task = spec.tasks[row % len(spec.tasks)]
        return Example(task, text, latents, text_weight=0.125, noise_key=(0, row))

    def inputs() -> Inputs:
        return model.inputs([example(row) for row in range(run.dalle.train.batch_size)], None)

    return _stepper(model, run.dalle.train, inputs)


def autoencoder_stepper(recipe: str, *changes: str) -> Stepper:
    run = load_config(recipe, overrides=list(changes))
    spec = Plan.of(run).spec.autoencoder
    shape = run.vae.train.batch_size, *spec.image_shape

    def inputs() -> Inputs:
        return torch.randint(256, shape, dtype=torch.uint8), torch.ones(())

    return _stepper(create_autoencoder(spec), run.vae.train, inputs)


def _stepper(model: Any, config: TrainConfig, inputs: Callable[[], Inputs]) -> Stepper:
    """Set a model up in the precision that a job on this processor would choose."""
    backend = Backend.on("cpu", config.precision)
    if config.precision in ("auto", "fast"):
        backend.dtype = DTYPES[best_on_this_cpu(model, config.precision)]
    state = TrainState.allocate(model, config, backend)
    initialise(model, 0, backend)
    step = TrainStep(state, config, backend, 0)
    flops = config.batch_size * model.estimate(np.mean(_CAPTION_LENGTHS)).flops
    return Stepper(lambda: step([inputs()], 1e-3), model, flops, backend)
