"""An exponential moving average (EMA) of a model's weights."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from infra.devices.backends import Backend
from models.interfaces import Trainable

# Until the decay takes over, the average reaches back about a tenth of the steps so far.
_WARMUP = 9


def averaged_parameters(model: Trainable, decay: float | None) -> dict[str, Tensor]:
    named = model.exported_model().named_parameters() if decay else ()
    return {name: parameter for name, parameter in named if parameter.requires_grad}


class Average:
    """The moving average of the trained weights. Without a decay it holds and does nothing."""

    def __init__(self, model: Trainable, decay: float | None, backend: Backend) -> None:
        self._least_pace = 1 - (decay or 0)
        self._backend = backend
        self.live = averaged_parameters(model, decay)
        self.tensors = {name: backend.zeros_like(each) for name, each in self.live.items()}

    @torch.no_grad()
    def update(self, count: Tensor) -> None:
        """Move towards the weights, after `count` earlier updates. The first one copies them."""
        pace = (_WARMUP / (_WARMUP + count)).clamp(min=self._least_pace)
        for name, average in self.tensors.items():
            own_average, _ = self._backend.local(average)
            own_weight, _ = self._backend.local(self.live[name])
            own_average.lerp_(own_weight, pace)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Have the model compute with the average inside this context."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def adopt(self) -> None:
        """Give the model the average for good."""
        self._swap()
        self.tensors = self.live

    def _swap(self) -> None:
        for name, average in self.tensors.items():
            self._backend.swap(average, self.live[name])
