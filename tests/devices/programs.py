"""Scenes that look into XLA's programs. `tests.devices.scenes` plays them."""

import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from infra.devices.backends import Backend
from models.io.loading import create_autoencoder, create_generator
from models.layers.lowering import floor_divide, pixel_shuffle, pixel_unshuffle
from tasks.training.config import TrainConfig
from tasks.training.state import TrainState, initialise, place
from tasks.training.step import TrainStep
from tests.models.tiny import CONDITIONED, autoencoder, examples, spec
from tests.training.toy import dropout_rates

ROWS = 4 * 13
"""No other size in these models is a multiple of 13."""


def partitioned(folder, backend, vae):
    """Each instruction of a step's partitioned program, as its operation and its shape."""
    if vae:
        settings = {"stages": ((2, 8),), "stack_factor": 2, "levels": (8, 5, 5, 5)}
        model = create_autoencoder(autoencoder(quantizer=vae, **settings))
        inputs = (torch.zeros(ROWS, 12, 12, 3, dtype=torch.uint8), torch.tensor(1.0))
    else:
        settings = {"num_layers": 1, "sandwich_norm": True, "z_loss": 0.1} | dropout_rates(0.1)
        model = create_generator(spec(autoencoder(levels=(5, 6)), tasks=CONDITIONED, **settings))
        condition = np.zeros((6, 6, 4), np.int8)
        rows = examples([3] * ROWS, "edges_to_image")
        inputs = model.inputs([replace(each, condition=condition) for each in rows], 8)
    state = TrainState.allocate(model, train := TrainConfig(batch_size=ROWS), backend)
    TrainStep(state, train, backend, seed=0)([backend.put(inputs)], 0.01)
    dumps = Path(re.search(r"--xla_dump_to=(\S+)", os.environ["XLA_FLAGS"])[1])
    text = max(dumps.glob("*after_spmd-partitioning*.txt")).read_text()
    found = re.findall(r"= \(?\w+\[([\d,]+)\]\S* ([\w-]+)\(", text)
    return [[name, [int(size) for size in shape.split(",")]] for shape, name in set(found)]


def noise(folder, backend):
    """Uniform noise from two seeds, twice each, and gradients with and without recomputation."""
    like = backend.put(torch.zeros(64, 8, 16))
    draw = backend.program(lambda x: [torch.rand_like(x) for _ in "ab"], [])
    draws = []
    for seed in (0, 1, 0):
        backend.seed(seed)
        draws += [backend.fetch(each).tolist() for each in draw(like)]
    norms = [_dropout_norms(backend, recompute) for recompute in (False, True)]
    return {"draws": draws, "norms": norms, "cpu": _dropout_norms(Backend.on("cpu"), False)}


def _dropout_norms(backend, recompute):
    """The gradient's norm in three steps that differ only in their examples' keys."""
    model = create_generator(spec(num_layers=1, **dropout_rates(0.1)))
    config = TrainConfig(batch_size=4, activation_checkpointing=recompute)
    step = TrainStep(TrainState.allocate(model, config, backend), config, backend, seed=0)
    initialise(model, 0, backend)
    norms = []
    for number in range(3):
        rows = enumerate(examples([2, 5, 0, 3]))
        inputs = model.inputs([replace(each, noise_key=(number, row)) for row, each in rows], 6)
        norms.append(step([backend.put(inputs)], 0.0)["grad_norm"].item())
    return norms


def lowerings(folder, backend):
    """Whether each operation with a form of its own for XLA gives what the CPU's does."""
    codes = torch.arange(4096)
    x = torch.arange(2 * 12 * 4 * 6.0).view(2, 12, 4, 6)
    same = []
    for operation, tensor, numbers in [
        (floor_divide, codes, (5, 41, 125)),
        (floor_divide, codes + 2**24, (125,)),
        (pixel_shuffle, x, (2,)),
        (pixel_unshuffle, x, (2,)),
    ]:
        for number in numbers:
            found = operation(tensor.to(backend.device), number).cpu()
            same.append(torch.equal(found, operation(tensor, number)))
    return same


def odd_shapes(folder, backend):
    """Losses of three rows, which no mesh divides, with heads of 160 channels, and a CPU's."""
    found = []
    for each in (backend, Backend.on("cpu")):
        model = create_generator(spec(width=320, num_layers=1))
        (batch,) = model.inputs(examples([2, 5, 1]), 6)
        place(model, each)
        initialise(model, 0, each)
        with torch.no_grad():
            moved = type(batch)(*(x.to(each.device) if torch.is_tensor(x) else x for x in batch))
            found.append(each.fetch(model(moved)["loss"]).tolist())
    return found
