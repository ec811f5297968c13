"""The family of DeepSeek's Janus, whose architecture and first weights are published."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

from ...autoencoders import published_config
from ...errors import ModelError
from ...family import NATS, PublishedFamily
from ...io.published import HubRef, import_library, quiet
from ...spec import AutoencoderSpec, ModelSpec
from ...text.tokenizer import TEMPLATE
from ..common import BlocksConfig

_TEXT_TOKENS = 256
_PROMPT = "TESSERAPROMPT"
_SIZES = {  # Width, MLP width, layers and heads.
    "deepseek-community/Janus-Pro-1B": (2048, 5632, 24, 16),
    "deepseek-community/Janus-Pro-7B": (4096, 11008, 30, 32),
}


@dataclass(frozen=True)
class JanusConfig(BlocksConfig):
    """The sizes are those of the published model, whatever is set."""

    type: str = "janus"


class JanusFamily(PublishedFamily):
    config_class = JanusConfig
    noun = "Janus model"
    loss_id = NATS
    sampling_settings = ("guidance", "temperature", "top_k", "top_p")
    model_type = "janus"
    library = "transformers"
    architecture = "JanusForConditionalGeneration"
    default_sampling = MappingProxyType(
        {"guidance": 5.0, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
    )
    code_rule = MappingProxyType({"code_distance": "cosine"})

    def create(self, spec: ModelSpec) -> object:
        from .model import Janus

        return Janus(spec)

    def check(self, spec: ModelSpec) -> None:
        if spec.base is None:
            raise ModelError("Janus starts from published weights. Set dalle.init=hf:NAME.")
        if spec.buckets:
            raise ModelError("Janus draws only squares. Set data.fit=crop or data.fit=pad.")

    def check_text_encoder(self) -> None:
        raise ModelError("Janus reads prompts itself. Leave dalle.text.encoder out.")

    def min_parameters(self, spec: ModelSpec) -> int:
        return spec.config.block_parameters

    def introduction(self, spec: ModelSpec) -> str:
        rows, columns = spec.grid
        return f"Janus, fine-tuned with Tessera. It draws {columns} by {rows} tokens."

    def describe(self, base: dict[str, Any]) -> ModelSpec:
        with quiet(transformers := import_library(self.library)):
            config = transformers.JanusConfig.from_dict(base["config"])
        text = config.text_config
        if text.model_type != "llama" or text.rope_parameters["rope_type"] != "default":
            raise ModelError(
                f"{base['name']} is not built on a Llama with plain RoPE, as Janus is."
            )
        vq = config.vq_config
        widths = [vq.base_channels * each for each in vq.channel_multiplier]
        side = math.isqrt(config.vision_config.num_image_tokens) * 2 ** (len(widths) - 1)
        shared = {name: value for name, value in base.items() if name != "token_ids"}
        use = {"submodule": "model.vqmodel", "pixel_range": [-1, 1], **self.code_rule}
        autoencoder = AutoencoderSpec(
            published_config(widths, vq.num_embeddings),
            {"size": side, "channels": vq.in_channels},
            shared | use,
        )
        sizes = JanusConfig(
            width=text.hidden_size,
            num_layers=text.num_hidden_layers,
            num_heads=text.num_attention_heads,
            mlp_width=text.intermediate_size,
        )
        return ModelSpec(
            autoencoder,
            sizes,
            text.vocab_size,
            max_text_tokens=_TEXT_TOKENS,
            longest_caption=_TEXT_TOKENS,
            base=base | {"submodule": "model"},
            has_base_weights=True,
        )

    def read_tokenizer(self, ref: HubRef) -> tuple[dict[str, Any], dict[str, int]]:
        """Return the tokenizer with the processor's template, and the ids that guidance needs."""
        processor = ref.load("JanusProcessor", ref.subfolder)
        if not processor.chat_template:
            raise ModelError(
                f"{ref.name} has no chat template. Save its processor beside the model."
            )
        message = {"role": "user", "content": [{"type": "text", "text": _PROMPT}]}
        prompt = processor.apply_chat_template([message], add_generation_prompt=True)
        tokenizer = processor.tokenizer
        definition = json.loads(tokenizer.backend_tokenizer.to_str())
        definition["model"][TEMPLATE] = (prompt + processor.image_start_token).split(_PROMPT)
        generation = ref.read_json("generation_config.json")
        ids = {}
        for name in ("bos", "pad", "boi"):
            stated = generation.get(f"{name}_token_id")
            ids[name] = getattr(tokenizer, f"{name}_token_id") if stated is None else stated
        return definition, ids

    def known_base(self, name: str) -> dict[str, Any] | None:
        if name not in _SIZES:
            return None
        width, inner_width, num_layers, num_heads = _SIZES[name]
        config = {
            "model_type": "janus",
            "text_config": {
                "model_type": "llama",
                "vocab_size": 102400,
                "hidden_size": width,
                "intermediate_size": inner_width,
                "num_hidden_layers": num_layers,
                "num_attention_heads": num_heads,
            },
            "vision_config": {"projection_dim": width},
            "vq_config": {"projection_dim": width, "image_token_embed_dim": width},
        }
        return {"config": config}

    def write_adapter(self, files: Any, folder: Path) -> None:
        from .export import write_peft_adapter

        write_peft_adapter(files, folder)

    def write_merged(self, files: Any, folder: Path) -> None:
        from .export import write_whole

        write_whole(files, folder)

    def usage(self, spec: ModelSpec, prompt: str, sampling: Any, is_merged: bool) -> str:
        return "`transformers` opens this folder as it does the base." if is_merged else ""


FAMILY = JanusFamily()
