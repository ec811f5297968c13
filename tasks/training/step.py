"""One optimisation step. Nothing in it waits for the device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from infra.backends import Backend
from tasks.training.config import TrainConfig
from tasks.training.optimizers import gradient
from tasks.training.state import TrainState, derive_seed

Inputs = tuple[Any, ...]
"""The arguments of a model's `forward`."""

# In float16 an overflow halves the loss scale, and this many good steps double it.
_STEPS_TO_DOUBLE = 1000


def microbatches(config: TrainConfig, backend: Backend) -> list[range]:
    """The rows of a step's batch that this host loads, for each microbatch."""
    rows = range(config.batch_size)
    size = config.microbatch_size * backend.num_replicas if config.microbatch_size else len(rows)
    return [backend.own_rows(rows[start : start + size]) for start in rows[::size]]


def train_step(
    state: TrainState,
    batch: Sequence[Inputs],
    lr: float,
    config: TrainConfig,
    backend: Backend,
    seed: int,
) -> dict[str, Tensor]:
    """Learn from a batch, given as microbatches on the device. Returns scalars on the device."""
    scale = (
        state.loss_scale if backend.dtype == torch.float16 else torch.ones_like(state.loss_scale)
    )
    totals: dict[str, Tensor] = {}
    for number, inputs in enumerate(batch):
        backend.seed(derive_seed(seed, state.record.step, number))
        with backend.autocast():
            losses = state.model(*inputs)
        shares = {name: each.sum() / config.batch_size for name, each in losses.items()}
        backend.backward(shares["loss"] * scale)
        totals = {name: totals.get(name, 0.0) + each.detach() for name, each in shares.items()}
        if len(batch) > 1:  # Or a compiler would unroll them all into one program.
            backend.end_step()
    totals = {name: backend.sum_over_replicas(each) for name, each in totals.items()}

    norm = backend.norm([gradient(parameter) for parameter in state.model.parameters()]) / scale
    skip = (~(norm + totals["loss"]).isfinite()).float()
    excess = (norm / config.clip_norm).clamp(min=1) if config.clip_norm else 1.0
    state.optimizer.step(lr, scale * excess, skip)
    state.model.zero_grad()
    if backend.dtype == torch.float16:
        state.loss_scale.mul_(torch.where(skip > 0, 0.5, 2 ** (1 / _STEPS_TO_DOUBLE)))
    state.record.step += 1
    results = totals | {"grad_norm": norm, "skipped": skip}
    backend.end_step()
    return results
