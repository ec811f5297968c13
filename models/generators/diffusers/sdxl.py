"""Stable Diffusion XL: a U-Net that predicts the noise, and has two text encoders."""

from __future__ import annotations

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from ...autoencoders.diffusers_configs import USUAL_KL
from ...errors import ModelError
from ...examples import Shape
from ...io.published import import_library
from ...spec import ModelSpec, Reference
from .family import PipelineFamily
from .traits import BlockCost, Prompts

if TYPE_CHECKING:
    from torch import Tensor

_DENOISER = {
    "sample_size": 128,
    "block_out_channels": [320, 640, 1280],
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
    "transformer_layers_per_block": [1, 2, 10],
    "attention_head_dim": [5, 10, 20],
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}


class Sdxl(PipelineFamily):
    name = "sdxl"
    noun = "Stable Diffusion XL model"
    loss_id = "squared error of the noise, at uniform times"
    model_type = "StableDiffusionXLPipeline"
    architecture = "UNet2DConditionModel"
    components = MappingProxyType(
        {"denoiser": "unet", "text_encoder": "tokenizer", "text_encoder_2": "tokenizer_2"}
    )
    size_multiple = 8
    reads_original_size = True
    base_to_train_on = "stabilityai/stable-diffusion-xl-base-1.0"
    published_configs = MappingProxyType({"denoiser": _DENOISER, "vae": USUAL_KL})
    lora_targets = r"attn[12]\.(to_q|to_k|to_v|to_out\.0)"
    block_costs = MappingProxyType(
        {"BasicTransformerBlock": BlockCost(18, 30), "ResnetBlock2D": BlockCost(22, 10)}
    )
    sampling = MappingProxyType({"guidance": 5.0, "steps": 50})
    max_text_tokens = 77
    has_fixed_text_length = True
    template_tokens = 2
    pads_prompts = True

    def text_width(self, config: Mapping[str, Any]) -> int:
        return config["cross_attention_dim"]

    def encode_prompt(self, pipeline: Any, prompt: str, max_tokens: int) -> Tensor:
        """Return the tokens' states, and after them the pooled vector, padded to their width."""
        import torch
        import torch.nn.functional as F

        states, _, pooled, _ = pipeline.encode_prompt(prompt, do_classifier_free_guidance=False)
        return torch.cat([states[0], F.pad(pooled, (0, states.shape[2] - pooled.shape[1]))])

    def blank_states(self, states: np.ndarray, base: Reference) -> np.ndarray:
        is_zeros = base["index"].get("force_zeros_for_empty_prompt", True)
        return np.zeros_like(states) if is_zeros else states

    def predict(self, denoiser: Any, noisy: Tensor, times: Tensor, prompts: Prompts) -> Tensor:
        config = denoiser.config
        frames_width = prompts.frames.shape[1] * config.addition_time_embed_dim
        pooled = prompts.states[
            :, -1, : config.projection_class_embeddings_input_dim - frames_width
        ]
        added = {"text_embeds": pooled, "time_ids": prompts.frames}
        return denoiser(noisy, times, prompts.states[:, :-1], added_cond_kwargs=added).sample

    def block_shape(self, denoiser: Any, name: str, grid: Shape, text_length: float) -> Shape:
        widths = denoiser.config.block_out_channels
        side, number, *_ = name.split(".")
        level = len(widths) - 1  # The middle block is at the coarsest, and the way up starts there.
        if side != "mid_block":
            level = int(number) if side == "down_blocks" else level - int(number)
        return math.prod(grid) // 4**level, widths[level]

    def num_tokens(self, grid: Shape) -> int:
        return math.prod(grid)

    def training_scheduler(self, scheduler: Any) -> Any:
        return import_library("diffusers").DDPMScheduler.from_config(scheduler.config)

    def diffuse(
        self, scheduler: Any, clean: Tensor, noise: Tensor, levels: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Some tuned models predict the velocity, and their scheduler then says so."""
        count = scheduler.config.num_train_timesteps
        times = (levels * count).long().clamp(max=count - 1)
        target = noise
        if scheduler.config.prediction_type == "v_prediction":
            target = scheduler.get_velocity(clean, noise, times)
        return scheduler.add_noise(clean, noise, times), times.float(), target

    def check_training(self, spec: ModelSpec) -> None:
        super().check_training(spec)
        assert spec.base
        if (scheduler := spec.base["scheduler"]) and "beta_schedule" not in scheduler:
            raise ModelError(
                f"{spec.base['name']} has an {scheduler['_class_name']}, so it was not trained "
                "with SDXL's noise schedule. Tessera can draw with it, but cannot tune it."
            )

    def set_timesteps(self, scheduler: Any, steps: int, grid: Shape) -> None:
        scheduler.set_timesteps(steps)

    def add_noise(self, scheduler: Any, clean: Tensor, noise: Tensor, time: Tensor) -> Tensor:
        return scheduler.add_noise(clean, noise, time[None])

    def adapter_tensors(self, layer: str, down: Tensor, up: Tensor) -> dict[str, Tensor]:
        """Use kohya's names, since ComfyUI passes over those of `diffusers` for this model."""
        stem = "lora_unet_" + layer.replace(".", "_")
        alpha = down.new_tensor(len(down))  # At the rank, it scales nothing.
        return {
            f"{stem}.lora_down.weight": down,
            f"{stem}.lora_up.weight": up,
            f"{stem}.alpha": alpha,
        }

    def native_size(self, config: Mapping[str, Any], reduction: int) -> int:
        return config["sample_size"] * reduction


FAMILY = Sdxl()
