"""Janus and VQModel with random weights, saved to folders as their libraries save them."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, pre_tokenizers, processors, trainers
from tokenizers.models import BPE

from models.io.published import import_library

transformers: Any = import_library("transformers")

_MARKS = {
    "bos_token": "<begin>",
    "eos_token": "<end>",
    "pad_token": "<pad>",
    "boi_token": "<begin_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_placeholder>",
}
_TEMPLATE = (
    "{% for message in messages %}<|User|>: {{ message.content[0].text }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}<|Assistant|>:{% endif %}"
)
_WORDS = ["<|User|>: a photo of a red green blue circle square\n\n<|Assistant|>:"]


def janus_config(
    width: int = 32, num_layers: int = 2, grid: int = 4, num_codes: int = 64, **vq: Any
) -> dict[str, Any]:
    """Its VQ-VAE makes a token of every four pixels each way, unless `vq` says otherwise."""
    text = {"model_type": "llama", "vocab_size": 512, "hidden_size": width}
    text |= {"intermediate_size": 2 * width, "num_hidden_layers": num_layers}
    vision = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 4}
    vision |= {"image_size": 4 * grid, "num_image_tokens": grid**2, "projection_dim": width}
    codes = {"num_embeddings": num_codes, "base_channels": 32, "latent_channels": 32}
    codes |= {"projection_dim": width, "image_token_embed_dim": width, "num_res_blocks": 1}
    return {
        "text_config": text | {"num_attention_heads": max(2, width // 32)},
        "vision_config": vision,
        "vq_config": codes | {"channel_multiplier": [1, 1, 1]} | vq,
    }


def random_janus(config: dict[str, Any], dtype: torch.dtype = torch.float32) -> Any:
    torch.manual_seed(0)
    settings = transformers.JanusConfig.from_dict(config)
    return transformers.JanusForConditionalGeneration._from_config(settings, dtype=dtype).eval()


def save_janus(model: Any, folder: Path, captions: list[str] | None = None) -> Path:
    """With a processor whose tokenizer has learned the `captions`."""
    tokenizer = Tokenizer(BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=512,
        special_tokens=list(_MARKS.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([*_WORDS, *(f" {each}" for each in captions or ())], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        "<begin> $A", special_tokens=[("<begin>", 0)]
    )
    marks = dict(_MARKS)
    extra = {name: marks.pop(name) for name in ("boi_token", "eoi_token", "image_token")}
    text = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, extra_special_tokens=extra, **marks
    )
    side = model.config.vision_config.image_size
    pixels = transformers.JanusImageProcessorPil(
        size={"height": side, "width": side}, image_mean=[0.5] * 3, image_std=[0.5] * 3
    )
    transformers.JanusProcessor(pixels, text, chat_template=_TEMPLATE).save_pretrained(folder)
    model.generation_config = transformers.GenerationConfig(
        bos_token_id=text.bos_token_id,
        pad_token_id=text.pad_token_id,
        generation_kwargs={"boi_token_id": text.boi_token_id},
    )
    model.save_pretrained(folder)
    return folder


def random_vq_model(**options: Any) -> Any:
    torch.manual_seed(0)
    model = import_library("diffusers").VQModel(
        down_block_types=["DownEncoderBlock2D"] * 3,
        up_block_types=["UpDecoderBlock2D"] * 3,
        block_out_channels=[32] * 3,
        latent_channels=4,
        num_vq_embeddings=64,
        sample_size=16,
        **options,
    )
    torch.nn.init.normal_(model.quantize.embedding.weight, std=0.3)
    return model.eval()
