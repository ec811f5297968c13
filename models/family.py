"""A kind of generator. Nothing outside a family's own folder asks which kind a model is.

A family answers all that can be known without building a model, so it imports torch only in
`create`. The `Generator` that it builds has the loss, the sampler and the memory estimate.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from .errors import ModelError

NATS = "nats for each code"
"""The `loss_id` of a model that gives the likelihood of an image's codes."""


class ModelFamily(ABC):
    """Wherever a method takes a `spec`, that is a `ModelSpec` of this family."""

    config_class: Any
    """Its settings under `dalle.model`: a frozen dataclass that extends `GeneratorConfig`."""
    noun: str
    """What messages call one of its models."""
    loss_id: str
    """Two models' losses can be compared if they have the same id and the same autoencoder."""
    tasks: tuple[str, ...] = ("text_to_image",)
    """Those that it can learn."""
    sampling_settings: tuple[str, ...] = ("guidance", "temperature")
    """The fields of `SamplingConfig` that change what it draws."""
    regularisers: tuple[str, ...] = ()
    """Its settings on which no weight depends, so that fine-tuning may change them."""
    denoises = False
    """Whether it refines a whole image in steps, and so can start from a noisy one."""
    size_multiple: int | None = None
    """If it draws any size, and not only those that it was trained on, what the sides divide by."""
    keeps_adapters = False
    """Whether its adapters stay beside its weights when it draws, and are not merged into them."""
    reads_original_size = False
    """Whether it is told the size that each training image had before it was fitted."""
    takes_loss_weights = False
    """Whether its loss follows the `loss_weights` of examples, which masks give."""
    runs_on_xla = True
    overflows_in_fp16 = False
    """Whether its activations exceed float16's range, which no loss scale can mend."""
    autoencoders: Mapping[str, Any] = MappingProxyType({})
    """Each `AutoencoderKind` that it brings, by its name in `vae.model.type`."""

    @abstractmethod
    def create(self, spec: Any) -> Any:
        """Build the `Generator`. It is on the meta device, and has no values yet."""

    @abstractmethod
    def check(self, spec: Any) -> None:
        """Raise a `ModelError` for settings or latents that it cannot take."""

    def own_settings(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Keep those of the settings under `dalle.model` that this family has."""
        names = {field.name for field in dataclasses.fields(self.config_class)}
        return {name: value for name, value in values.items() if name in names}

    def check_training(self, spec: Any) -> None:  # noqa: B027 (Most can be trained further.)
        """Raise if a parent that can draw should not be trained further."""

    def check_text_encoder(self) -> None:  # noqa: B027 (Most families take one.)
        """Raise if it takes no frozen text encoder. This is asked before one is downloaded."""

    def text_encoder(self, spec: Any, device: Any, lookup: Any) -> Any:
        """Return a `TextEncoder` of its own, if it does not read the bundle's tokenizer."""
        return None

    def frozen_encoder(self, description: Any, device: Any) -> Any:
        """Return what computes the stored states for a text encoder of its own."""
        raise NotImplementedError

    def sampling_for(self, spec: Any) -> Mapping[str, Any]:
        """Return the sampling settings that a model's children get where a run sets none."""
        return {}

    def min_parameters(self, spec: Any) -> int:
        """Return a lower bound, by which a model that is far too large is refused at once."""
        return 0

    def split_sizes(self, config: Any) -> tuple[int, int, int] | None:
        """Return the heads, the MLP's width and the width, if tensor parallelism divides them."""
        return None

    def with_first_condition(self, config: Any) -> Any:
        """Return the settings for fine-tuning a model on its first task that has a condition."""
        return config

    def introduction(self, spec: Any) -> str:
        """Begin the model's card."""
        return f"A {self.noun}, trained with Tessera."


class PublishedFamily(ModelFamily):
    """A family whose models start from published weights, which `hf:NAME` names."""

    model_type: str
    """What its `config.json` calls such a model, or the `model_index.json` of a pipeline."""
    library: str
    architecture: str
    """The name of its class in that library."""
    components: Mapping[str, str] = MappingProxyType({})
    """In a pipeline, the folder of the "denoiser", and for that of each text encoder the folder
    of its tokenizer."""
    default_sampling: Mapping[str, Any] = MappingProxyType({})
    """How the untuned model draws, beside what `sampling_for` says."""
    blank_prompt: str | None = None
    """The prompt that stands for none, if its text encoder must have read that."""
    code_rule: Mapping[str, str] = MappingProxyType({})
    """The entries of its autoencoder's `base` that say how codes are chosen. Format 2 had none."""

    @abstractmethod
    def describe(self, base: dict[str, Any]) -> Any:
        """Return the `ModelSpec` of the untuned model that a reference names."""

    @abstractmethod
    def read_tokenizer(self, ref: Any) -> tuple[dict[str, Any], dict[str, int]]:
        """Return the content of a `tokenizer.json`, and the ids of its special tokens."""

    @abstractmethod
    def known_base(self, name: str) -> dict[str, Any] | None:
        """Describe a well-known model from memory, so that planning needs no network."""

    @abstractmethod
    def write_adapter(self, files: Any, folder: Path) -> None:
        """Write the adapters among some `ModelFiles` in the form that other programs read."""

    @abstractmethod
    def write_merged(self, files: Any, folder: Path) -> None:
        """Write the whole base with the tuned weights in it, as its own library saves it."""

    def read_adapter(self, spec: Any, file: Path) -> tuple[Mapping[str, Any], dict[str, Any]]:
        """Read another trainer's adapter. Return the `lora` of a `ModelSpec`, and its tensors."""
        raise ModelError(f"Tessera reads no other trainer's adapters for a {self.noun}.")

    @abstractmethod
    def usage(self, spec: Any, prompt: str, sampling: Any, is_merged: bool) -> str:
        """Say on a card how other programs open what `write_adapter` or `write_merged` wrote."""
