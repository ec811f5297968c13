"""A patch discriminator that learns in the same backward pass as the model that it judges."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...layers import Conv2d

_SLOPE = 0.2


class Discriminator(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.first = Conv2d(inputs, width, 3, padding=1)
        self.second = Conv2d(width, width, 3, stride=2, padding=1)
        self.out = Conv2d(width, 1, 1)

    def forward(self, fake: Tensor, real: Tensor) -> Tensor:
        """Return [batch, 2] losses: that of fooling the discriminator, and its own hinge loss.

        The gradient of the first reaches only `fake`, and that of the second only these weights.
        """
        fooling = -self._logits(fake, learns=False)
        hinge = F.relu(1 - self._logits(real, learns=True))
        hinge = hinge + F.relu(1 + self._logits(fake.detach(), learns=True))
        return torch.stack([fooling.mean(1), hinge.mean(1) / 2], 1)

    def _logits(self, x: Tensor, learns: bool) -> Tensor:
        for conv in (self.first, self.second, self.out):
            assert conv.bias is not None
            weight, bias = (p if learns else p.detach() for p in (conv.weight, conv.bias))
            x = F.conv2d(x, weight, bias, conv.stride, conv.padding)
            x = x if conv is self.out else F.leaky_relu(x, _SLOPE)
        return x.flatten(1).float()


class Balance(torch.autograd.Function):
    """Two copies of a tensor. The second's gradient is scaled to `ratio` times the first's norm.

    This is VQGAN's adaptive weight (Esser et al., 2021), taken for each image, so that it needs no
    second backward pass and does not depend on how a batch is split.
    """

    @staticmethod
    def forward(context: Any, x: Tensor, ratio: Tensor) -> tuple[Tensor, Tensor]:
        context.save_for_backward(ratio)
        return x.view_as(x), x.view_as(x)

    @staticmethod
    def backward(context: Any, first: Tensor, second: Tensor) -> tuple[Tensor, None]:
        wanted, found = (
            each.float().square().sum((1, 2, 3), keepdim=True).sqrt() for each in (first, second)
        )
        scale = context.saved_tensors[0] * wanted / found.clamp(min=1e-20)
        return (first + second * scale).to(first.dtype), None
