"""Optimizers that can skip a step without the host asking the device whether to.

They compute on each process's own part of a weight. In `step`, the gradients are divided by
`divisor`, and nothing changes if `skip` is 1. Both are scalars on the device.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from infra.devices.backends import Backend
from models.interfaces import Trainable
from models.layers.onednn import fastest_matmuls
from tasks.training.config import TrainConfig

_MOMENTUM = 0.95
_QUINTIC = (3.4445, -4.7750, 2.0315)  # The coefficients of Muon's Newton-Schulz iteration.
_ADAMW_RMS = 0.2  # The usual size of an update of AdamW's, which Muon matches.
_MAX_STACKED_VALUES = 2**24
_MAX_SHARERS = 8  # Every process holds the matrices of all that share the work.


class Slot(NamedTuple):
    """A tensor of an optimizer's state. Without a shape it is like its weight, and split alike."""

    name: str
    shape: tuple[int, ...] | None = None


class Optimizer:
    """Holds the state of the trained parameters, by names such as `mean.norm.weight`."""

    def __init__(self, model: Trainable, config: TrainConfig, backend: Backend) -> None:
        self.parameters = {n: p for n, p in model.named_parameters() if p.requires_grad}
        self._config = config
        self._backend = backend
        in_blocks = names_in_blocks(model)
        self.state: dict[str, Tensor] = {"count": backend.zeros(())}
        for name, parameter in self.parameters.items():
            for slot, shape in self.slots(parameter.shape, name in in_blocks):
                zeros = backend.zeros_like(parameter) if shape is None else backend.zeros(shape)
                self.state[f"{slot}.{name}"] = zeros

    @staticmethod
    def slots(shape: Sequence[int], in_block: bool) -> list[Slot]:
        """List the state that a weight of this shape needs."""
        raise NotImplementedError

    @torch.no_grad()
    def step(self, lr: Tensor | float, divisor: Tensor, skip: Tensor) -> None:
        self._update(lr, divisor, skip)
        self.state["count"].add_(1 - skip)

    def _update(self, lr: Tensor | float, divisor: Tensor, skip: Tensor) -> None:
        raise NotImplementedError

    def _own(self, tensor: Tensor) -> Tensor:
        return self._backend.local(tensor)[0]

    def _slot(self, slot: str, name: str) -> Tensor:
        return self._own(self.state[f"{slot}.{name}"])

    def _gradient(self, name: str, divisor: Tensor, skip: Tensor) -> Tensor:
        return torch.where(skip > 0, 0.0, self._own(gradient(self.parameters[name])) / divisor)

    def _decay(self, name: str) -> float:
        return self._config.weight_decay if self.parameters[name].ndim > 1 else 0.0


class AdamW(Optimizer):
    @staticmethod
    def slots(shape: Sequence[int], in_block: bool) -> list[Slot]:
        return [Slot("mean"), Slot("square")]

    def _update(self, lr: Tensor | float, divisor: Tensor, skip: Tensor) -> None:
        # A subclass updates the weights that have no running square.
        names = [name for name in self.parameters if f"square.{name}" in self.state]
        if not self._backend.has_fused_optimizer:
            self._plain(names, lr, divisor, skip)
            return
        for decay in {self._decay(name) for name in names}:
            self._fused([n for n in names if self._decay(n) == decay], lr, decay, divisor, skip)

    def _plain(self, names: list[str], lr: Tensor | float, divisor: Tensor, skip: Tensor) -> None:
        config = self._config
        is_taken = 1 - skip  # Every change is multiplied by this, in place of a branch.
        count = self.state["count"] + 1
        mean_bias = 1 - config.beta1**count
        square_bias = 1 - config.beta2**count
        mean_pace = is_taken * (1 - config.beta1)
        square_pace = is_taken * (1 - config.beta2)
        rate = is_taken * lr
        for name in names:
            weight = self._own(self.parameters[name])
            fresh = self._gradient(name, divisor, skip)
            mean = self._slot("mean", name)
            square = self._slot("square", name)
            mean.add_(mean_pace * (fresh - mean))
            square.add_(square_pace * (fresh.square() - square))
            update = mean / mean_bias / ((square / square_bias).sqrt() + config.epsilon)
            weight.sub_(rate * (update + self._decay(name) * weight))

    def _fused(
        self, names: list[str], lr: Tensor | float, decay: float, divisor: Tensor, skip: Tensor
    ) -> None:
        adamw(
            [self._own(self.parameters[name]) for name in names],
            [self._own(gradient(self.parameters[name])) for name in names],
            [self._slot("mean", name) for name in names],
            [self._slot("square", name) for name in names],
            [],
            list(self.state["count"].repeat(len(names))),
            fused=True,
            grad_scale=divisor,
            found_inf=skip,
            amsgrad=False,
            beta1=self._config.beta1,
            beta2=self._config.beta2,
            lr=lr,
            weight_decay=decay,
            eps=self._config.epsilon,
            maximize=False,
        )


class Muon(AdamW):
    """Orthogonalised momentum (Jordan et al., 2024) in a model's blocks; AdamW elsewhere.

    Updates are scaled to about the size of AdamW's, so both take the same learning rate.
    """

    @staticmethod
    def slots(shape: Sequence[int], in_block: bool) -> list[Slot]:
        return [Slot("mean")] if in_block and len(shape) > 1 else AdamW.slots(shape, in_block)

    def _update(self, lr: Tensor | float, divisor: Tensor, skip: Tensor) -> None:
        super()._update(lr, divisor, skip)
        by_shape: dict[tuple[int, ...], list[str]] = {}
        for name, parameter in self.parameters.items():
            if f"square.{name}" not in self.state:
                by_shape.setdefault(tuple(parameter.shape), []).append(name)
        for shape, names in by_shape.items():
            count = max(1, _MAX_STACKED_VALUES // math.prod(shape))
            count *= min(self._backend.hosts.count, _MAX_SHARERS)
            for start in range(0, len(names), count):
                self._update_matrices(names[start : start + count], lr, divisor, skip)

    def _update_matrices(
        self, names: list[str], lr: Tensor | float, divisor: Tensor, skip: Tensor
    ) -> None:
        """Update some matrices of one shape. Each is needed whole."""
        rate = (1 - skip) * lr
        pace = (1 - skip) * (1 - _MOMENTUM)
        directions = []
        for name in names:
            # A skipped step has a pace and a rate of 0, so its gradient only has to be finite.
            fresh = (self._own(gradient(self.parameters[name])) / divisor).nan_to_num_(0, 0, 0)
            mean = self._slot("mean", name).lerp_(fresh, pace)
            direction = fresh.lerp_(mean, _MOMENTUM)  # Nesterov's momentum.
            directions.append(self._backend.join_parts(direction, self.parameters[name]))
        matrices = torch.stack(directions).flatten(2)  # A convolution has a row for each output.
        if self._backend.dtype == torch.bfloat16:  # The iteration is stable in it.
            matrices = matrices.bfloat16()
        scale = _ADAMW_RMS * max(matrices.shape[1:]) ** 0.5
        updates = self._backend.map_shared(orthogonalise, matrices).float() * (rate * scale)
        kept = 1 - rate * self._config.weight_decay
        for name, update in zip(names, updates.unflatten(2, directions[0].shape[1:]), strict=True):
            weight, box = self._backend.local(self.parameters[name])
            weight.mul_(kept).sub_(update[box])


class Adafactor(Optimizer):
    """Shazeer and Stern (2018): a matrix's squared gradients are kept as row and column means."""

    @staticmethod
    def slots(shape: Sequence[int], in_block: bool) -> list[Slot]:
        if len(shape) < 2:
            return [Slot("square")]
        return [Slot("rows", (shape[0], *[1] * (len(shape) - 1))), Slot("columns", (1, *shape[1:]))]

    def _update(self, lr: Tensor | float, divisor: Tensor, skip: Tensor) -> None:
        config = self._config
        is_taken = 1 - skip  # Every change is multiplied by this, in place of a branch.
        pace = is_taken * (self.state["count"] + 1) ** -0.8
        rate = is_taken * lr
        floor = config.epsilon**2
        for name, parameter in self.parameters.items():
            weight, box = self._backend.local(parameter)
            fresh = self._gradient(name, divisor, skip)
            squares = fresh.square()
            if parameter.ndim < 2:
                mean = self._slot("square", name)
                update = fresh * (mean.add_(pace * (squares - mean)) + floor).rsqrt()
            else:
                rows = self._slot("rows", name)
                columns = self._slot("columns", name)
                for mean in (rows, columns):
                    mean.add_(pace * (self._means(squares, parameter, mean.shape) - mean))
                shares = (rows + floor) / (rows.mean() + floor)
                update = fresh * shares[box[0]].rsqrt() * (columns[0][box[1:]] + floor).rsqrt()
            size = self._rms(weight, parameter).clamp(min=config.min_weight_size)
            update = update * (size / self._rms(update, parameter).clamp(min=1))
            weight.sub_(rate * (update + self._decay(name) * weight))

    def _means(self, values: Tensor, parameter: Tensor, shape: torch.Size) -> Tensor:
        """Average over the whole weight, along the dimensions where `shape` is 1."""
        box = self._backend.local(parameter)[1]
        along = [dim for dim, size in enumerate(shape) if size == 1]
        sums = values.sum(along, keepdim=True)
        if sums.shape != shape:  # This process has only some of the rows or columns.
            place = tuple(slice(None) if dim in along else side for dim, side in enumerate(box))
            own_sums = sums
            sums = own_sums.new_zeros(shape)
            sums[place] = own_sums
        return self._backend.sum_over_parts(sums, parameter) * (shape.numel() / parameter.numel())

    def _rms(self, values: Tensor, parameter: Tensor) -> Tensor:
        total = self._backend.sum_over_parts(values.square().sum(), parameter)
        return (total / parameter.numel()).sqrt()


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of [count, rows, columns] near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x = matrices / matrices.square().sum((1, 2), keepdim=True).sqrt().clamp(min=1e-7)
    a, b, c = _QUINTIC
    with fastest_matmuls() if x.is_cpu else nullcontext():
        for _ in range(5):
            gram = torch.bmm(x, x.mT)
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def names_in_blocks(model: Trainable) -> set[str]:
    inside = {id(parameter) for block in model.blocks() for parameter in block.parameters()}
    return {name for name, parameter in model.named_parameters() if id(parameter) in inside}


def gradient(parameter: Tensor) -> Tensor:
    """Return a parameter's gradient. An adapter of a layer whose output is unused has zeros."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


OPTIMIZERS: dict[str, type[Optimizer]] = {"adamw": AdamW, "muon": Muon, "adafactor": Adafactor}
