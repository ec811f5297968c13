"""An autoencoder together with the networks that judge its reconstructions in training."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ...config import LossConfig
from ...interfaces import Autoencoder, Estimate, Trainable, count_parameters
from ...layers.lowering import channel_norm, enlarge, pixel_unshuffle
from .discriminator import Balance, Discriminator
from .resnet import WIDTHS, ResNet, folded

_PATCH = 4
_DISCRIMINATOR_WIDTH = 64
_PIXELS_SHARE = 0.5  # Of the adversarial weight, for the discriminator that sees pixels.
_HINGE_SCALE = 0.1  # Keeps the discriminators from taking up the clipped gradient's norm.


class PerceptualTokenizer(Trainable):
    """Trains an autoencoder against a frozen ResNet's features, and against discriminators.

    As in Projected GAN (Sauer et al., 2021), discriminators look at each stage of the frozen
    network, where they learn in minutes what one on pixels alone takes hours to.
    """

    METHODS = ("encode", "decode")
    NEEDS_FLOAT32 = True

    def __init__(
        self,
        tokenizer: Autoencoder,
        loss: LossConfig,
        read: Callable[[str], Tensor],
    ) -> None:
        """`read` gives the tensors of a ResNet-18, by their names in `transformers`."""
        super().__init__()
        self.tokenizer = tokenizer
        self._loss = loss
        self._read = read
        channels = tokenizer.spec.image["channels"]
        widths = (channels * _PATCH**2, *WIDTHS) if loss.adversarial_weight else ()
        with torch.device("meta"):
            self.network = ResNet()
            self.discriminators = nn.ModuleList(
                Discriminator(width, _DISCRIMINATOR_WIDTH) for width in widths
            )

    def exported_model(self) -> Trainable:
        return self.tokenizer

    def blocks(self) -> list[nn.Module]:
        return [*self.tokenizer.blocks(), *self.discriminators]

    def initial_value(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        part, _, own = name.partition(".")
        if part == "tokenizer":
            return self.tokenizer.initial_value(own, shape, generator)
        if part == "network":
            return folded(own, self._read)
        if name.endswith("bias"):
            return torch.zeros(shape)
        return torch.randn(shape, generator=generator) / math.sqrt(shape[1:].numel())

    def estimate(
        self, text_length: float = 0, value_bytes: int = 4, tensor_parallel_size: int = 1
    ) -> Estimate:
        """Count three passes of the ResNet, and three each way of every discriminator."""
        own = self.tokenizer.estimate(0, value_bytes)
        num_pixels = math.prod(self.tokenizer.spec.image_shape[:2])
        area = num_pixels * self._loss.enlarge**2
        areas = [area / 4**level for level in (2, 3, 4)]
        stages = zip([self.network.stem, *self.network.stages], [area / 4, *areas], strict=True)
        flops = sum(6 * count_parameters([stage]) * each for stage, each in stages)
        judges = zip(self.discriminators, [num_pixels / _PATCH**2, *areas], strict=False)
        flops += sum(12 * count_parameters([judge]) * each for judge, each in judges)
        kept = 3 * area / 4 * WIDTHS[0] + 16 * sum(map(math.prod, zip(areas, WIDTHS, strict=True)))
        return own._replace(flops=own.flops + flops, rest=own.rest + value_bytes * kept)

    def forward(
        self, pixels: Tensor, temperature: Tensor, ratio: Tensor, *keys: Tensor
    ) -> dict[str, Tensor]:
        """Return each image's losses. `ratio` is the adversarial weight, and `keys` are passed on.

        Both sides learn from the gradient of "loss", whose value leaves their contest out.
        """
        target, signal, loss = self.tokenizer.reconstruct(pixels, temperature, *keys)
        with torch.no_grad():
            reals = self._features(target)
        judged = []
        if self.discriminators:
            signal, copy = Balance.apply(signal, ratio * _PIXELS_SHARE)
            patches = (2 * pixel_unshuffle(each, _PATCH) for each in (copy, target))
            judged.append(self.discriminators[0](*patches))
        distances = []
        for level, (fake, real) in enumerate(zip(self._features(signal), reals, strict=True), 1):
            if self.discriminators:
                fake, copy = Balance.apply(fake, ratio)
                judged.append(self.discriminators[level](copy, real))
            distances.append((fake - real).float().square().mean((1, 2, 3)))
        losses = {"perceptual_loss": torch.stack(distances).mean(0)}
        loss = loss + self._loss.perceptual_weight * losses["perceptual_loss"]
        if judged:
            both = torch.stack(judged).mean(0)
            losses["discriminator_loss"] = both[:, 1]
            loss = loss + _HINGE_SCALE * (both - both.detach()).sum(1)
        return {"loss": loss} | losses

    def encode(self, pixels: Tensor) -> Tensor:
        return self.tokenizer.encode(pixels)

    def decode(self, latents: Tensor) -> Tensor:
        return self.tokenizer.decode(latents)

    def _features(self, signal: Tensor) -> list[Tensor]:
        return [channel_norm(each) for each in self.network(enlarge(signal, self._loss.enlarge))]
