"""One optimisation step. Nothing in it waits for the device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from infra.devices.backends import Backend
from tasks.training.config import TrainConfig
from tasks.training.optimizers import gradient
from tasks.training.sizing.halving import beyond_halving
from tasks.training.state import TrainState, derive_seed

Inputs = tuple[Any, ...]
"""The arguments of a model's `forward`."""
Scalars = dict[str, Tensor]

# In float16 an overflow halves the loss scale, and this many good steps double it.
_STEPS_TO_DOUBLE = 1000


def microbatches(config: TrainConfig, backend: Backend) -> list[range]:
    """Return the rows of a step's batch that this host loads, for each microbatch."""
    rows = range(config.batch_size)
    size = config.microbatch_size * backend.num_replicas if config.microbatch_size else len(rows)
    return [backend.own_rows(rows[start : start + size]) for start in rows[::size]]


def microbatch_size(config: TrainConfig, backend: Backend) -> int:
    """Return the samples that one device takes at once."""
    share = config.batch_size // backend.num_replicas
    return min(share, config.microbatch_size or share)


class TrainStep:
    """One step. A backend may trace its parts and replay them, so they use only tensors."""

    def __init__(self, state: TrainState, config: TrainConfig, backend: Backend, seed: int) -> None:
        self._state = state
        self._config = config
        self._backend = backend
        self._seed = seed
        self._parameters = list(state.optimizer.parameters.values())
        tensors = [*state.weights().values(), *state.other_tensors().values()]
        tensors += state.inherited_tensors().values()
        self._accumulates = len(microbatches(config, backend)) > 1
        # Gradients that pass from one program to the next have to be part of the state.
        self._keeps_gradients = self._accumulates and backend.fixed_shapes
        if self._keeps_gradients:
            for parameter in self._parameters:
                parameter.grad = backend.zeros_like(parameter)
                tensors.append(parameter.grad)
        self._run_accumulate = backend.program(self._accumulate, tensors)
        self._run_update = backend.program(self._update, tensors)
        self._run_both = backend.program(self._both, tensors)

    def __call__(self, batch: Sequence[Inputs], lr: float, weight: float = 1.0) -> Scalars:
        """Learn from a batch, given as microbatches on the device. The results stay there.

        `weight` scales the gradient once it has been clipped, which would otherwise undo it.
        """
        backend = self._backend
        record = self._state.record
        shares = []
        for number, inputs in enumerate(batch):
            backend.seed(derive_seed(self._seed, record.step, number))
            backend.reduce_gradients(number == len(batch) - 1)
            if self._accumulates:  # As one program, a compiler would unroll them all.
                shares.append(self._run_accumulate(inputs))
        scalars = backend.scalar(lr), backend.scalar(weight)
        if shares:
            results = self._run_update(shares, *scalars)
        else:
            results = self._run_both(batch[0], *scalars)
        record.step += 1
        return results

    def _both(self, inputs: Inputs, lr: Tensor | float, weight: Tensor | float) -> Scalars:
        return self._update([self._accumulate(inputs)], lr, weight)

    def _accumulate(self, inputs: Inputs) -> Scalars:
        """Add a microbatch's gradients, and return its shares of the batch's mean losses."""
        with self._backend.autocast():
            losses = self._state.model(*inputs)
        shares = {name: each.sum() / self._config.batch_size for name, each in losses.items()}
        self._backend.backward(shares["loss"] * self._loss_scale())
        return {name: each.detach() for name, each in shares.items()}

    @beyond_halving("updating the weights")  # Some may have changed, so it cannot be repeated.
    def _update(self, shares: list[Scalars], lr: Tensor | float, weight: Tensor | float) -> Scalars:
        """Clip the gradients and apply them, unless they or the loss are not finite."""
        state = self._state
        backend = self._backend
        clip_norm = self._config.clip_norm
        totals = {
            name: backend.sum_over_replicas(sum((each[name] for each in shares[1:]), first))
            for name, first in shares[0].items()
        }
        scale = self._loss_scale()
        norm = backend.norm([gradient(parameter) for parameter in self._parameters]) / scale
        skip = (~(norm + totals["loss"]).isfinite()).float()
        excess = (norm / clip_norm).clamp(min=1) if clip_norm else 1.0
        count = state.optimizer.state["count"].clone()
        state.optimizer.step(lr, scale * excess / weight, skip)
        state.average.update(count)
        state.model.zero_grad(set_to_none=not self._keeps_gradients)
        if backend.dtype == torch.float16:
            state.loss_scale.mul_(torch.where(skip > 0, 0.5, 2 ** (1 / _STEPS_TO_DOUBLE)))
        return totals | {"grad_norm": norm, "skipped": skip}

    def _loss_scale(self) -> Tensor:
        scale = self._state.loss_scale
        return scale if self._backend.dtype == torch.float16 else torch.ones_like(scale)
