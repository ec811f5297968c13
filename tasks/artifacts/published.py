"""`hf:NAME` and `hf:FOLDER`: a published model as the files of a bundle that holds no weights."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from infra.errors import UserError, import_extra
from infra.images import ImagePolicy
from infra.runtime import telemetry
from infra.storage.manifest import File
from models.autoencoders import published_config
from models.family import PublishedFamily
from models.generators import families
from models.io.hub import Snapshot, find_snapshot, first_line, settle_commit
from models.io.published import HubRef
from models.spec import AutoencoderSpec, ModelSpec, Reference
from models.text.kinds import TEXT_ENCODERS
from tasks.artifacts.bundles import keep_description, keep_json
from tasks.artifacts.pretrained import (
    check_safetensors,
    config_path,
    folder_or_name,
    hub_errors_as_user_errors,
    read_licence,
)

PREFIX = "hf:"
_URI = re.compile(r"hf:(?P<name>[^#]*?)(?:@(?P<revision>[\w.-]+))?(?:#(?P<subfolder>.*))?")
_TOKENIZER_FOLDERS = ("vqvae", "movq", "vae")  # In the pipelines of `diffusers`.
_VQ_MODEL = "VQModel"


def is_published(model: str | None) -> bool:
    return bool(model and model.startswith(PREFIX))


@hub_errors_as_user_errors()
def open_published(model: str) -> tuple[str, dict[str, File], dict[str, Any]]:
    """Its pinned name, its files and its sampling settings. No weights are read."""
    base, snapshot = _pin(model)
    ref = HubRef.of(base)
    uri = PREFIX + ref.name + f"@{ref.revision}" * (not ref.is_folder)
    uri += f"#{ref.subfolder}" * bool(ref.subfolder)
    family = _family_of(base["config"])
    if family is None:
        return uri, keep_description(_describe(base)[0]), {}
    tokenizer, base["token_ids"] = family.read_tokenizer(ref, snapshot)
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
    return _describe(_pin(model)[0] | {"token_ids": {}})


def _published_families() -> list[PublishedFamily]:
    return [each for each in families() if isinstance(each, PublishedFamily)]


def _family_of(config: dict[str, Any]) -> PublishedFamily | None:
    kind = config.get("model_type")
    return next((each for each in _published_families() if each.model_type == kind), None)


def _describe(base: Reference) -> tuple[AutoencoderSpec, ModelSpec | None]:
    family = _family_of(base["config"])
    spec = family.describe(base) if family else None
    autoencoder = spec.autoencoder if spec else _describe_vq_model(base)
    autoencoder = replace(autoencoder, image=ImagePolicy(**autoencoder.image).as_json())
    return autoencoder, spec and replace(spec, autoencoder=autoencoder)


def _describe_vq_model(base: Reference) -> AutoencoderSpec:
    """Its config does not say which pixels it takes.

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
def _pin(model: str) -> tuple[dict[str, Any], Snapshot]:
    """Return the `base` of a description, and the files that it is pinned to."""
    telemetry.switch_off()
    import_extra("transformers", "finetune")
    match = _URI.fullmatch(model)
    assert match
    name, revision, subfolder = match.groups()
    # A folder may have an @ in its name.
    folder = folder_or_name(f"{name}@{revision}" if revision else name or "?")
    name = folder if Path(folder).is_absolute() else name
    places = [subfolder.strip("/")] if subfolder else ["", *_TOKENIZER_FOLDERS]
    latest, subfolder = find_snapshot(name, revision, places)
    library, architecture, config = _kind(model, config_path(latest, subfolder))
    import_extra(library, "finetune")
    snapshot = settle_commit(latest, revision, subfolder, subfolder)
    check_safetensors(name, subfolder, library, snapshot.options)
    published = HubRef.to(snapshot, library, architecture, subfolder, subfolder)
    return published.as_json() | {"config": config, "licence": read_licence(snapshot)}, snapshot


def _kind(model: str, path: Path) -> tuple[str, str, dict[str, Any]]:
    try:
        config = json.loads(path.read_bytes())
        kind = config.get("model_type") or config.get("_class_name")
    except (ValueError, AttributeError) as error:
        raise UserError(f"{path} cannot be read ({first_line(error)}). Restore it.") from None
    if family := _family_of(config):
        return family.library, family.architecture, config
    if kind == _VQ_MODEL:
        return "diffusers", kind, config
    if kind == "multi_modality":
        raise UserError(
            f"{model} is in DeepSeek's own format, which needs its remote code. Use the same "
            "weights as converted for transformers, such as hf:deepseek-community/Janus-Pro-1B."
        )
    raise UserError(
        f"{model} is a {kind} model. Tessera can start from Janus, or reuse its VQ-VAE or a "
        "VQModel of diffusers." + " For text, set dalle.text.encoder." * (kind in TEXT_ENCODERS)
    )
