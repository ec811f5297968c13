"""Building a bundle's models from their stored descriptions and weights."""

import hashlib
import importlib
import json
from pathlib import Path
from typing import Any

import torch

from ..bundle import Bundle, ImageReader
from ..config import ModelError, SamplingConfig, TransformerConfig, VaeConfig, check_bundle_format
from ..interfaces import Generator, ImageTokenizer, TextEncoder
from ..layers.lowering import has_bfloat16
from ..sequences import Vocabulary
from ..text.frozen import EncodingTokenizer, Lookup
from ..text.tokenizer import TextTokenizer
from . import lora, pins
from .published import HubRef
from .weights import Locate, PublishedTensors, StoredTensors, Weights


def checked_folder(folder: Path) -> tuple[Locate, dict[str, Any]]:
    """Locates the files in a bundle's folder, and gives the content of its `bundle.json`."""
    try:
        contents = json.loads((folder / "bundle.json").read_bytes())
    except FileNotFoundError:
        raise ModelError(f"{folder} is not a bundle: it has no bundle.json.") from None
    check_bundle_format(contents, str(folder))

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


def open_bundle(
    locate: Locate, reader: ImageReader, sampling: SamplingConfig, device: str = "auto"
) -> Bundle:
    where = choose_device(device)
    transformer = empty_transformer(locate).requires_grad_(False)
    transformer.narrow(torch.bfloat16 if has_bfloat16(where) else torch.float32)
    open_weights("transformer", locate).load_into(transformer, where)
    return Bundle(
        load_vae(locate, where),
        transformer.sampler_for_inference(),
        load_tokenizer(locate, where),
        reader,
        read_description("transformer", locate)["tasks"],
        sampling,
        lambda: torch.autocast(where.type, torch.bfloat16, enabled=has_bfloat16(where)),
    )


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ModelError(f"The device {name!r} is not available here. Try auto or cpu.") from error


def read_description(name: str, locate: Locate) -> dict[str, Any]:
    return pins.joined(name, lambda file: locate(file).read_bytes())


def open_weights(name: str, locate: Locate) -> Weights:
    """Those of the "vae" or the "transformer", with any adapters merged in."""
    weights, adapters = _stored_weights(name, locate)
    if adapters is None:
        return weights
    return lora.Merged(weights, adapters, **read_description(name, locate)["lora"])


def unmerged_weights(locate: Locate) -> Weights:
    """A generator's, by their names in a model that has adapters, or without their effect."""
    return lora.Unmerged(*_stored_weights("transformer", locate))


def untuned_weights(locate: Locate) -> Weights | None:
    """Those of a generator's published base, or of the model under its adapters."""
    description = read_description("transformer", locate)
    if "lora" in description:
        return unmerged_weights(locate)
    is_tuned = "base" in description and "weights" not in description
    return _published_weights(description) if is_tuned else None


def _stored_weights(name: str, locate: Locate) -> tuple[Weights, Weights | None]:
    description = read_description(name, locate)
    adapters = StoredTensors(lora.STORED_AS, locate) if "lora" in description else None
    if description.get("weights") == "base":
        return _published_weights(description), adapters
    return StoredTensors(name, locate), adapters


def _published_weights(description: dict[str, Any]) -> Weights:
    base = description["base"]
    return PublishedTensors(HubRef.of(base), base["submodule"])


def create_image_tokenizer(config: VaeConfig, channels: int, base: Any = None) -> ImageTokenizer:
    return _create("autoencoders", config, channels, base)


def create_generator(
    config: TransformerConfig, vocabulary: Vocabulary, base: Any = None
) -> Generator:
    return _create("generators", config, vocabulary, base)


def _create(package: str, config: Any, other: Any, base: dict[str, Any] | None) -> Any:
    """On the meta device, from the module that `config.type` names.

    Only a model whose architecture is a published one's is given that `base`.
    """
    create = importlib.import_module(f"..{package}.{config.type}", __package__).create
    with torch.device("meta"):
        return create(config, other, base) if base else create(config, other)


def empty_vae(locate: Locate) -> ImageTokenizer:
    description = read_description("vae", locate)
    config = VaeConfig(**description["model"])
    return create_image_tokenizer(config, description["image"]["channels"], description.get("base"))


def load_vae(locate: Locate, device: torch.device | str) -> ImageTokenizer:
    return open_weights("vae", locate).load_into(empty_vae(locate), device)


def empty_transformer(locate: Locate) -> Generator:
    return described_generator(read_description("transformer", locate))


def described_generator(description: dict[str, Any]) -> Generator:
    """Without adapters. It is frozen if its weights are those of a base."""
    config = TransformerConfig(**description["model"])
    vocabulary = Vocabulary(**description["vocabulary"])
    model = create_generator(config, vocabulary, description.get("base"))
    return model.requires_grad_(False) if description.keys() & {"lora", "weights"} else model


def trainable_generator(description: dict[str, Any], base: Weights | None = None) -> Generator:
    """With adapters, if it is described with them. What `base` lacks is then trained whole."""
    model = described_generator(description)
    if "lora" in description:
        lora.add_adapters(model, **description["lora"], base=base)
    return model


def frozen_weights(locate: Locate) -> Weights:
    """A generator's without any adapters."""
    return _stored_weights("transformer", locate)[0]


def load_tokenizer(
    locate: Locate, device: torch.device | str = "cpu", lookup: Lookup | None = None
) -> TextEncoder:
    """The last two are for a frozen text encoder, if the model has one."""
    description = read_description("transformer", locate)
    definition = locate("tokenizer.json").read_text("utf-8")
    tokenizer = TextTokenizer(definition, description["max_text_tokens"])
    if encoder := description.get("text_encoder"):
        return EncodingTokenizer(tokenizer, encoder, device, lookup)
    return tokenizer
