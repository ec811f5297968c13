"""Published autoencoders with continuous latents, frozen: `AutoencoderKL` and its relatives.

Each gives the latents that its library's pipelines hand to their denoiser, already normalised. They
are the posterior's mean and never a sample, so an image has the same latents in every run.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import ModelError
from ..interfaces import Autoencoder, Estimate
from ..io.published import import_library, quiet
from ..layers.lowering import without_autocast
from ..spec import AutoencoderSpec

_PIXELS_IN_A_PASS = 2**19  # Decoding these takes about 1.5 GiB.


class ContinuousAutoencoder(Autoencoder):
    """An `AutoencoderKL`, as in Stable Diffusion, SDXL, FLUX.1 and Z-Image."""

    LIVE_IN_ENCODER = 5.2
    """How many tensors of the first stage's size are alive at once, as measured by tracing."""
    LIVE_IN_DECODER = 6.2

    def __init__(self, spec: AutoencoderSpec, model: Any) -> None:
        super().__init__(spec)
        self.model = model.requires_grad_(False)

    def estimate(self, *_: float) -> Estimate:
        rest = self.bytes_to_decode(math.prod(self.spec.image_shape[:2]))
        return Estimate(math.prod(self.spec.grid), 0, [], [], rest)

    def bytes_to_encode(self, num_images: int, num_pixels: int) -> float:
        in_a_pass = min(num_images * num_pixels, max(num_pixels, _PIXELS_IN_A_PASS))
        activations = in_a_pass * self.LIVE_IN_ENCODER * self.spec.config.stages[0][1]
        # The whole batch's pixels are there too, as bytes and as floats, and so are its latents.
        return 4 * (activations + 2 * num_images * num_pixels * self.spec.image["channels"])

    def bytes_to_decode(self, num_pixels: int) -> float:
        return 4 * num_pixels * self.LIVE_IN_DECODER * self.spec.config.stages[0][1]

    def forward(self, pixels: Tensor, temperature: Tensor) -> dict[str, Tensor]:
        """Return each image's squared error on a scale from -1 to 1, as a trained VAE does."""
        error = (self._levels(self.encode(pixels)) - pixels) / 127.5
        return {"loss": error.square().mean((1, 2, 3))}

    def encode(self, pixels: Tensor) -> Tensor:
        signal = pixels.movedim(-1, 1).float() / 255 * 2 - 1
        raw = _in_passes(self._encode, signal, reduction=1).movedim(1, -1)
        mean, std = self._normalisation(raw)
        return (raw - mean) / std

    def decode(self, latents: Tensor) -> Tensor:
        return self._levels(latents).round().to(torch.uint8)

    def _levels(self, latents: Tensor) -> Tensor:
        """Decode to [batch, height, width, channels] floats, with black at 0 and white at 255."""
        latents = latents.float()
        mean, std = self._normalisation(latents)
        raw = (latents * std + mean).movedim(-1, 1)
        signal = _in_passes(self._decode, raw, self.spec.latents.reduction)
        return ((signal / 2 + 0.5).clamp(0, 1) * 255).movedim(1, -1)

    def _normalisation(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the deviation of raw latents, for each channel or for all."""
        # The model's own config has the defaults that an old config.json leaves out.
        config = self.model.config
        mean = config.get("latents_mean")
        std = config.get("latents_std")
        if mean is None or std is None:
            mean = config.get("shift_factor") or 0
            std = 1
        return like.new_tensor(mean), like.new_tensor(std) / config.get("scaling_factor", 1)

    def _encode(self, signal: Tensor) -> Tensor:
        """Turn pixels from -1 to 1 into raw latents. Both have their channels first."""
        return self.model.encode(signal).latent_dist.mode()

    def _decode(self, raw: Tensor) -> Tensor:
        return self.model.decode(raw).sample


class _Flux2(ContinuousAutoencoder):
    """Its statistics are of squares of 2 x 2 cells, so such a square is one cell of ours."""

    def _normalisation(self, like: Tensor) -> tuple[Tensor, Tensor]:
        norm = self.model.bn
        return norm.running_mean, (norm.running_var + norm.eps).sqrt()

    def _encode(self, signal: Tensor) -> Tensor:
        return F.pixel_unshuffle(super()._encode(signal), self.spec.config.stack_factor)

    def _decode(self, raw: Tensor) -> Tensor:
        return super()._decode(F.pixel_shuffle(raw, self.spec.config.stack_factor))


class _QwenImage(ContinuousAutoencoder):
    """It was made for video, and takes an image as a clip of one frame."""

    LIVE_IN_ENCODER = 10.4
    LIVE_IN_DECODER = 18.5  # Each layer keeps its input, for a next frame that never comes.

    def _normalisation(self, like: Tensor) -> tuple[Tensor, Tensor]:
        config = self.model.config
        return like.new_tensor(config.latents_mean), like.new_tensor(config.latents_std)

    def _encode(self, signal: Tensor) -> Tensor:
        return super()._encode(signal[:, :, None])[:, :, 0]

    def _decode(self, raw: Tensor) -> Tensor:
        return super()._decode(raw[:, :, None])[:, :, 0]


class _Deterministic(ContinuousAutoencoder):
    """Its encoder gives the latents themselves, and no distribution."""

    LIVE_IN_ENCODER = 12  # These two are generous, and have not been measured.
    LIVE_IN_DECODER = 12

    def _encode(self, signal: Tensor) -> Tensor:
        return self.model.encode(signal, return_dict=False)[0]


_CLASSES = {
    "AutoencoderKL": ContinuousAutoencoder,
    "AutoencoderKLFlux2": _Flux2,
    "AutoencoderKLQwenImage": _QwenImage,
    "AutoencoderDC": _Deterministic,
    "AutoencoderTiny": _Deterministic,
}


def _in_passes(network: Callable[[Tensor], Tensor], batch: Tensor, reduction: int) -> Tensor:
    """Take a few images at a time, and in float32, since SDXL's overflows in float16."""
    size = max(1, _PIXELS_IN_A_PASS // (batch[0, 0].numel() * reduction**2))
    if batch.device.type == "xla":  # There the batch is that of many devices.
        size = len(batch)
    with without_autocast(batch):
        return torch.cat([network(each) for each in batch.split(size)])


def create(spec: AutoencoderSpec) -> ContinuousAutoencoder:
    if spec.base is None:
        raise ModelError("To use a published autoencoder, set vae.reuse=hf:NAME.")
    name = spec.base["architecture"]
    library = import_library("diffusers")
    if name not in _CLASSES or not hasattr(library, name):
        raise ModelError(f"This model needs {name}. Upgrade Tessera and diffusers to open it.")
    with quiet(library):
        model = getattr(library, name).from_config(spec.base["config"])
    return _CLASSES[name](spec, model)
