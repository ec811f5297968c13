"""Optimizers that can skip a step without the host asking the device whether to."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from infra.backends import Backend
from tasks.training.config import TrainConfig

_MOMENTUM = 0.95
_QUINTIC = (3.4445, -4.7750, 2.0315)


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


class Muon(AdamW):
    """Orthogonalised momentum (Jordan et al., 2024) in a transformer's blocks; AdamW elsewhere.

    Updates are scaled to about the size of AdamW's, so both take the same learning rate.
    """

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], config: TrainConfig, backend: Backend
    ) -> None:
        matrices = {n: p for n, p in parameters.items() if n.startswith("layers.") and p.ndim == 2}
        super().__init__(
            {n: p for n, p in parameters.items() if n not in matrices}, config, backend
        )
        self._by_shape: dict[tuple[int, ...], dict[str, nn.Parameter]] = {}
        for name, parameter in matrices.items():
            self.state[f"mean.{name}"] = torch.zeros_like(parameter)
            self._by_shape.setdefault(tuple(parameter.shape), {})[name] = parameter

    @torch.no_grad()
    def step(self, lr: float, divisor: Tensor, skip: Tensor) -> None:
        super().step(lr, divisor, skip)
        rate, pace = (1 - skip) * lr, (1 - skip) * (1 - _MOMENTUM)
        for shape, group in self._by_shape.items():
            ahead = []
            for name, parameter in group.items():
                fresh = (gradient(parameter) / divisor).nan_to_num_(0, 0, 0)
                ahead.append(fresh.lerp(self.state[f"mean.{name}"].lerp_(fresh, pace), _MOMENTUM))
            updates = orthogonalise(torch.stack(ahead)) * (0.2 * max(shape) ** 0.5)
            for parameter, update in zip(group.values(), updates, strict=True):
                parameter.sub_(rate * update.add_(parameter, alpha=self._config.weight_decay))


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of [count, rows, columns] near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    a, b, c = _QUINTIC
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def gradient(parameter: Tensor) -> Tensor:
    assert parameter.grad is not None, "every parameter takes part in the loss"
    return parameter.grad


OPTIMIZERS = {"adamw": AdamW, "muon": Muon}
