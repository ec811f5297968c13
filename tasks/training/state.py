"""The training state: everything that a checkpoint holds."""

import functools
import logging
import math
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from infra.devices.backends import Backend
from models.interfaces import Trainable
from models.io import lora
from models.io.weights import Box, Weights, named_tensors
from tasks.training.averaging import Average
from tasks.training.config import TrainConfig
from tasks.training.optimizers import OPTIMIZERS, Optimizer

_log = logging.getLogger(__name__)

_FIRST_LOSS_SCALE = 2.0**12


@dataclass
class Record:
    """The part of the state that is JSON."""

    step: int = 0
    seconds: float = 0.0
    step_seconds: float = 0.0
    """Of those, the time in steps or waiting for the device to finish them."""
    num_skipped: int = 0
    recently_skipped: list[int] = field(default_factory=list)
    curves: list[dict[str, Any]] = field(default_factory=list)
    kept_steps: list[int] = field(default_factory=list)
    """The step at which each milestone of the run was reached. Those checkpoints are kept."""

    def best_steps(self) -> list[int]:
        """List the steps that were evaluated, from the lowest held-out loss to the highest."""
        losses = {p["step"]: p["held_out_loss"] for p in self.curves if "held_out_loss" in p}
        return sorted(losses, key=lambda at: losses[at] if math.isfinite(losses[at]) else math.inf)

    def evaluations_since_best(self) -> int:
        steps = self.best_steps()
        return sum(step > steps[0] for step in steps)


@dataclass
class TrainState:
    model: Trainable
    optimizer: Optimizer
    average: Average
    loss_scale: Tensor
    """Used in float16 alone, where small gradients would vanish."""
    record: Record = field(default_factory=Record)
    best_step: int | None = None
    """The step that the weights are from, once they have been chosen by held-out loss."""

    @classmethod
    def allocate(cls, model: Trainable, config: TrainConfig, backend: Backend) -> "TrainState":
        """Make the state of a model that is on the meta device. Its weights get no values yet."""
        recomputes = config.activation_checkpointing is True
        place(model, backend, config.recomputed_share if recomputes else 0)
        optimizer = OPTIMIZERS[config.optimizer](model, config, backend)
        average = Average(model, config.ema_decay, backend)
        return cls(model, optimizer, average, backend.put(torch.tensor(_FIRST_LOSS_SCALE)))

    def weights(self) -> dict[str, Tensor]:
        """Return the weights that training would give if it ended now."""
        inherited = self.model.inherited_tensor_names
        tensors = named_tensors(self.model.exported_model())
        own = {name: tensor for name, tensor in tensors.items() if name not in inherited}
        return own | self.average.tensors

    def inherited_tensors(self) -> dict[str, Tensor]:
        """Return the tensors that stay the parent's, which no checkpoint holds."""
        inherited = self.model.inherited_tensor_names
        return {name: each for name, each in named_tensors(self.model).items() if name in inherited}

    def other_tensors(self) -> dict[str, Tensor]:
        """Return what resuming needs besides `weights`, such as the weights behind an average."""
        kept = {id(each) for each in named_tensors(self.model.exported_model()).values()}
        kept -= {id(each) for each in self.average.live.values()}
        rest = {f"model.{n}": t for n, t in named_tensors(self.model).items() if id(t) not in kept}
        return self.optimizer.state | rest | {"loss_scale": self.loss_scale}


def place(model: Trainable, backend: Backend, recompute: float = 0) -> None:
    """Give a model on the meta device memory on the mesh. `recompute` is a share of its blocks."""
    model.cast_frozen_weights(backend.dtype)
    model.attend_with(backend.attention_kernel)
    backend.prepare(model, recompute)


def load(model: Trainable, weights: Weights, backend: Backend) -> None:
    """Give a model on the meta device these weights, for inference."""
    if model.IS_PUBLISHED_IN_16_BITS:  # Only frozen weights are held in 16 bits.
        model.requires_grad_(False)
    place(model, backend)
    fill_from(weights, named_tensors(model), backend)
    backend.end_step()
    model.eval()


def derive_seed(*numbers: int) -> int:
    """Return a 32-bit seed for one purpose, unrelated to that of any other."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def initialise(
    model: Trainable, seed: int, backend: Backend, parent: Weights | None = None
) -> None:
    """Fill each tensor from `parent`, or else from the seed and its name, whatever the mesh."""

    @functools.lru_cache(maxsize=1)  # A host makes one tensor whole at a time, and keeps its boxes.
    def draw(name: str, shape: torch.Size) -> Tensor:
        generator = torch.Generator().manual_seed(derive_seed(seed, zlib.crc32(name.encode())))
        initial_value = lora.initial_value if lora.is_adapter(name) else model.initial_value
        return initial_value(name, shape, generator)

    def read(name: str, shape: torch.Size, box: Box) -> Tensor:
        if parent is not None and name in parent:
            return parent.read(name, shape, box)
        return draw(name, shape)[box]

    tensors = named_tensors(model)
    plain = [name for name in tensors if not lora.is_adapter(name)]
    if parent is not None and (lacked := [name for name in plain if name not in parent]):
        message = "The parent lacks %d of the model's tensors, which start anew: %s."
        _log.warning(message, len(lacked), ", ".join(lacked))
    for name, tensor in tensors.items():
        backend.fill(tensor, functools.partial(read, name, tensor.shape))


def fill_from(stored: Weights, tensors: dict[str, Tensor], backend: Backend) -> None:
    for name, tensor in tensors.items():
        backend.fill(tensor, functools.partial(stored.read, name, tensor.shape))
