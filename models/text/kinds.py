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
    """`config` is the library's, and `pooling` that of a sentence encoder, if it is one."""
    architecture = TEXT_ENCODERS[config.model_type]
    text = getattr(config, "text_config", config)
    limit = getattr(text, "max_position_embeddings", max_tokens)
    if architecture == "SiglipTextModel":  # It was trained on one length, and pools at its end.
        how = "siglip"
        width = text.projection_size
        length = limit
    else:
        how = "cls" if pooling.get("pooling_mode_cls_token") else "mean" if pooling else "tokens"
        # RoBERTa and MPNet count their positions from 2.
        width = text.hidden_size
        length = min(max_tokens, limit - 2 * (limit == 514))
    shape = [length if how == "tokens" else 1, width]
    return {"architecture": architecture, "pooling": how, "max_tokens": length, "shape": shape}
