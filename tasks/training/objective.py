"""What the loop needs to know about the thing that it trains."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image

from infra.devices.backends import Backend
from models.batching import batches_by_shape
from models.interfaces import Trainable
from tasks.training.config import TrainConfig
from tasks.training.sizing.halving import BatchLimit, Result
from tasks.training.step import Inputs


class Objective(Protocol):
    num_samples: int
    tokens_per_sample: float
    flops_per_sample: float
    """Counts the forward and the backward pass, without padding or recomputation."""

    def batch(self, step: int, rows: range, progress: float) -> Inputs:
        """Make some rows of the batch at `step`, on the host. No earlier call may affect them."""

    def weight(self, step: int) -> float:
        """Return how much the gradient of the batch at `step` counts, up to 1."""

    def held_out(self, model: Any, count: int) -> dict[str, float]:
        """Return the mean losses over up to `count` held-out samples."""

    def preview(self, model: Any) -> Image.Image: ...


def held_out_batches(
    shapes: Sequence[Hashable], config: TrainConfig, backend: Backend
) -> Iterator[tuple[np.ndarray, list[int]]]:
    """Split samples of these shapes into batches. Yield this host's rows, and the whole batch's.

    This host's may include repeats, which fill up the last batch of each shape.
    """
    size = _held_out_per_device(config, backend) * backend.num_replicas
    for places in batches_by_shape(shapes, size):
        yield np.resize(places, size)[backend.own_rows(range(size))], places


def _held_out_per_device(config: TrainConfig, backend: Backend) -> int:
    share = math.ceil((config.eval_batch_size or config.batch_size) / backend.num_replicas)
    return min(share, config.microbatch_size or share)


def within_memory(
    measure: Callable[[TrainConfig], Result],
    model: Trainable,
    config: TrainConfig,
    backend: Backend,
) -> Result:
    """Call `measure` with `config`, and again with a smaller microbatch if memory runs out."""
    limit = BatchLimit("measuring held-out samples", model, backend)
    wanted = _held_out_per_device(config, backend)
    return limit.run(lambda size: measure(replace(config, microbatch_size=size)), wanted)


@torch.no_grad()
def sample_losses(
    model: Trainable,
    inputs: Callable[[np.ndarray], Inputs],
    shapes: Sequence[Hashable],
    config: TrainConfig,
    backend: Backend,
) -> dict[str, np.ndarray]:
    """Return each of the model's losses, for each of the samples whose shapes are given."""

    def measure(config: TrainConfig) -> dict[str, np.ndarray]:
        found: dict[str, np.ndarray] = defaultdict(lambda: np.empty(len(shapes)))
        for rows, places in held_out_batches(shapes, config, backend):
            with backend.autocast():
                losses = model(*backend.put(inputs(rows)))
            backend.end_step()
            for name, each in losses.items():
                found[name][places] = backend.collect(each)[: len(places)].double().numpy()
        return dict(found)

    return within_memory(measure, model, config, backend)


def means(losses: dict[str, np.ndarray]) -> dict[str, float]:
    return {name: float(each.mean()) for name, each in losses.items()}
