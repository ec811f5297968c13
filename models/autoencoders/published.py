"""Published autoencoders, frozen: Janus's VQ-VAE, and the `VQModel` of `diffusers`."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import ModelError
from ..interfaces import Autoencoder, Estimate
from ..io.published import import_library
from ..layers.lowering import without_autocast
from ..spec import AutoencoderSpec

# Tensors of the first stage's size that are alive at once in a pass without gradients.
_LIVE_ACTIVATIONS = 8
_LIVE_IN_JANUS = 4.5  # As measured by tracing its encoder. Its decoder has fewer.


class PublishedAutoencoder(Autoencoder):
    """Both kinds are a VQGAN (Esser et al., 2021), with the same names for its parts."""

    def __init__(self, spec: AutoencoderSpec, model: Any, pixel_range: tuple[int, int]) -> None:
        super().__init__(spec)
        self.model = model.requires_grad_(False)
        self._black = pixel_range[0]
        self._span = pixel_range[1] - pixel_range[0]

    def estimate(self, *_: float) -> Estimate:
        tokens = math.prod(self.spec.grid)
        height, width, _channels = self.spec.image_shape
        values = _LIVE_ACTIVATIONS * height * width * self.spec.config.stages[0][1]
        return Estimate(tokens, 0, [], [], 4 * (values + 2 * tokens * self.spec.latents.num_codes))

    def forward(self, pixels: Tensor, temperature: Tensor) -> dict[str, Tensor]:
        """Return each image's squared error on a scale from -1 to 1, as a trained VAE does."""
        error = (self._levels(self._codes(pixels)).clamp(0, 255) - pixels) / 127.5
        return {"loss": error.square().mean((1, 2, 3))}

    def encode(self, pixels: Tensor) -> Tensor:
        return self._codes(pixels)

    def decode(self, latents: Tensor) -> Tensor:
        return self._to_whole_numbers(self._levels(latents).clamp(0, 255)).to(torch.uint8)

    def vectors(self, latents: np.ndarray) -> Tensor:
        return self.code_vectors()[torch.from_numpy(latents).long()]

    def code_vectors(self) -> Tensor:
        return self.model.quantize.embedding.weight

    def _codes(self, pixels: Tensor) -> Tensor:
        signal = pixels.movedim(-1, 1).float() / 255 * self._span + self._black
        latents = self.model.quant_conv(self.model.encoder(signal))
        return self._quantize(latents).view(len(latents), *latents.shape[2:])

    def _levels(self, codes: Tensor) -> Tensor:
        """Decode to [batch, height, width, channels] floats, with black at 0 and white at 255."""
        signal = self._signal(F.embedding(codes, self.code_vectors()).movedim(-1, 1)).float()
        return ((signal - self._black) / self._span * 255).movedim(1, -1)

    def _quantize(self, latents: Tensor) -> Tensor:
        return self.model.quantize(latents)[2][2]

    def _signal(self, vectors: Tensor) -> Tensor:
        # MoVQ's decoder is modulated by the codes' own vectors at every scale.
        spatial = vectors if self.model.config.norm_type == "spatial" else None
        return self.model.decoder(self.model.post_quant_conv(vectors), spatial)

    def _to_whole_numbers(self, levels: Tensor) -> Tensor:
        return levels.round()


class JanusAutoencoder(PublishedAutoencoder):
    """Unlike the library's own `decode`, this takes a grid of any size."""

    def bytes_to_decode(self, num_pixels: int) -> float:
        activations = _LIVE_IN_JANUS * self.spec.config.stages[0][1]
        cosines = 2 * self.spec.latents.num_codes / self.spec.latents.reduction**2
        return 4 * num_pixels * max(activations, cosines)

    def code_vectors(self) -> Tensor:
        return F.normalize(super().code_vectors(), dim=-1)

    def _quantize(self, latents: Tensor) -> Tensor:
        """Choose the code with the greatest cosine, as DeepSeek did when it trained the generator.

        The quantizer of `transformers` leaves out DeepSeek's normalisation of the latents and the
        codebook, and so chooses other codes.
        """
        # In 16 bits, many of the 16,384 cosines would tie.
        with without_autocast(latents):
            directions = F.normalize(latents.float().movedim(1, -1), dim=-1)
            return (directions @ self.code_vectors().float().T).argmax(-1)

    def _signal(self, vectors: Tensor) -> Tensor:
        return self.model.decoder(self.model.post_quant_conv(vectors))

    def _to_whole_numbers(self, levels: Tensor) -> Tensor:
        return levels.floor()  # As Janus's image processor does.


class EuclideanJanusAutoencoder(JanusAutoencoder):
    """Gives the codes of `transformers`, for a model that was tuned on those."""

    def _quantize(self, latents: Tensor) -> Tensor:
        return self.model.quantize(latents)[2]


def create(spec: AutoencoderSpec) -> PublishedAutoencoder:
    base = spec.base
    if base is None:
        raise ModelError("To use a published image tokenizer, set vae.reuse=hf:NAME.")
    library = import_library(base["library"])
    if base["architecture"] == "VQModel":
        model = library.VQModel.from_config(base["config"])
        return PublishedAutoencoder(spec, model, base["pixel_range"])
    model = library.JanusVQVAE(library.JanusConfig.from_dict(base["config"]).vq_config)
    kind = JanusAutoencoder if "code_distance" in base else EuclideanJanusAutoencoder
    return kind(spec, model, base["pixel_range"])
