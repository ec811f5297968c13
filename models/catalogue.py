"""The kinds of published model that Tessera can use, described as a bundle describes its own.

A `base` has the fields of a `HubRef`, and "config", the content of the model's `config.json`.
"""

import math
from typing import Any

from .config import ModelError, TransformerConfig, VaeConfig, describe
from .io.published import import_library, quiet

JANUS, VQ_MODEL = "JanusForConditionalGeneration", "VQModel"
JANUS_SAMPLING = {"guidance": 5.0, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
JANUS_CODE_RULE = {"code_distance": "cosine"}
"""In the `base` of Janus's VQ-VAE. Where it is missing, codes were chosen by Euclidean distance."""
_JANUS_TEXT_TOKENS = 256
_JANUS_SIZES = {  # Width, MLP width, layers and heads.
    "deepseek-community/Janus-Pro-1B": (2048, 5632, 24, 16),
    "deepseek-community/Janus-Pro-7B": (4096, 11008, 30, 32),
}
_WHOLE_TEXT_MODELS = ("bert", "distilbert", "mpnet", "roberta", "xlm-roberta")
TEXT_ENCODERS = {
    "t5": "T5EncoderModel",
    "mt5": "MT5EncoderModel",
    "umt5": "UMT5EncoderModel",
    "clip": "CLIPTextModel",
    "clip_text_model": "CLIPTextModel",
    "siglip": "SiglipTextModel",
    "siglip_text_model": "SiglipTextModel",
} | dict.fromkeys(_WHOLE_TEXT_MODELS, "AutoModel")
"""The class that reads each `model_type`."""


def known_config(name: str) -> dict[str, Any] | None:
    """The shape of one of DeepSeek's models, so that it can be planned for without a network."""
    if name not in _JANUS_SIZES:
        return None
    width, inner_width, num_layers, num_heads = _JANUS_SIZES[name]
    text = {"model_type": "llama", "vocab_size": 102400, "hidden_size": width}
    text |= {"intermediate_size": inner_width, "num_hidden_layers": num_layers}
    return {
        "model_type": "janus",
        "text_config": text | {"num_attention_heads": num_heads},
        "vision_config": {"projection_dim": width},
        "vq_config": {"projection_dim": width, "image_token_embed_dim": width},
    }


def describe_janus(base: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its image tokenizer's description, and its generator's."""
    with quiet(transformers := import_library("transformers")):
        config = transformers.JanusConfig.from_dict(base["config"])
    text, vq = config.text_config, config.vq_config
    if text.model_type != "llama" or text.rope_parameters["rope_type"] != "default":
        raise ModelError(f"{base['name']} is not built on a Llama with plain RoPE, as Janus is.")
    widths = [vq.base_channels * each for each in vq.channel_multiplier]
    grid = math.isqrt(config.vision_config.num_image_tokens)
    shared = {name: value for name, value in base.items() if name != "token_ids"}
    vae = _tokenizer(
        shared | {"submodule": "model.vqmodel", "pixel_range": [-1, 1]} | JANUS_CODE_RULE,
        widths,
        vq.num_embeddings,
        {"size": grid * 2 ** (len(widths) - 1), "channels": vq.in_channels},
    )
    sizes = text.hidden_size, text.num_hidden_layers, text.num_attention_heads
    return vae, {
        "model": describe(TransformerConfig(*sizes, text.intermediate_size, type="janus")),
        "vocabulary": {"text_size": text.vocab_size, "image_size": vq.num_embeddings, "grid": grid},
        "max_text_tokens": _JANUS_TEXT_TOKENS,
        "longest_caption": _JANUS_TEXT_TOKENS,
        "tasks": ["text_to_image"],
        "base": base | {"submodule": "model"},
        "weights": "base",
    }


def describe_vq_model(base: dict[str, Any]) -> dict[str, Any]:
    """Its config does not say which pixels it takes. aMUSEd's, the one that looks its codes up in
    the codebook, takes 0 to 1, and the others -1 to 1."""
    config = base["config"]
    own = {"submodule": "", "pixel_range": [0 if config.get("lookup_from_codebook") else -1, 1]}
    image = {"size": config["sample_size"], "channels": config["in_channels"]}
    return _tokenizer(base | own, config["block_out_channels"], config["num_vq_embeddings"], image)


def _tokenizer(
    base: dict[str, Any], widths: list[int], num_codes: int, image: dict[str, int]
) -> dict[str, Any]:
    """Each level of a VQGAN but its last halves the side."""
    stages = tuple((1, width) for width in widths[:-1])
    config = VaeConfig(stages, quantizer="gumbel", num_codes=num_codes, type="published")
    return {"model": describe(config), "image": image, "base": base, "weights": "base"}


def describe_text_encoder(config: Any, pooling: dict[str, Any], max_tokens: int) -> dict[str, Any]:
    """`config` is the library's, and `pooling` that of a sentence encoder, if it is one."""
    architecture, text = TEXT_ENCODERS[config.model_type], getattr(config, "text_config", config)
    limit = getattr(text, "max_position_embeddings", max_tokens)
    if architecture == "SiglipTextModel":  # It was trained on one length, and pools at its end.
        how, width, length = "siglip", text.projection_size, limit
    else:
        how = "cls" if pooling.get("pooling_mode_cls_token") else "mean" if pooling else "tokens"
        # RoBERTa and MPNet count their positions from 2.
        width, length = text.hidden_size, min(max_tokens, limit - 2 * (limit == 514))
    shape = [length if how == "tokens" else 1, width]
    return {"architecture": architecture, "pooling": how, "max_tokens": length, "shape": shape}
