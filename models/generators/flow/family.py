"""The family of flow-matching models."""

from ...errors import ModelError
from ...family import ModelFamily
from ...spec import ModelSpec
from .config import FlowConfig


class FlowFamily(ModelFamily):
    config_class = FlowConfig
    noun = "flow model"
    loss_id = "squared error of the velocity"
    tasks = ("text_to_image", "super_resolution", "edges_to_image")
    sampling_settings = ("guidance", "temperature", "steps")
    regularisers = ("embed_dropout", "residual_dropout")
    denoises = True

    def create(self, spec: ModelSpec) -> object:
        from .model import Flow

        return Flow(spec)

    def check(self, spec: ModelSpec) -> None:
        if not spec.latents.channels:
            raise ModelError(
                "A flow model needs vae.model.quantizer=fsq, vae.model.type=kl or pixels, or a "
                "continuous autoencoder in vae.reuse."
            )
        reduction = spec.config.patch_size * 2 ** len(spec.config.stages)
        unit = "latents" if spec.latents.reduction > 1 else "pixels"
        for side in spec.grid:
            if side % reduction:
                raise ModelError(
                    f"dalle.model.patch_size and stages divide the side by {reduction}, but it has "
                    f"{side} {unit}. Change them, or data.image_size."
                )

    def min_parameters(self, spec: ModelSpec) -> int:
        convolutions = sum(36 * blocks * channels**2 for blocks, channels in spec.config.stages)
        return spec.config.block_parameters + convolutions

    def split_sizes(self, config: FlowConfig) -> tuple[int, int, int]:
        return config.num_heads, config.inner_width, config.width

    def introduction(self, spec: ModelSpec) -> str:
        return (
            "A flow-matching model, trained with Tessera. It can also change a part of an image "
            "or the whole of it."
        )


FAMILY = FlowFamily()
