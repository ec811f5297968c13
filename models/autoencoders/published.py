"""Published image tokenizers, frozen: Janus's VQ-VAE, and the `VQModel` of `diffusers`."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..config import ModelError, VaeConfig
from ..interfaces import Estimate, ImageTokenizer
from ..io.published import import_library

# Tensors of the first stage's size that are alive at once in a pass without gradients.
_LIVE_ACTIVATIONS = 8


class PublishedTokenizer(ImageTokenizer):
    """Both kinds are a VQGAN (Esser et al., 2021), with the same names for its parts."""

    def __init__(self, config: VaeConfig, model: Any, pixel_range: tuple[int, int]) -> None:
        super().__init__()
        self.config, self.model = config, model.requires_grad_(False)
        self._black, self._span = pixel_range[0], pixel_range[1] - pixel_range[0]

    def blocks(self) -> list[nn.Module]:
        return []

    def initial_value(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        raise ModelError("A published image tokenizer is never trained.")

    def estimate(self, size: float, value_bytes: int = 4, ways: int = 1) -> Estimate:
        tokens = (size // self.config.reduction) ** 2
        values = _LIVE_ACTIVATIONS * size**2 * self.config.stages[0][1]
        return Estimate(tokens, 0, [], [], 4 * (values + 2 * tokens * self.config.vocab_size))

    def forward(self, pixels: Tensor, temperature: Tensor) -> dict[str, Tensor]:
        """Squared error between -1 and 1, as that of a trained VAE is."""
        error = (self._levels(self._codes(pixels)).clamp(0, 255) - pixels) / 127.5
        return {"loss": error.square().mean((1, 2, 3))}

    def encode(self, pixels: Tensor) -> Tensor:
        return self._codes(pixels)

    def decode(self, codes: Tensor) -> Tensor:
        return self._to_whole_numbers(self._levels(codes).clamp(0, 255)).to(torch.uint8)

    def code_vectors(self) -> Tensor:
        return self.model.quantize.embedding.weight

    def _codes(self, pixels: Tensor) -> Tensor:
        signal = pixels.movedim(-1, 1).float() / 255 * self._span + self._black
        latents = self.model.quant_conv(self.model.encoder(signal))
        return self._quantize(latents).view(len(latents), *latents.shape[2:])

    def _levels(self, codes: Tensor) -> Tensor:
        """[batch, height, width, channels], with black at 0 and white at 255."""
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


class JanusTokenizer(PublishedTokenizer):
    """Unlike the library's own `decode`, this takes a grid of any size."""

    def code_vectors(self) -> Tensor:
        return F.normalize(super().code_vectors(), dim=-1)

    def _quantize(self, latents: Tensor) -> Tensor:
        """Choose the code with the greatest cosine, as DeepSeek did when it trained the generator.

        The quantizer of `transformers` leaves out DeepSeek's normalisation of the latents and the
        codebook, and so chooses other codes.
        """
        # In 16 bits, many of the 16,384 cosines would tie.
        with torch.autocast("cuda" if latents.is_cuda else "cpu", enabled=False):
            directions = F.normalize(latents.float().movedim(1, -1), dim=-1)
            return (directions @ self.code_vectors().float().T).argmax(-1)

    def _signal(self, vectors: Tensor) -> Tensor:
        return self.model.decoder(self.model.post_quant_conv(vectors))

    def _to_whole_numbers(self, levels: Tensor) -> Tensor:
        return levels.floor()  # As Janus's image processor does.


class EuclideanJanusTokenizer(JanusTokenizer):
    """For a model that was tuned on the codes of `transformers`. It is measured on such codes."""

    def _quantize(self, latents: Tensor) -> Tensor:
        return self.model.quantize(latents)[2]


def create(
    config: VaeConfig, channels: int, base: Mapping[str, Any] | None = None
) -> PublishedTokenizer:
    if base is None:
        raise ModelError("To use a published image tokenizer, set vae.reuse=hf:NAME.")
    library = import_library(base["library"])
    if base["architecture"] == "VQModel":
        model = library.VQModel.from_config(base["config"])
        return PublishedTokenizer(config, model, base["pixel_range"])
    model = library.JanusVQVAE(library.JanusConfig.from_dict(base["config"]).vq_config)
    tokenizer = JanusTokenizer if "code_distance" in base else EuclideanJanusTokenizer
    return tokenizer(config, model, base["pixel_range"])
