"""Measuring the latents of a `kl` autoencoder, so that a generator sees mean 0 and variance 1.

This is done once, with the final weights. An average that was kept during training would lag behind
them, and most of all in a short run.
"""

import math

import torch

from infra.devices.backends import Backend
from models.autoencoders.normalisation import Normalisation
from tasks.stages.train_vae.objective import Tokenizer
from tasks.training.config import TrainConfig
from tasks.training.objective import Objective
from tasks.training.step import microbatches

_MEASURED_SAMPLES = 1024
# A channel that the model has given up holds next to nothing, and must not be blown up to the size
# of the others.
_LEAST_SHARE_OF_LARGEST_STD = 0.01
_LEAST_STD = 1e-4


@torch.no_grad()
def normalise_latents(
    model: Tokenizer, objective: Objective, config: TrainConfig, backend: Backend
) -> bool:
    """Set the statistics of a model that needs them and has none, and return whether it did."""
    stored = next((each for each in model.modules() if isinstance(each, Normalisation)), None)
    if stored is None or backend.fetch(stored.std).ne(1).any():
        return False
    num_steps = math.ceil(min(_MEASURED_SAMPLES, objective.num_samples) / config.batch_size)
    num_cells = 0.0
    sums = torch.zeros(2, len(stored.std), dtype=torch.float64)  # Of values, and of squares.
    for step in range(num_steps):
        weight = objective.weight(step)  # A batch of a rare bucket may repeat its images.
        for rows in microbatches(config, backend):
            pixels = objective.batch(step, rows, 1.0)[0]
            latents = model.encode(backend.put(pixels))
            backend.end_step()
            cells = backend.collect(latents).double().flatten(0, 2)  # [cells, channels]
            num_cells += weight * len(cells)
            sums += weight * torch.stack([cells.sum(0), cells.square().sum(0)])
    mean, mean_square = sums / num_cells
    std = (mean_square - mean.square()).clamp(min=0).sqrt()
    std = std.clamp(min=max(_LEAST_SHARE_OF_LARGEST_STD * std.max().item(), _LEAST_STD))
    backend.fill(stored.mean, mean.float().__getitem__)
    backend.fill(stored.std, std.float().__getitem__)
    backend.end_step()
    return True
