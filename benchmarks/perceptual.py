"""A perceptual distance in the manner of LPIPS (Zhang et al., 2018), without learned weights.

It is the squared difference between unit-length features, averaged over places and summed over
the stem and the first two stages of an ImageNet ResNet-50. Images are first enlarged four times,
since the network's first steps would otherwise discard the detail in question.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import ResNetModel

_MEAN = torch.tensor([0.485, 0.456, 0.406])
_STD = torch.tensor([0.229, 0.224, 0.225])


class Perceptual:
    def __init__(self) -> None:
        self._network = ResNetModel.from_pretrained("microsoft/resnet-50").eval()

    @torch.no_grad()
    def distance(self, first: Tensor, second: Tensor) -> float:
        """Return the mean distance over pairs of uint8 [count, side, side, channels] images."""
        total = 0.0
        for a, b in zip(first.split(32), second.split(32), strict=True):
            for x, y in zip(self._features(a), self._features(b), strict=True):
                total += (x - y).square().sum(1).mean((1, 2)).sum().item()
        return total / len(first)

    def _features(self, images: Tensor) -> list[Tensor]:
        scaled = ((images / 255 - _MEAN) / _STD).movedim(-1, 1)
        found = [self._network.embedder(F.interpolate(scaled, scale_factor=4, mode="bilinear"))]
        for stage in self._network.encoder.stages[:2]:
            found.append(stage(found[-1]))
        return [F.normalize(each, dim=1) for each in found]
