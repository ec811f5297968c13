"""The published text encoders that a generator can read prompts through."""

from typing import Any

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


def describe_text_encoder(config: Any, pooling: dict[str, Any], max_tokens: int) -> dict[str, Any]:
    """Say how an encoder is pooled, how many tokens it reads, and the most states that it gives.

    `config` is the library's. `pooling` is a sentence encoder's own config, and is otherwise empty.
    """
    text = getattr(config, "text_config", config)
    limit = getattr(text, "max_position_embeddings", max_tokens)
    if TEXT_ENCODERS[config.model_type] == "SiglipTextModel":
        # It was trained on one length, and pools at its end.
        return {"pooling": "siglip", "max_tokens": limit, "shape": [1, text.projection_size]}
    if limit == 514:  # RoBERTa and MPNet count their positions from 2.
        limit = 512
    length = min(max_tokens, limit)
    if not pooling:
        return {"pooling": "tokens", "max_tokens": length, "shape": [length, text.hidden_size]}
    mode = "cls" if pooling.get("pooling_mode_cls_token") else "mean"
    return {"pooling": mode, "max_tokens": length, "shape": [1, text.hidden_size]}
