"""The family of DALL-E style transformers."""

import math
from dataclasses import replace

from ...errors import ModelError
from ...family import NATS, ModelFamily
from ...spec import ModelSpec
from ...tasks import TASKS
from .config import TransformerConfig

_MAX_CODES = 2**20
"""Drawing scores every code for every image at each token, which takes a GiB for this many."""


class TransformerFamily(ModelFamily):
    config_class = TransformerConfig
    noun = "transformer"
    loss_id = NATS
    tasks = tuple(TASKS)
    sampling_settings = ("guidance", "temperature", "top_k", "top_p")
    regularisers = ("embed_dropout", "attention_dropout", "residual_dropout", "z_loss")

    def create(self, spec: ModelSpec) -> object:
        from .model import Transformer

        return Transformer(spec)

    def check(self, spec: ModelSpec) -> None:
        latents = spec.latents
        if not latents.num_codes:
            given = "continuous latents" if latents.is_continuous else "pixels"
            raise ModelError(
                f"A transformer predicts codes, and this autoencoder gives {given}. It needs "
                "dalle.model.type=flow, or else use an autoencoder with codes."
            )
        if latents.num_codes > _MAX_CODES:
            raise ModelError(
                f"The VAE has {latents.num_codes:,} codes, and a transformer can draw from at most "
                f"{_MAX_CODES:,}. Use fewer or lower vae.model.levels, or dalle.model.type=flow."
            )
        if spec.config.split_codes and len(latents.levels) < 2:
            raise ModelError("dalle.model.split_codes needs an FSQ VAE with two or more levels.")

    def min_parameters(self, spec: ModelSpec) -> int:
        config = spec.config
        num_codes = spec.latents.num_codes
        rows = math.isqrt(num_codes) if config.split_codes else num_codes
        return config.block_parameters + 2 * rows * config.width

    def split_sizes(self, config: TransformerConfig) -> tuple[int, int, int]:
        return config.num_heads, config.inner_width, config.width

    def with_first_condition(self, config: TransformerConfig) -> TransformerConfig:
        return replace(config, condition_norm=True)

    def introduction(self, spec: ModelSpec) -> str:
        rows, columns = spec.grids[0]
        return (
            f"A DALL-E style model, {'fine-tuned' if spec.lora else 'trained'} with Tessera. Its "
            f"transformer has {spec.config.num_layers} layers of width {spec.config.width}, and "
            f"draws {columns} by {rows} tokens."
        )


FAMILY = TransformerFamily()
