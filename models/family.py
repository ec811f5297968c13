"""A kind of generator. Nothing outside a family's own folder asks which kind a model is.

A family answers all that can be known without building a model, so it imports torch only in
`create`. The `Generator` that it builds has the loss, the sampler and the memory estimate.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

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

    def check_text_encoder(self) -> None:  # noqa: B027 (Most families take one.)
        """Raise if it takes no frozen text encoder. This is asked before one is downloaded."""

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
    """What the `config.json` of such a model calls it."""
    library: str
    architecture: str
    """The name of its class in that library."""
    default_sampling: Mapping[str, Any]
    code_rule: Mapping[str, str] = MappingProxyType({})
    """The entries of its autoencoder's `base` that say how codes are chosen. Format 2 had none."""

    @abstractmethod
    def describe(self, base: dict[str, Any]) -> Any:
        """Return the `ModelSpec` of the untuned model that a reference names."""

    @abstractmethod
    def read_tokenizer(self, ref: Any, snapshot: Any) -> tuple[dict[str, Any], dict[str, int]]:
        """Return the content of a `tokenizer.json`, and the ids of its special tokens."""

    def known_config(self, name: str) -> dict[str, Any] | None:
        """Return the config of a well-known model, so that planning needs no network."""
        return None
