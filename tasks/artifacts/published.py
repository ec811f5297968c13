"""`hf:NAME` and `hf:FOLDER`: a published model as the files of a bundle that holds no weights."""

import functools
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from infra.errors import UserError, import_extra
from infra.images import ImagePolicy
from infra.runtime import telemetry
from infra.storage.manifest import File
from models.autoencoders import published_config
from models.autoencoders.diffusers_configs import CONTINUOUS, describe_continuous
from models.family import PublishedFamily
from models.generators import families
from models.io.hub import CONFIG
from models.io.published import HubRef
from models.spec import AutoencoderSpec, ModelSpec, Reference
from models.text.kinds import TEXT_ENCODERS
from tasks.artifacts.bundles import keep_description, keep_json
from tasks.artifacts.pretrained import (
    ModelClass,
    check_safetensors,
    folder_or_name,
    hub_errors_as_user_errors,
    pin,
    read_licence,
)

PREFIX = "hf:"
_URI = re.compile(r"hf:(?P<name>[^#]*?)(?:@(?P<revision>[\w.-]+))?(?:#(?P<subfolder>.*))?")
_SUBFOLDERS = ("", "vqvae", "movq", "vae")  # Where a pipeline of `diffusers` has its autoencoder.
_VQ_MODEL = "VQModel"
_NOMINAL_SIZE = 256  # An autoencoder takes any size, and a run that reuses it states its own.


def is_published(model: str | None) -> bool:
    return bool(model and model.startswith(PREFIX))


@hub_errors_as_user_errors()
def open_published(model: str) -> tuple[str, dict[str, File], dict[str, Any]]:
    """Return its pinned name, its files and its sampling settings. No weights are read."""
    ref, base = _pin(model)
    uri = PREFIX + ref.name
    if not ref.is_folder:
        uri += f"@{ref.revision}"
    if ref.subfolder:
        uri += f"#{ref.subfolder}"
    family = _family_of(base["config"])
    if family is None:
        return uri, keep_description(_describe(base)[0]), {}
    tokenizer, base["token_ids"] = family.read_tokenizer(ref, ref.files())
    autoencoder, spec = _describe(base)
    assert spec is not None
    files = keep_description(autoencoder) | keep_description(spec)
    return uri, files | keep_json({"tokenizer.json": tokenizer}), dict(family.default_sampling)


def describe_published(model: str) -> tuple[AutoencoderSpec, ModelSpec | None]:
    """Return enough to plan with. A well-known model needs no network."""
    name = model.removeprefix(PREFIX)
    for family in _published_families():
        if config := family.known_config(name):
            base = {"name": name, "library": family.library, "architecture": family.architecture}
            return _describe(base | {"config": config, "token_ids": {}})
    return _describe(_pin(model)[1] | {"token_ids": {}})


def _published_families() -> list[PublishedFamily]:
    return [each for each in families() if isinstance(each, PublishedFamily)]


def _family_of(config: dict[str, Any]) -> PublishedFamily | None:
    kind = config.get("model_type")
    return next((each for each in _published_families() if each.model_type == kind), None)


def _describe(base: Reference) -> tuple[AutoencoderSpec, ModelSpec | None]:
    """Describe its autoencoder, and its generator if it has one."""
    family = _family_of(base["config"])
    spec = family.describe(base) if family else None
    autoencoder = spec.autoencoder if spec else _describe_autoencoder(base)
    autoencoder = replace(autoencoder, image=ImagePolicy(**autoencoder.image).as_json())
    return autoencoder, spec and replace(spec, autoencoder=autoencoder)


def _describe_autoencoder(base: Reference) -> AutoencoderSpec:
    if base["architecture"] == _VQ_MODEL:
        return _describe_vq_model(base)
    config, channels = describe_continuous(base["name"], base["config"])
    image = {"size": _NOMINAL_SIZE, "channels": channels}
    return AutoencoderSpec(config, image, base | {"submodule": ""})


def _describe_vq_model(base: Reference) -> AutoencoderSpec:
    """Describe a `VQModel` of `diffusers`, whose config does not say which pixels it takes.

    aMUSEd's, the one that looks its codes up in the codebook, takes 0 to 1, and the others -1 to 1.
    """
    config = base["config"]
    black = 0 if config.get("lookup_from_codebook") else -1
    return AutoencoderSpec(
        published_config(config["block_out_channels"], config["num_vq_embeddings"]),
        {"size": config["sample_size"], "channels": config["in_channels"]},
        base | {"submodule": "", "pixel_range": [black, 1]},
    )


@hub_errors_as_user_errors()
def _pin(model: str) -> tuple[HubRef, Reference]:
    """Return a reference to the model, and the same as the `base` of a description."""
    telemetry.switch_off()
    import_extra("transformers", "finetune")
    match = _URI.fullmatch(model)
    assert match
    name, revision, subfolder = match.groups()
    if not name:
        raise UserError(f"{model} names no model. Write hf:NAME or hf:FOLDER.")
    if revision and Path(folder_or_name(f"{name}@{revision}")).is_absolute():
        name += f"@{revision}"  # A folder may have an @ in its name.
        revision = None
    subfolders = [subfolder] if subfolder else _SUBFOLDERS
    ref = pin(name, subfolders, functools.partial(_recognise, model), revision=revision)
    import_extra(ref.library, "finetune")
    check_safetensors(ref)
    extras = {"config": ref.read_json(CONFIG), "licence": read_licence(ref.files())}
    return ref, ref.as_json() | extras


def _recognise(model: str, config: dict[str, Any]) -> ModelClass:
    if family := _family_of(config):
        return ModelClass(family.library, family.architecture)
    kind = config.get("model_type") or config.get("_class_name")
    if kind in (_VQ_MODEL, *CONTINUOUS):
        return ModelClass("diffusers", kind)
    if kind == "multi_modality":
        raise UserError(
            f"{model} is in DeepSeek's own format, which needs its remote code. Use the same "
            "weights as converted for transformers, such as hf:deepseek-community/Janus-Pro-1B."
        )
    hint = " For text, set dalle.text.encoder." if kind in TEXT_ENCODERS else ""
    if kind is None and "#" not in model:  # Some pipelines have an empty config.json at their top.
        hint = f" If it is a pipeline, name its autoencoder's folder, as in {model}#vae."
    raise UserError(
        f"{model} is a {kind or 'nameless kind of'} model. Tessera can start from Janus, and can "
        f"reuse its VQ-VAE or these classes of diffusers: {', '.join([*CONTINUOUS, _VQ_MODEL])}."
        f"{hint}"
    )
