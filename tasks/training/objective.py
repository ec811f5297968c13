"""What the loop needs to know about the thing that it trains."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image

from infra.devices.backends import Backend
from models.interfaces import Trainable
from tasks.training.config import TrainConfig
from tasks.training.step import Inputs


class Objective(Protocol):
    num_samples: int
    tokens_per_sample: float
    flops_per_sample: float
    """Counts the forward and the backward pass, without padding or recomputation."""

    def batch(self, step: int, rows: range, progress: float) -> Inputs:
        """Make some rows of the batch at `step`, on the host. No earlier call may affect them."""

    def held_out(self, model: Any, count: int) -> dict[str, float]:
        """Return the mean losses over up to `count` held-out samples."""

    def preview(self, model: Any) -> Image.Image: ...


def held_out_batches(
    count: int, config: TrainConfig, backend: Backend
) -> Iterator[tuple[np.ndarray, int]]:
    """Split `count` samples into batches. Yield this host's rows, and how many are new.

    The last batch is filled up with repeats, which its number of new samples leaves out.
    """
    size = config.eval_batch_size or config.batch_size
    size += -size % backend.num_replicas
    if config.microbatch_size:
        size = min(size, config.microbatch_size * backend.num_replicas)
    for start in range(0, count, size):
        rows = np.array(backend.own_rows(range(start, start + size)))
        yield rows % count, min(size, count - start)


@torch.no_grad()
def sample_losses(
    model: Trainable,
    inputs: Callable[[np.ndarray], Inputs],
    count: int,
    config: TrainConfig,
    backend: Backend,
) -> dict[str, np.ndarray]:
    """Return each of the model's losses, for each of `count` samples."""
    found: dict[str, list[np.ndarray]] = {}
    for rows, num_new in held_out_batches(count, config, backend):
        with backend.autocast():
            losses = model(*backend.put(inputs(rows)))
        backend.end_step()
        for name, each in losses.items():
            found.setdefault(name, []).append(backend.collect(each)[:num_new].double().numpy())
    return {name: np.concatenate(batches) for name, batches in found.items()}


def means(losses: dict[str, np.ndarray]) -> dict[str, float]:
    return {name: float(each.mean()) for name, each in losses.items()}
