"""Scenes that look into XLA's programs. `tests.devices.scenes` plays them."""

import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from models.sequences import Vocabulary, build_sequences

from infra.devices.backends import Backend
from models.autoencoders.vae.model import Vae
from models.config import TransformerConfig, VaeConfig
from models.generators.transformer.model import Transformer
from models.layers.lowering import floor_divide, pixel_shuffle, pixel_unshuffle
from tasks.training.config import TrainConfig
from tasks.training.state import TrainState, initialise
from tasks.training.step import TrainStep
from tests.models.tiny import VOCABULARY, examples, transformer

ROWS = 4 * 13
"""No other size in these models is a multiple of 13."""
RATES = dict.fromkeys(["embed_dropout", "attention_dropout", "residual_dropout"], 0.1)


def partitioned(folder, backend, vae):
    """Each instruction of a step's partitioned program, as its operation and its shape."""
    vocabulary = Vocabulary(20, 30, 3, levels=(5, 6), condition_shape=(6, 6, 4))
    with torch.device("meta"):
        config = TransformerConfig(32, 1, 2, sandwich_norm=True, z_loss=0.1, **RATES)
        model = Vae(VaeConfig(((2, 8),), 2, vae), 3) if vae else Transformer(config, vocabulary)
    condition = np.zeros((6, 6, 4), np.int8)
    rows = [replace(each, condition=condition) for each in examples([3] * ROWS, "edges_to_image")]
    pixels = torch.zeros(ROWS, 12, 12, 3, dtype=torch.uint8)
    inputs = (pixels, torch.tensor(1.0)) if vae else (build_sequences(rows, vocabulary, 8),)
    state = TrainState.allocate(model, train := TrainConfig(batch_size=ROWS), backend)
    TrainStep(state, train, backend, seed=0)([backend.put(inputs)], 0.01)
    dumps = Path(re.search(r"--xla_dump_to=(\S+)", os.environ["XLA_FLAGS"])[1])
    text = max(dumps.glob("*after_spmd-partitioning*.txt")).read_text()
    found = re.findall(r"= \(?\w+\[([\d,]+)\]\S* ([\w-]+)\(", text)
    return [[name, [int(size) for size in shape.split(",")]] for shape, name in set(found)]


def noise(folder, backend):
    """Uniform noise from two seeds, twice each, and gradients with and without recomputation."""
    like = backend.put(torch.zeros(64, 8, 16))
    draw, draws = backend.program(lambda x: [torch.rand_like(x) for _ in "ab"], []), []
    for seed in (0, 1, 0):
        backend.seed(seed)
        draws += [backend.fetch(each).tolist() for each in draw(like)]
    norms = []
    for recompute in (False, True):
        with torch.device("meta"):
            model = Transformer(TransformerConfig(32, 1, 2, **RATES), VOCABULARY)
        config = TrainConfig(batch_size=4, activation_checkpointing=recompute)
        step = TrainStep(TrainState.allocate(model, config, backend), config, backend, seed=0)
        initialise(model, 0, backend)
        batch = [backend.put((build_sequences(examples([2, 5, 0, 3]), VOCABULARY, 6),))]
        norms.append([step(batch, 0.0)["grad_norm"].item() for _ in range(3)])
    return {"draws": draws, "norms": norms}


def lowerings(folder, backend):
    """Whether each operation with a form of its own for XLA gives what the CPU's does."""
    codes, x = torch.arange(4096), torch.arange(2 * 12 * 4 * 6.0).view(2, 12, 4, 6)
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
    from tasks.training.state import place

    batch, found = build_sequences(examples([2, 5, 1]), VOCABULARY, 6), []
    for each in (backend, Backend.on("cpu")):
        place(model := transformer(width=320, num_layers=1).to("meta"), each)
        initialise(model, 0, each)
        with torch.no_grad():
            moved = type(batch)(*(x if x is None else x.to(each.device) for x in batch))
            found.append(each.fetch(model(moved)["loss"]).tolist())
    return found
