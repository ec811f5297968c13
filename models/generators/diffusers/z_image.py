"""Z-Image. Its time runs from noise at 0 to the image at 1, against that of the other flows."""

from __future__ import annotations

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from ...autoencoders.diffusers_configs import USUAL_KL
from ...examples import Shape
from ...spec import Reference
from .family import PipelineFamily
from .traits import NUM_TIMES, BlockCost, Prompts

if TYPE_CHECKING:
    from torch import Tensor

_SHIFT_OF_TURBO = 3


class ZImage(PipelineFamily):
    name = "z_image"
    noun = "Z-Image model"
    model_type = "ZImagePipeline"
    architecture = "ZImageTransformer2DModel"
    base_to_train_on = "Tongyi-MAI/Z-Image"
    published_configs = MappingProxyType(
        {"denoiser": {"cap_feat_dim": 2560}, "vae": USUAL_KL | {"latent_channels": 16}}
    )
    lora_targets = r"attention\.(to_q|to_k|to_v|to_out\.0)"
    block_costs = MappingProxyType({"ZImageTransformerBlock": BlockCost(12, 31)})
    sampling = MappingProxyType({"guidance": 6.0, "steps": 50})
    distilled_sampling = MappingProxyType({"guidance": 1.0, "steps": 8})
    template_tokens = 3
    overflows_in_fp16 = True

    def text_width(self, config: Mapping[str, Any]) -> int:
        return config["cap_feat_dim"]

    def encode_prompt(self, pipeline: Any, prompt: str, max_tokens: int) -> Tensor:
        (states,), _ = pipeline.encode_prompt(
            prompt, do_classifier_free_guidance=False, max_sequence_length=max_tokens
        )
        return states

    def predict(self, denoiser: Any, noisy: Tensor, times: Tensor, prompts: Prompts) -> Tensor:
        import torch

        # It takes lists, with each image as a clip of one frame and each prompt without padding.
        clips = list(noisy[:, :, None])
        texts = [own[:length] for own, length in zip(prompts.states, prompts.lengths, strict=True)]
        (towards_image,) = denoiser(clips, 1 - times / NUM_TIMES, texts, return_dict=False)
        return -torch.stack(towards_image)[:, :, 0]

    def block_shape(self, denoiser: Any, name: str, grid: Shape, text_length: float) -> Shape:
        """Its first blocks refine the image alone or the prompt alone."""
        of_image = 0 if name.startswith("context_refiner") else self.num_tokens(grid)
        of_text = 0 if name.startswith("noise_refiner") else math.ceil(text_length)
        return of_image + of_text, denoiser.config.dim

    def is_distilled(self, base: Reference) -> bool:
        """Its files have no mark of that, but for the shift."""
        return base["scheduler"].get("shift") == _SHIFT_OF_TURBO or super().is_distilled(base)

    def call_arguments(self, guidance: float) -> dict[str, Any]:
        return {"guidance_scale": guidance - 1}  # For this pipeline, 0 is no guidance.


FAMILY = ZImage()
