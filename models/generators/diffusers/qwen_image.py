"""Qwen-Image, whose denoiser takes squares of 2 by 2 cells that have been packed into tokens."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from .family import PipelineFamily
from .traits import NUM_TIMES, BlockCost, Prompts

if TYPE_CHECKING:
    from torch import Tensor


class QwenImage(PipelineFamily):
    name = "qwen_image"
    noun = "Qwen-Image model"
    model_type = "QwenImagePipeline"
    architecture = "QwenImageTransformer2DModel"
    base_to_train_on = "Qwen/Qwen-Image"
    published_configs = MappingProxyType(
        {
            "denoiser": {"joint_attention_dim": 3584},
            "vae": {"_class_name": "AutoencoderKLQwenImage"},
        }
    )
    lora_targets = r"attn\.(to_q|to_k|to_v|to_out\.0)"
    block_costs = MappingProxyType({"QwenImageTransformerBlock": BlockCost(12, 30)})
    sampling = MappingProxyType({"guidance": 4.0, "steps": 50})
    blank_prompt = " "
    overflows_in_fp16 = True

    def text_width(self, config: Mapping[str, Any]) -> int:
        return config["joint_attention_dim"]

    def encode_prompt(self, pipeline: Any, prompt: str, max_tokens: int) -> Tensor:
        states, _ = pipeline.encode_prompt(prompt, max_sequence_length=max_tokens)
        return states[0]

    def mend_after_building(self, denoiser: Any) -> None:
        rope = denoiser.pos_embed
        denoiser.pos_embed = type(rope)(rope.theta, rope.axes_dim, rope.scale_rope)

    def predict(self, denoiser: Any, noisy: Tensor, times: Tensor, prompts: Prompts) -> Tensor:
        import torch.nn.functional as F

        packed = F.pixel_unshuffle(noisy, 2)
        batch_size, _, rows, columns = packed.shape
        (velocity,) = denoiser(
            hidden_states=packed.flatten(2).mT,
            encoder_hidden_states=prompts.states,
            encoder_hidden_states_mask=prompts.mask,
            timestep=times / NUM_TIMES,
            img_shapes=[[(1, rows, columns)]] * batch_size,
            return_dict=False,
        )
        return F.pixel_shuffle(velocity.mT.unflatten(2, (rows, columns)), 2)

    def guide(self, wanted: Tensor, unwanted: Tensor, guidance: float) -> Tensor:
        """Guide as usual, and then give each token the length that it has without guidance."""
        import torch.nn.functional as F

        guided = F.pixel_unshuffle(super().guide(wanted, unwanted, guidance), 2)
        lengths = F.pixel_unshuffle(wanted, 2).norm(dim=1, keepdim=True)
        return F.pixel_shuffle(guided * (lengths / guided.norm(dim=1, keepdim=True)), 2)

    def call_arguments(self, guidance: float) -> dict[str, Any]:
        """Its pipeline guides only if it is given a negative prompt."""
        negative = {"negative_prompt": self.blank_prompt} if guidance > 1 else {}
        return {"true_cfg_scale": guidance} | negative


FAMILY = QwenImage()
