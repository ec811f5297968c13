"""Building a bundle's models from their specs and their stored weights."""

import functools
import hashlib
import json
from pathlib import Path
from typing import Any

import torch

from ..config import ADAPTERS
from ..errors import ModelError
from ..generators import family_named
from ..interfaces import Autoencoder, Generator, TextEncoder
from ..spec import AutoencoderSpec, ModelSpec, Reference
from ..text.frozen import EncodingTokenizer, FrozenEncoder, Lookup
from ..text.tokenizer import TextTokenizer
from . import lora
from .migrations import check_format
from .published import HubRef
from .quantizing import Quantizing
from .weights import Locate, PublishedFiles, PublishedTensors, StoredTensors, Weights


def checked_folder(folder: Path) -> tuple[Locate, dict[str, Any]]:
    """Return what locates the files in a bundle's folder, and the content of its `bundle.json`."""
    try:
        contents = json.loads((folder / "bundle.json").read_bytes())
    except FileNotFoundError:
        raise ModelError(f"{folder} is not a bundle: it has no bundle.json.") from None
    check_format(contents, str(folder))

    def locate(name: str) -> Path:
        try:
            with (folder / name).open("rb") as file:
                found = hashlib.file_digest(file, "sha256").hexdigest()
        except FileNotFoundError:
            raise ModelError(f"{folder / name} is missing. Copy the bundle again.") from None
        if found != contents["files"][name]["sha256"]:
            raise ModelError(f"{folder / name} is not the file that bundle.json names.")
        return folder / name

    return locate, contents


def create_autoencoder(spec: AutoencoderSpec) -> Autoencoder:
    """Build it on the meta device."""
    with torch.device("meta"):
        return spec.kind.create(spec)


def create_generator(spec: ModelSpec) -> Generator:
    """Build it on the meta device, for the weights that `ModelFiles.weights` gives."""
    return trainable_generator(spec) if spec.family.keeps_adapters else _without_adapters(spec)


def trainable_generator(spec: ModelSpec, base: Weights | None = None) -> Generator:
    """Build it with its adapters, if it has any. What `base` lacks is then trained whole."""
    model = _without_adapters(spec)
    if spec.lora:
        lora.add_adapters(model, **spec.lora, base=base)
    return model


def _without_adapters(spec: ModelSpec) -> Generator:
    """It is frozen if its weights are a base's."""
    with torch.device("meta"):
        model = spec.family.create(spec)
    return model.requires_grad_(False) if spec.lora or spec.has_base_weights else model


def create_frozen_encoder(description: Reference, device: torch.device) -> Any:
    """Return what computes the states of captions, as they are stored."""
    if "family" in description:
        return family_named(description["family"]).frozen_encoder(description, device)
    return FrozenEncoder(description, device)


class ModelFiles:
    """The files of a bundle, or of its autoencoder alone. Each is read when it is first needed."""

    def __init__(self, locate: Locate) -> None:
        self.locate = locate

    @functools.cached_property
    def autoencoder_spec(self) -> AutoencoderSpec:
        return AutoencoderSpec.read(self._read)

    @functools.cached_property
    def spec(self) -> ModelSpec:
        return ModelSpec.read(self._read)

    def autoencoder_weights(self) -> Weights:
        base = self.autoencoder_spec.base
        return _published(base) if base else StoredTensors("vae", self.locate)

    def load_autoencoder(self, device: torch.device | str) -> Autoencoder:
        model = create_autoencoder(self.autoencoder_spec)
        return self.autoencoder_weights().load_into(model, device)

    def weights(self) -> Weights:
        """Return the weights for the model that `create_generator` builds."""
        keeps_adapters = self.spec.family.keeps_adapters
        return self.unmerged_weights() if keeps_adapters else self.merged_weights()

    def merged_weights(self) -> Weights:
        """Return the generator's weights, with any adapters merged in."""
        if not (settings := self.spec.lora):
            return self.frozen_weights()
        return lora.Merged(
            self.frozen_weights(), self.adapters(), settings["rank"], settings["alpha"]
        )

    def frozen_weights(self) -> Weights:
        """Return the generator's weights without any adapters."""
        if self.spec.has_base_weights:
            return Quantizing(self.base_weights())
        return Quantizing(StoredTensors("transformer", self.locate))

    def base_weights(self) -> Weights:
        assert self.spec.base
        return _published(self.spec.base)

    def unmerged_weights(self) -> Weights:
        """Return the weights by their names in a model that has adapters."""
        return lora.Unmerged(self.frozen_weights(), self.adapters() if self.spec.lora else None)

    def untuned_weights(self) -> Weights | None:
        """Return those that turn the model into the one under its adapters, or into its base."""
        spec = self.spec
        if spec.lora:
            return lora.NoAdapters() if spec.family.keeps_adapters else self.unmerged_weights()
        return self.base_weights() if spec.base and not spec.has_base_weights else None

    def adapters(self) -> StoredTensors:
        return StoredTensors(ADAPTERS, self.locate)

    def load_tokenizer(
        self, device: torch.device | str = "cpu", lookup: Lookup | None = None
    ) -> TextEncoder:
        """The arguments are for a frozen text encoder, if the model has one."""
        if own := self.spec.family.text_encoder(self.spec, device, lookup):
            return own
        tokenizer = TextTokenizer(self._read("tokenizer.json").decode(), self.spec.max_text_tokens)
        if encoder := self.spec.text_encoder:
            return EncodingTokenizer(tokenizer, encoder, device, lookup)
        return tokenizer

    def _read(self, name: str) -> bytes:
        return self.locate(name).read_bytes()


def _published(base: Reference) -> Weights:
    ref = HubRef.of(base)
    return PublishedTensors(ref, base["submodule"]) if "submodule" in base else PublishedFiles(ref)
