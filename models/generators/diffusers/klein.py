"""FLUX.2 klein. Its autoencoder's cells are already 2 by 2 of the VAE's, and each is a token."""

from __future__ import annotations

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from ...examples import Shape
from ...spec import Reference
from .family import PipelineFamily
from .traits import NUM_TIMES, BlockCost, Prompts

if TYPE_CHECKING:
    from torch import Tensor

_DENOISER = {
    "num_layers": 5,
    "num_single_layers": 20,
    "num_attention_heads": 24,
    "joint_attention_dim": 7680,
    "guidance_embeds": False,
}


class Klein(PipelineFamily):
    name = "klein"
    noun = "FLUX.2 klein model"
    model_type = "Flux2KleinPipeline"
    architecture = "Flux2Transformer2DModel"
    base_to_train_on = "black-forest-labs/FLUX.2-klein-base-4B"
    published_configs = MappingProxyType(
        {"denoiser": _DENOISER, "vae": {"_class_name": "AutoencoderKLFlux2"}}
    )
    # The single-stream blocks, which are most of the model, have only the last two.
    lora_targets = r"attn\.(to_q|to_k|to_v|to_out\.0|to_qkv_mlp_proj|to_out)"
    block_costs = MappingProxyType(
        {
            "Flux2TransformerBlock": BlockCost(13, 26),
            "Flux2SingleTransformerBlock": BlockCost(13, 26),
        }
    )
    sampling = MappingProxyType({"guidance": 4.0, "steps": 50})
    template_tokens = 3
    runs_on_xla = True
    pads_prompts = True  # The denoiser has no mask, so it reads the padding's states too.

    def text_width(self, config: Mapping[str, Any]) -> int:
        return config["joint_attention_dim"]

    def encode_prompt(self, pipeline: Any, prompt: str, max_tokens: int) -> Tensor:
        states, _ = pipeline.encode_prompt(prompt, max_sequence_length=max_tokens)
        return states[0]

    def predict(self, denoiser: Any, noisy: Tensor, times: Tensor, prompts: Prompts) -> Tensor:
        import torch

        def positions(*sizes: int) -> Tensor:
            """Number the places of a grid whose axes are frame, row, column and word."""
            return torch.cartesian_prod(*(torch.arange(n, device=noisy.device) for n in sizes))

        rows, columns = noisy.shape[2:]
        (velocity,) = denoiser(
            hidden_states=noisy.flatten(2).mT,
            encoder_hidden_states=prompts.states,
            timestep=times / NUM_TIMES,
            img_ids=positions(1, rows, columns, 1),
            txt_ids=positions(1, 1, 1, prompts.states.shape[1]),
            return_dict=False,
        )
        return velocity.mT.unflatten(2, (rows, columns))

    def num_tokens(self, grid: Shape) -> int:
        return math.prod(grid)

    def log_shift(self, scheduler: Any, steps: int, grid: Shape) -> float:
        from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu

        return compute_empirical_mu(self.num_tokens(grid), steps)

    def is_distilled(self, base: Reference) -> bool:
        return bool(base["index"].get("is_distilled"))


FAMILY = Klein()
