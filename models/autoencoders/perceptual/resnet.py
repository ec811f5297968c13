"""The first three stages of a frozen ResNet-18, with each batch norm folded into its convolution.

It reads the weights of a `transformers` ResNet, a library that a TPU VM does not have.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...layers import Conv2d

WIDTHS = (64, 128, 256)
# The mean and the deviation of ImageNet's colours.
_MEAN = (0.485, 0.456, 0.406)
_STD = (0.229, 0.224, 0.225)
_BATCH_NORM_EPSILON = 1e-5


class Block(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        stride = width // inputs
        self.layer = nn.ModuleList(
            [Conv2d(inputs, width, 3, stride, padding=1), Conv2d(width, width, 3, padding=1)]
        )
        self.shortcut = Conv2d(inputs, width, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.shortcut(x) + self.layer[1](F.relu(self.layer[0](x))))


class ResNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = Conv2d(3, WIDTHS[0], 7, stride=2, padding=3)
        self.stages = nn.ModuleList(
            nn.Sequential(Block(inputs, width), Block(width, width))
            for inputs, width in zip((WIDTHS[0], *WIDTHS), WIDTHS, strict=False)
        )
        self.requires_grad_(False)

    def forward(self, signal: Tensor) -> list[Tensor]:
        """Return each stage's features of grey or RGB images in [-1, 1]."""
        colours = zip(signal.expand(-1, 3, -1, -1).unbind(1), _MEAN, _STD, strict=True)
        x = torch.stack([(x + 1 - 2 * mean) / (2 * std) for x, mean, std in colours], -1)
        x = F.max_pool2d(F.relu(self.stem(x.movedim(-1, 1))), 3, stride=2, padding=1)
        features = []
        for stage in self.stages:
            x = stage(x)
            features.append(x)
        return features


def folded(name: str, read: Callable[[str], Tensor]) -> Tensor:
    """Compute a `ResNet`'s parameter, from tensors by their names in `transformers`."""
    layer, _, kind = name.rpartition(".")
    if layer == "stem":
        layer = "embedder.embedder"
    else:
        _, stage, rest = layer.split(".", 2)
        layer = f"encoder.stages.{stage}.layers.{rest}"
    gain, shift, mean, variance = (
        read(f"{layer}.normalization.{each}").float()
        for each in ("weight", "bias", "running_mean", "running_var")
    )
    scale = gain * (variance + _BATCH_NORM_EPSILON).rsqrt()
    if kind == "bias":
        return shift - mean * scale
    return read(f"{layer}.convolution.weight").float() * scale[:, None, None, None]
