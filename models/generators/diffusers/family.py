"""What is the same for every pipeline: its checks, its description, and the way to its parts."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...autoencoders.diffusers_configs import describe_continuous
from ...errors import ModelError
from ...spec import AutoencoderSpec, ModelSpec, Reference
from .traits import PipelineConfig, PipelineTraits


class PipelineFamily(PipelineTraits):
    def create(self, spec: ModelSpec) -> object:
        from .model import Denoiser

        return Denoiser(spec, self)

    def check(self, spec: ModelSpec) -> None:
        if spec.base is None:
            raise ModelError(f"{self.noun} starts from published weights. Set dalle.init=hf:NAME.")
        limit = self.max_text_tokens
        if not (limit if self.has_fixed_text_length else 8) <= spec.max_text_tokens <= limit:
            allowed = limit if self.has_fixed_text_length else f"from 8 to {limit}"
            raise ModelError(f"For a {self.noun}, dalle.text.max_tokens is {allowed}.")
        step = self.size_multiple
        if any(side % step for shape in spec.shapes for side in shape):
            raise ModelError(
                f"The sides of a {self.noun}'s images are multiples of {step} px. Make "
                f"data.image_size one, and with buckets set data.bucket_multiple={step}."
            )

    def check_training(self, spec: ModelSpec) -> None:
        assert spec.base
        if self.is_distilled(spec.base) and not spec.config.allow_distilled:
            raise ModelError(
                f"{spec.base['name']} is distilled to draw in a few steps, which tuning would "
                f"undo. Train on its base, with --set dalle.init=hf:{self.base_to_train_on}. The "
                "adapter can then be used with either. To go on all the same, set "
                "dalle.model.allow_distilled=true."
            )

    def check_text_encoder(self) -> None:
        raise ModelError(f"A {self.noun} has its own text encoder. Leave dalle.text.encoder out.")

    def sampling_for(self, spec: ModelSpec) -> Mapping[str, Any]:
        assert spec.base
        return self.distilled_sampling if self.is_distilled(spec.base) else self.sampling

    def introduction(self, spec: ModelSpec) -> str:
        return f"A {self.noun}, tuned with Tessera."

    def describe(self, base: Reference) -> ModelSpec:
        base = dict(base)
        vae = base.pop("vae")
        first, *others = base.pop("text_encoders")
        vae_config, channels = describe_continuous(vae["name"], vae["config"])
        reduction = vae_config.stack_factor * 2 ** len(vae_config.stages)
        image: dict[str, Any] = {
            "size": self.native_size(base["config"], reduction),
            "channels": channels,
        }
        image |= {"fit": "bucket", "bucket_multiple": self.size_multiple}
        usage = {
            "family": self.name,
            "others": others,
            "pooling": "pipeline",
            "max_tokens": self.max_text_tokens,
            "shape": [self.max_text_tokens, self.text_width(base["config"])],
            "anchors": None,
        }
        return ModelSpec(
            AutoencoderSpec(vae_config, image, vae | {"submodule": ""}),
            PipelineConfig(self.name),
            text_size=0,
            max_text_tokens=self.max_text_tokens,
            longest_caption=self.max_text_tokens,
            text_encoder=first | usage,
            base=base,
            has_base_weights=True,
        )

    def known_base(self, name: str) -> Reference | None:
        if name != self.base_to_train_on:
            return None
        vae = self.published_configs["vae"]
        return {
            "config": self.published_configs["denoiser"],
            "index": {"_class_name": self.model_type},
            "scheduler": {},
            "vae": {"name": name, "architecture": vae["_class_name"], "config": vae},
            "text_encoders": [{"name": name}],
        }

    def read_tokenizer(self, ref: Any) -> tuple[dict[str, Any], dict[str, int]]:
        """Its text encoder has the real one. This only lets every bundle have the same files."""
        from ...text.tokenizer import TextTokenizer

        return json.loads(TextTokenizer.train([], vocab_size=0, max_tokens=0).definition), {}

    def frozen_encoder(self, description: Reference, device: Any) -> Any:
        from .text import PromptEncoder

        return PromptEncoder(self, description, device)

    def text_encoder(self, spec: ModelSpec, device: Any, lookup: Any) -> Any:
        from .text import PromptReader

        return PromptReader(self, spec, device, lookup)

    def write_adapter(self, files: Any, folder: Path) -> None:
        from .adapters import write_adapter

        write_adapter(self, files, folder)

    def write_merged(self, files: Any, folder: Path) -> None:
        from .adapters import write_pipeline

        write_pipeline(self, files, folder)

    def read_adapter(self, spec: ModelSpec, file: Path) -> tuple[Mapping[str, Any], dict[str, Any]]:
        from .adapters import read_adapter

        return read_adapter(self, spec, file)

    def usage(self, spec: ModelSpec, prompt: str, sampling: Any, is_merged: bool) -> str:
        from .card import usage

        return usage(self, spec, prompt, sampling, is_merged)
