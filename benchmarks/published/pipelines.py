"""Small pipelines of the real classes of `diffusers`, with random weights, and how it draws.

Their latents have the real channels and the real reduction, and their tokenizers read single bytes.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
import transformers
from tokenizers import pre_tokenizers

from models.generators import family_named
from models.spec import ModelSpec

FAMILIES = ("klein", "sdxl", "z_image", "qwen_image")
_TEXT_WIDTH = 16
_TEMPLATE = (
    "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant\n"
    "{{ '' if enable_thinking else 'No thoughts.' }}"
)
_LANGUAGE_MODEL: dict[str, Any] = {
    "hidden_size": _TEXT_WIDTH,
    "intermediate_size": 2 * _TEXT_WIDTH,
    "num_attention_heads": 2,
}


def random_pipeline(family: str) -> Any:
    """Make a family's pipeline, which is the same every time."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        builders = {"klein": klein, "sdxl": _sdxl, "z_image": _z_image, "qwen_image": _qwen_image}
        pipeline = builders[family]()
        for model in pipeline.components.values():
            if isinstance(model, torch.nn.Module):
                # The libraries' own first values would leave an image all but blind to its prompt.
                for weight in model.parameters():
                    if weight.ndim > 1 and weight[0].numel() > 1:
                        weight.normal_(std=weight[0].numel() ** -0.5)
    return pipeline


def klein(width: int = 64, depth: int = 1, vae: Any = None) -> Any:
    if vae is None:
        vae = diffusers.AutoencoderKLFlux2(**_vae_settings())
        vae.bn.running_mean.uniform_(-0.5, 0.5)
        vae.bn.running_var.uniform_(0.5, 3)
    denoiser = diffusers.Flux2Transformer2DModel(
        in_channels=4 * vae.config.latent_channels,
        num_layers=depth,
        num_single_layers=depth,
        num_attention_heads=width // 32,
        attention_head_dim=32,
        axes_dims_rope=(8, 8, 8, 8),
        joint_attention_dim=3 * _TEXT_WIDTH,
        guidance_embeds=False,
    )
    # The pipeline reads the states after layer 27.
    encoder = transformers.Qwen3ForCausalLM(_qwen3_config(num_layers=28))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    return diffusers.Flux2KleinPipeline(scheduler, vae, encoder, _byte_tokenizer(), denoiser)


def _z_image() -> Any:
    scaling = {"scaling_factor": 0.3611, "shift_factor": 0.1159}
    vae = diffusers.AutoencoderKL(latent_channels=16, **scaling, **_vae_settings())
    denoiser = diffusers.ZImageTransformer2DModel(
        dim=64,
        n_heads=2,
        n_kv_heads=2,
        n_layers=1,
        n_refiner_layers=1,
        axes_dims=[8, 12, 12],
        cap_feat_dim=_TEXT_WIDTH,
    )
    encoder = transformers.Qwen3Model(_qwen3_config(num_layers=2))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=6.0)
    return diffusers.ZImagePipeline(scheduler, vae, encoder, _byte_tokenizer(), denoiser)


def _qwen_image() -> Any:
    vae = diffusers.AutoencoderKLQwenImage(base_dim=8, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    denoiser = diffusers.QwenImageTransformer2DModel(
        num_layers=2,
        num_attention_heads=2,
        attention_head_dim=32,
        axes_dims_rope=(8, 12, 12),
        joint_attention_dim=_TEXT_WIDTH,
    )
    tokenizer = _byte_tokenizer()
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = {"vocab_size": len(tokenizer), "num_hidden_layers": 1, "rope_parameters": rope}
    text |= {"num_key_value_heads": 2, "bos_token_id": None, "eos_token_id": None}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
    config = transformers.Qwen2_5_VLConfig(
        text_config=_LANGUAGE_MODEL | text, vision_config=vision | {"out_hidden_size": _TEXT_WIDTH}
    )
    encoder = transformers.Qwen2_5_VLForConditionalGeneration(config)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(
        use_dynamic_shifting=True, max_image_seq_len=8192, max_shift=0.9, shift_terminal=0.02
    )
    return diffusers.QwenImagePipeline(scheduler, vae, encoder, tokenizer, denoiser)


def _sdxl() -> Any:
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = [*letters, *(f"{each}</w>" for each in letters), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = transformers.CLIPTokenizer(vocabulary, [], model_max_length=77)
    config = transformers.CLIPTextConfig(
        vocab_size=len(words),
        num_hidden_layers=2,
        projection_dim=8,
        bos_token_id=len(words) - 2,
        eos_token_id=len(words) - 1,
        **_LANGUAGE_MODEL,
    )
    denoiser = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 64),
        layers_per_block=1,
        norm_num_groups=8,
        attention_head_dim=2,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        use_linear_projection=True,
        cross_attention_dim=2 * _TEXT_WIDTH,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=6 * 4 + 8,
    )
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    return diffusers.StableDiffusionXLPipeline(
        diffusers.AutoencoderKL(scaling_factor=0.13025, **_vae_settings()),
        transformers.CLIPTextModel(config),
        transformers.CLIPTextModelWithProjection(config),
        tokenizer,
        tokenizer,
        denoiser,
        diffusers.EulerDiscreteScheduler(timestep_spacing="leading", steps_offset=1, **betas),
        add_watermarker=False,
    )


def _vae_settings() -> dict[str, Any]:
    return {
        "block_out_channels": (8, 8, 8, 8),
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
        "layers_per_block": 1,
        "norm_num_groups": 4,
    }


def _byte_tokenizer() -> Any:
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = transformers.Qwen2Tokenizer(vocabulary, [], chat_template=_TEMPLATE)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    return tokenizer


def _qwen3_config(num_layers: int) -> Any:
    return transformers.Qwen3Config(
        vocab_size=len(_byte_tokenizer()),
        num_hidden_layers=num_layers,
        num_key_value_heads=2,
        head_dim=8,
        **_LANGUAGE_MODEL,
    )


def spec_of(family: str, pipeline: Any, size: tuple[int, int]) -> ModelSpec:
    """Describe a pipeline that is only in memory, for images of one height and width."""
    kind: Any = family_named(family)
    denoiser = getattr(pipeline, kind.components["denoiser"])
    scheduler = {**pipeline.scheduler.config, "_class_name": type(pipeline.scheduler).__name__}
    base = kind.known_base(kind.base_to_train_on) | {"name": family, "scheduler": scheduler}
    spec = kind.describe(base | {"config": dict(denoiser.config)})
    image = {"size": size[0], "width": size[1], "channels": 3}
    return replace(spec, autoencoder=replace(spec.autoencoder, image=image))


def open_pipeline(folder: Path | str, **options: Any) -> Any:
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, **options)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def library_draws(
    pipeline: Any, prompt: str, width: int, height: int, steps: int, guidance: float, seed: int
) -> np.ndarray:
    """Draw with true guidance, where 1 is none, in the way that each pipeline asks for it."""
    options: dict[str, Any] = {"guidance_scale": guidance}
    if isinstance(pipeline, diffusers.ZImagePipeline):
        options = {"guidance_scale": guidance - 1}
    elif isinstance(pipeline, diffusers.QwenImagePipeline):
        options = {"true_cfg_scale": guidance, "negative_prompt": " "}
    options |= {"width": width, "height": height, "num_inference_steps": steps}
    (image,) = pipeline(
        prompt=prompt, generator=torch.Generator().manual_seed(seed), **options
    ).images
    return np.asarray(image).astype(int)
