"""`hf:NAME` and `hf:FOLDER`: a published model as the files of a bundle that holds no weights."""

import contextlib
import functools
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from infra import storage
from infra.errors import UserError, import_extra
from infra.images import ImagePolicy
from infra.runtime import telemetry
from infra.storage.manifest import File
from models.autoencoders import published_config
from models.autoencoders.diffusers_configs import CONTINUOUS, KNOWN_CONFIGS, describe_continuous
from models.config import ADAPTERS
from models.family import PublishedFamily
from models.generators import published_families
from models.io.hub import CONFIG
from models.io.published import HubRef
from models.spec import AutoencoderSpec, ModelSpec, Reference
from models.text.kinds import TEXT_ENCODERS
from tasks.artifacts.bundles import keep_description, keep_json, keep_tensors
from tasks.artifacts.pinning.pipelines import find_index, pin_pipeline, unknown_pipeline
from tasks.artifacts.pinning.pretrained import (
    ModelClass,
    check_safetensors,
    folder_or_name,
    hub_errors_as_user_errors,
    pin,
    read_licence,
)

PREFIX = "hf:"
_URI = re.compile(r"hf:(?P<name>[^#]*?)(?:@(?P<revision>[\w./-]+))?(?:#(?P<subfolder>.*))?")
_SUBFOLDERS = ("", "vqvae", "movq", "vae")  # Where a pipeline of `diffusers` has its autoencoder.
_VQ_MODEL = "VQModel"
_NOMINAL_SIZE = 256  # An autoencoder takes any size, and a run that reuses it states its own.


def is_published(model: str | None) -> bool:
    return bool(model and model.startswith(PREFIX))


@hub_errors_as_user_errors()
def open_published(model: str) -> tuple[str, dict[str, File], dict[str, Any]]:
    """Return its pinned name, its files and its sampling settings. No weights are read."""
    model, adapter = _split_adapter(model)
    ref, base = _pin(model)
    uri = PREFIX + ref.name
    if not ref.is_folder:
        uri += f"@{ref.revision}"
    family = _family_of(base)
    if ref.subfolder and "index" not in base:
        uri += f"#{ref.subfolder}"
    if family is None:
        if adapter:
            raise no_generator(model)
        return uri, keep_description(_describe(base)[0]), {}
    tokenizer, base["token_ids"] = family.read_tokenizer(ref)
    autoencoder, spec = _describe(base)
    assert spec is not None
    files = keep_description(autoencoder) | keep_json({"tokenizer.json": tokenizer})
    if adapter:
        lora, tensors = family.read_adapter(spec, adapter)
        spec = replace(spec, lora=lora)
        files |= keep_tensors(
            ADAPTERS, tensors, storage.home() / "cache" / "published" / "adapters"
        )
        uri += f"+{adapter}"
    return (
        uri,
        files | keep_description(spec),
        {**family.default_sampling, **family.sampling_for(spec)},
    )


@hub_errors_as_user_errors()
def no_generator(model: str) -> UserError:
    """Say why a published model of which only the autoencoder can be used cannot draw."""
    name, revision, subfolder = _parse(model)
    index = find_index(name, revision) if subfolder in (None, "vae") else None
    if index and not pin_pipeline(name, revision, index):
        return unknown_pipeline(model.partition("#")[0], index)
    return UserError(f"{model} is an autoencoder alone, and cannot draw. It goes in vae.reuse.")


def describe_published(model: str) -> tuple[AutoencoderSpec, ModelSpec | None]:
    """Return enough to plan with. A well-known model needs no network."""
    model, _ = _split_adapter(model)
    name = model.removeprefix(PREFIX)
    for family in published_families():
        if known := family.known_base(name):
            base = {"name": name, "library": family.library, "architecture": family.architecture}
            return _describe(base | known | {"token_ids": {}})
    if config := KNOWN_CONFIGS.get(name):
        base = {"name": name, "library": "diffusers", "architecture": str(config["_class_name"])}
        return _describe(base | {"config": config})
    return _describe(_pin(model)[1] | {"token_ids": {}})


def _family_of(base: Reference) -> PublishedFamily | None:
    kind = base["index"]["_class_name"] if "index" in base else base["config"].get("model_type")
    return next((each for each in published_families() if each.model_type == kind), None)


def _describe(base: Reference) -> tuple[AutoencoderSpec, ModelSpec | None]:
    """Describe its autoencoder, and its generator if it has one."""
    family = _family_of(base)
    spec = family.describe(base) if family else None
    autoencoder = spec.autoencoder if spec else _describe_autoencoder(base)
    policy = ImagePolicy(**autoencoder.image)
    autoencoder = replace(autoencoder, image=policy.as_json())
    return autoencoder, spec and replace(spec, autoencoder=autoencoder, buckets=policy.buckets)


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
    name, revision, subfolder = _parse(model)
    subfolders = [subfolder] if subfolder else _SUBFOLDERS
    try:
        ref = pin(name, subfolders, functools.partial(_recognise, model), revision=revision)
    except UserError:
        if subfolder or not (index := find_index(name, revision)):
            raise
        if pipeline := pin_pipeline(name, revision, index):
            return pipeline
        raise unknown_pipeline(model, index) from None
    # An autoencoder that was found in a folder of that name may be a part of a known pipeline.
    index = find_index(name, revision) if ref.subfolder == "vae" and not subfolder else None
    with contextlib.suppress(UserError):  # It still serves, and `no_generator` names what is wrong.
        if index and (pipeline := pin_pipeline(name, revision, index)):
            return pipeline
    import_extra(ref.library, "finetune")
    check_safetensors(ref)
    extras = {"config": ref.read_json(CONFIG), "licence": read_licence(ref.files())}
    return ref, ref.as_json() | extras


def _parse(model: str) -> tuple[str, str | None, str | None]:
    """Return the name, the revision and the subfolder in `hf:NAME@REVISION#SUBFOLDER`."""
    match = _URI.fullmatch(model)
    assert match
    name, revision, subfolder = match.groups()
    if not name:
        raise UserError(f"{model} names no model. Write hf:NAME or hf:FOLDER.")
    if revision and Path(folder_or_name(f"{name}@{revision}")).is_absolute():
        return f"{name}@{revision}", None, subfolder  # A folder may have an @ in its name.
    return name, revision, subfolder


def _split_adapter(model: str) -> tuple[str, Path | None]:
    """Split `hf:BASE+FILE.safetensors`. Either path may have a plus of its own."""
    if not model.endswith(".safetensors"):
        return model, None
    for plus in re.finditer(r"\+", model):
        if (file := Path(storage.absolute(model[plus.end() :]))).is_file():
            return model[: plus.start()], file
    raise UserError(
        f"{model} names no adapter on this machine. Write hf:BASE+FILE.safetensors. A whole model "
        "in one file must first be saved as a pipeline, with diffusers' from_single_file."
    )


def _recognise(model: str, config: dict[str, Any]) -> ModelClass:
    if family := _family_of({"config": config}):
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
