"""`hf:NAME` and `hf:FOLDER`: a published model as the files of a bundle that holds no weights."""

import json
import re
from pathlib import Path
from typing import Any

from infra.errors import UserError, import_extra
from infra.images import ImagePolicy
from infra.runtime import telemetry
from infra.storage.manifest import File
from models import catalogue
from models.io.hub import Snapshot, find_snapshot, first_line, settle_commit
from models.io.published import HubRef
from models.text.tokenizer import TEMPLATE
from tasks.artifacts.bundles import content_digest, keep_description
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
_PROMPT = "TESSERAPROMPT"

Descriptions = dict[str, dict[str, Any]]


def is_published(model: str | None) -> bool:
    return bool(model and model.startswith(PREFIX))


@hub_errors_as_user_errors()
def open_published(model: str) -> tuple[str, dict[str, File], dict[str, Any]]:
    """Its pinned name, its files and its sampling settings. No weights are read."""
    base, snapshot = _pin(model)
    published = HubRef.of(base)
    tokenizer = None
    if base["architecture"] == catalogue.JANUS:
        tokenizer, base["token_ids"] = _janus_text(published, snapshot)
    descriptions = _describe(base)
    files = keep_description("vae", descriptions["vae"])
    if tokenizer:
        generator = descriptions["transformer"] | {"vae": content_digest(files)}
        files |= keep_description("transformer", generator)
        files |= keep_description("tokenizer", tokenizer)
    uri = PREFIX + published.name + f"@{published.revision}" * (not published.is_folder)
    uri += f"#{published.subfolder}" * bool(published.subfolder)
    return uri, files, catalogue.JANUS_SAMPLING if tokenizer else {}


def describe_published(model: str) -> Descriptions:
    """Enough to plan with. The shapes of DeepSeek's own models need no network."""
    name = model.removeprefix(PREFIX)
    if config := catalogue.known_config(name):
        base = {"name": name, "library": "transformers", "architecture": catalogue.JANUS}
        return _describe(base | {"config": config, "token_ids": {}})
    return _describe(_pin(model)[0] | {"token_ids": {}})


def _describe(base: dict[str, Any]) -> Descriptions:
    found = {}
    if base["architecture"] == catalogue.JANUS:
        found["vae"], found["transformer"] = catalogue.describe_janus(base)
    else:
        found["vae"] = catalogue.describe_vq_model(base)
    found["vae"]["image"] = ImagePolicy(**found["vae"]["image"]).as_json()
    return found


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
    if kind == "janus":
        return "transformers", catalogue.JANUS, config
    if kind == catalogue.VQ_MODEL:
        return "diffusers", kind, config
    if kind == "multi_modality":
        raise UserError(
            f"{model} is in DeepSeek's own format, which needs its remote code. Use the same "
            "weights as converted for transformers, such as hf:deepseek-community/Janus-Pro-1B."
        )
    raise UserError(
        f"{model} is a {kind} model. Tessera can start from Janus, or reuse its VQ-VAE or a "
        "VQModel of diffusers."
        + " For text, set dalle.text.encoder."
        * (kind in catalogue.TEXT_ENCODERS)
    )


def _janus_text(base: HubRef, snapshot: Snapshot) -> tuple[dict[str, Any], dict[str, int]]:
    """Its `tokenizer.json` with the processor's template, and the ids that guidance needs."""
    processor = base.load("JanusProcessor", base.subfolder)
    if not processor.chat_template:
        raise UserError(f"{base.name} has no chat template. Save its processor beside the model.")
    message = {"role": "user", "content": [{"type": "text", "text": _PROMPT}]}
    prompt = processor.apply_chat_template([message], add_generation_prompt=True)
    tokenizer = processor.tokenizer
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    definition["model"][TEMPLATE] = (prompt + processor.image_start_token).split(_PROMPT)
    generation = snapshot.read_json(base.subfolder, "generation_config.json") or {}
    ids = {each: getattr(tokenizer, f"{each}_token_id") for each in ("bos", "pad", "boi")}
    stated = {each: generation.get(f"{each}_token_id") for each in ids}
    return definition, ids | {name: each for name, each in stated.items() if each is not None}
