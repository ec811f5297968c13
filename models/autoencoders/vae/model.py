"""A fully convolutional autoencoder around a quantizer, or around a normal distribution."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...examples import NoiseKey
from ...interfaces import Autoencoder, Estimate
from ...layers import Conv2d
from ...layers.lowering import channel_norm, pixel_shuffle, pixel_unshuffle
from ...spec import AutoencoderSpec
from .quantizers import create_quantizer
from .quantizers.gaussian import hashed_keys


class Residual(nn.Module):
    def __init__(self, channels: int, norm: bool) -> None:
        super().__init__()
        self.norm = norm
        self.inner = Conv2d(channels, channels, 3, padding=1)
        self.out = Conv2d(channels, channels, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        hidden = channel_norm(x) if self.norm else x
        hidden = self.inner(F.silu(hidden))
        return x + self.out(F.silu(hidden))


class Down(nn.Module):
    """Halve the side, then refine."""

    def __init__(self, inputs: int, channels: int, num_layers: int, norm: bool) -> None:
        super().__init__()
        self.halve = Conv2d(inputs, channels, 4, stride=2, padding=1)
        self.refine = nn.Sequential(*(Residual(channels, norm) for _ in range(num_layers - 1)))

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(self.refine(self.halve(x)))


class Up(nn.Module):
    """Refine, then double the side with a pixel shuffle."""

    def __init__(self, channels: int, outputs: int, num_layers: int, norm: bool) -> None:
        super().__init__()
        self.refine = nn.Sequential(*(Residual(channels, norm) for _ in range(num_layers - 1)))
        self.expand = Conv2d(channels, 4 * outputs, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return pixel_shuffle(self.expand(F.silu(self.refine(x))), 2)


class Vae(Autoencoder):
    def __init__(self, spec: AutoencoderSpec) -> None:
        super().__init__(spec)
        config = spec.config
        self.config = config
        channels = spec.image["channels"]
        widths = [channels * config.stack_factor**2] + [width for _, width in config.stages]
        depths = [num_layers for num_layers, _ in config.stages]
        stages = list(zip(widths, widths[1:], depths, strict=False))
        norm = config.norm
        extra = config.extra_decoder_layers
        self.quantizer = create_quantizer(config)
        self.encoder = nn.Sequential(*(Down(*stage, norm) for stage in stages))
        self.to_latent = Conv2d(widths[-1], self.quantizer.input_dim, 1)
        self.from_latent = Conv2d(self.quantizer.output_dim, widths[-1], 3, padding=1)
        self.decoder = nn.Sequential(
            *(Up(wide, thin, depth + extra, norm) for thin, wide, depth in reversed(stages))
        )

    def blocks(self) -> list[nn.Module]:
        return [*self.encoder, *self.decoder]

    def initial_value(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        if name.endswith(("bias", "normalisation.mean")):
            return torch.zeros(shape)
        if name.endswith("normalisation.std"):
            return torch.ones(shape)
        noise = torch.randn(shape, generator=generator)
        if "codebook" in name:
            return noise
        if self.config.norm and name.endswith("expand.weight"):
            # A pixel shuffle then starts as plain enlarging, which makes no checkerboard (ICNR).
            area = 4 * self.config.stack_factor**2 if f".{len(self.decoder) - 1}." in name else 4
            noise = noise[::area].repeat_interleave(area, 0)
        # Residual branches and the last layer start small, so that depth does not add variance.
        small = name.endswith((".out.weight", f"decoder.{len(self.decoder) - 1}.expand.weight"))
        return noise * (0.1 if small else math.sqrt(2)) / math.sqrt(shape[1:].numel())

    def noise_inputs(self, keys: Sequence[NoiseKey]) -> tuple[Tensor, ...]:
        # Gumbel noise is drawn by the backend instead, as it was for the models that are stored.
        return (hashed_keys(keys),) if self.spec.latents.is_continuous else ()

    def forward(self, pixels: Tensor, temperature: Tensor, *keys: Tensor) -> dict[str, Tensor]:
        """Return the training loss of each image. `keys` are what `noise_inputs` gave."""
        return {"loss": self.reconstruct(pixels, temperature, *keys)[2]}

    def reconstruct(
        self, pixels: Tensor, temperature: Tensor, *keys: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        target = _to_signal(pixels)
        vectors, penalty = self.quantizer(self._features(target), temperature, *keys)
        signal = self._signal(vectors).float()
        # Decoding clips, so going beyond pure black or white is no error.
        signal = torch.where((target.abs() == 1) & (signal * target > 1), target, signal)
        return target, signal, (signal - target).square().mean((1, 2, 3)) + penalty

    def encode(self, pixels: Tensor) -> Tensor:
        return self.quantizer.codes(self._features(_to_signal(pixels)))

    def decode(self, latents: Tensor) -> Tensor:
        signal = self._signal(self.quantizer.vectors(latents)).float()
        return ((signal.clamp(-1, 1) + 1) * 127.5).round().to(torch.uint8).movedim(1, -1)

    def vectors(self, latents: np.ndarray) -> Tensor:
        if self.spec.latents.is_continuous:
            return super().vectors(latents)
        return self.quantizer.vectors(torch.from_numpy(latents).long()).movedim(1, -1)

    def estimate(
        self, text_length: float = 0, value_bytes: int = 4, tensor_parallel_size: int = 1
    ) -> Estimate:
        tokens = math.prod(self.spec.grid)
        depth = len(self.encoder)
        # How many times each part's grid is doubled from that of the latents.
        scales = [*reversed(range(depth)), 0, 0, *range(depth)]
        parts = [*self.encoder, self.to_latent, self.from_latent, *self.decoder]
        flops = 0.0
        inputs = []
        insides = []
        for part, scale in zip(parts, scales, strict=True):
            convs = [m for m in part.modules() if isinstance(m, Conv2d)]
            area = tokens * 4**scale
            flops += 6 * area * sum(conv.weight.numel() for conv in convs)
            inputs.append(value_bytes * area * convs[0].in_channels * convs[0].stride[0] ** 2)
            # Each output is kept before and after its activation.
            insides.append(2 * value_bytes * area * sum(conv.out_channels for conv in convs))
        rest = 16 * (math.prod(self.spec.image_shape) + tokens * self.quantizer.input_dim)
        return Estimate(tokens, flops, inputs, insides, rest)

    def bytes_to_encode(self, num_images: int, num_pixels: int) -> float:
        in_a_cell = self.quantizer.input_dim + self.config.stages[-1][1]
        peaks = [in_a_cell / self.spec.latents.reduction**2]
        stage_input = 0.0
        for depth, values in self._stage_sizes():
            peaks.append(stage_input + _live_tensors(depth) * values)
            stage_input = values
        # The pixels are there too: as bytes, as floats, and stacked.
        return 4 * num_images * num_pixels * (max(peaks) + 3 * self.spec.image["channels"])

    def bytes_to_decode(self, num_pixels: int) -> float:
        extra = self.config.extra_decoder_layers
        peaks = [(_live_tensors(depth + extra) + 1) * each for depth, each in self._stage_sizes()]
        return 4 * num_pixels * (max(peaks) + 3 * self.spec.image["channels"])

    def _stage_sizes(self) -> list[tuple[int, float]]:
        """Return the layers of each stage of the encoder, and the values that it gives a pixel."""
        stacked = self.config.stack_factor**2
        stages = enumerate(self.config.stages, 1)
        return [(depth, width / (stacked * 4**level)) for level, (depth, width) in stages]

    def _features(self, signal: Tensor) -> Tensor:
        x = self.encoder(pixel_unshuffle(signal, self.config.stack_factor))
        return self.to_latent(channel_norm(x) if self.config.norm else x)

    def _signal(self, vectors: Tensor) -> Tensor:
        return pixel_shuffle(self.decoder(self.from_latent(vectors)), self.config.stack_factor)


def _live_tensors(num_layers: int) -> int:
    """Count the activations that a stage holds at once without gradients."""
    return {1: 2, 2: 4}.get(num_layers, 5)


def _to_signal(pixels: Tensor) -> Tensor:
    """Scale to [-1, 1]. Channels come first in shape but last in memory, for speed."""
    return (pixels.movedim(-1, 1).float() - 127.5) / 127.5


create = Vae
