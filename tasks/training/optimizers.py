"""Optimizers that can skip a step without the host asking the device whether to."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from infra.backends import Backend
from tasks.training.config import TrainConfig


class AdamW:
    def __init__(
        self, parameters: Mapping[str, nn.Parameter], config: TrainConfig, backend: Backend
    ) -> None:
        self._parameters, self._config = parameters, config
        self.state: dict[str, Tensor] = {"count": torch.zeros((), device=backend.device)}
        for name, parameter in parameters.items():
            self.state[f"mean.{name}"] = torch.zeros_like(parameter)
            self.state[f"square.{name}"] = torch.zeros_like(parameter)

    @torch.no_grad()
    def step(self, lr: float, divisor: Tensor, skip: Tensor) -> None:
        """Apply the gradients divided by `divisor`, unless `skip` is 1. Both are scalars."""
        config, count = self._config, self.state["count"]
        for decays in (True, False):
            group = {n: p for n, p in self._parameters.items() if (p.ndim > 1) == decays}
            adamw(
                list(group.values()),
                [gradient(parameter) for parameter in group.values()],
                [self.state[f"mean.{name}"] for name in group],
                [self.state[f"square.{name}"] for name in group],
                [],
                list(count.repeat(len(group))),
                fused=True,
                grad_scale=divisor,
                found_inf=skip,
                amsgrad=False,
                beta1=config.beta1,
                beta2=config.beta2,
                lr=lr,
                weight_decay=config.weight_decay if decays else 0.0,
                eps=config.epsilon,
                maximize=False,
            )
        count += 1 - skip


def gradient(parameter: Tensor) -> Tensor:
    assert parameter.grad is not None, "every parameter takes part in the loss"
    return parameter.grad


OPTIMIZERS = {"adamw": AdamW}
