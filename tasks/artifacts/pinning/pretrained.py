"""Pinning a published model: from the name that a user gave to a `HubRef`. No weights are read."""

import contextlib
import json
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from infra import storage
from infra.errors import UserError, import_extra
from infra.runtime import telemetry
from models.io.hub import CONFIG, Snapshot, find_snapshot
from models.io.hub_client import HubError, first_line
from models.io.published import HubRef

JOINT_CLASSES = {"clip": "CLIPModel", "siglip": "SiglipModel"}
"""By `model_type`, the classes that put images and captions in one space."""
_WITHOUT_TEXT = ("dinov2",)
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "spiece.model", "vocab.json")
_CARD = "README.md"
_LICENCE_KEYS = ("license", "license_name", "license_link")


class ModelClass(NamedTuple):
    """What reads a published model."""

    library: str
    architecture: str
    needs_tokenizer: bool = False


@contextlib.contextmanager
def hub_errors_as_user_errors() -> Iterator[None]:
    try:
        yield
    except HubError as error:
        raise UserError(str(error)) from error


@hub_errors_as_user_errors()
def pin(
    name: str,
    subfolders: Sequence[str],
    recognise: Callable[[dict[str, Any]], ModelClass],
    *,
    revision: str | None = None,
    cache_dir: str | None = None,
    offline: bool = False,
) -> HubRef:
    """Find a model in a folder or on the Hub, and fix its version.

    The model is in the first of the `subfolders` that has a `config.json`. `recognise` is given
    that file's content, and raises a `UserError` for a model of the wrong kind.
    """
    telemetry.switch_off()
    if revision is None:
        name = folder_or_name(name)
    cache_dir = cache_dir and storage.absolute(cache_dir)
    subfolders = [each.strip("/") for each in subfolders]
    latest, subfolder = find_snapshot(name, revision, subfolders, cache_dir, offline)
    library, architecture, needs_tokenizer = recognise(_read_config(latest, subfolder))
    tokenizer_subfolder = _find_tokenizer(latest, subfolder) if needs_tokenizer else subfolder
    files = latest.settled(revision, subfolder, tokenizer_subfolder)
    digest = files.digest(subfolder, tokenizer_subfolder)
    revision = files.commit or digest
    ref = HubRef(name, revision, library, architecture, subfolder, tokenizer_subfolder, digest)
    return replace(ref, snapshot=files, variant=files.variant(subfolder))


def pin_transformers(
    name: str, subfolder: str | None, classes: Mapping[str, str], wanted: str = "", **options: Any
) -> HubRef:
    """Pin a model of `transformers`, or the text encoder of a pipeline of `diffusers`.

    `classes` names the class for each `model_type` that will do. `wanted` describes those types in
    an error, where they are too many to list. `options` are those of `pin`.
    """

    def recognise(config: dict[str, Any]) -> ModelClass:
        kind = str(config.get("model_type"))
        if kind not in classes:
            remedy = wanted or f"one of type {' or '.join(classes)}"
            raise UserError(f"{name} is a {kind} model. Name {remedy}.")
        return ModelClass("transformers", classes[kind], kind not in _WITHOUT_TEXT)

    telemetry.switch_off()  # The library reads its switches as it is imported.
    import_extra("transformers", "encoders")
    model = pin(name, [subfolder] if subfolder else ["", "text_encoder"], recognise, **options)
    with hub_errors_as_user_errors():
        if not options.get("offline"):
            model.check_weights_can_be_had()
        _ = model.config  # A config that the library refuses is reported before any work.
    return model


def folder_or_name(name: str) -> str:
    """Return the absolute path of a folder that exists. Anything else is a name on the Hub."""
    path = storage.absolute(name)
    return path if Path(path).is_dir() else name


def _read_config(files: Snapshot, subfolder: str) -> dict[str, Any]:
    if (path := files.find(subfolder, CONFIG)) is None:
        raise UserError(f"{files.name} has no {posixpath.join(subfolder, CONFIG)}.")
    try:
        return {**json.loads(path.read_bytes())}
    except (ValueError, OSError, TypeError) as error:
        raise UserError(f"{path} cannot be read ({first_line(error)}). Restore it.") from None


def _find_tokenizer(files: Snapshot, subfolder: str) -> str:
    """A pipeline keeps the tokenizer of `text_encoder_2` in `tokenizer_2`."""
    places = [subfolder, subfolder.replace("text_encoder", "tokenizer"), ""]
    if (found := files.find_first(places, _TOKENIZER_FILES)) is None:
        # transformers would make up an empty one.
        raise UserError(f"{files.name} has no tokenizer. Save it in the same folder as the model.")
    return found


@hub_errors_as_user_errors()
def check_safetensors(model: HubRef) -> None:
    """Download the weights, unless they are in shards, so that a failure comes before any work."""
    model.check_weights_can_be_had()
    weights, index = model.weight_names
    if model.files().find_first([model.subfolder], [index, weights]) is None:
        raise UserError(
            f"{model.name} has no {posixpath.join(model.subfolder, weights)}, or it cannot be "
            "downloaded. Other formats can run code as they load, so Tessera reads none. Load the "
            f"model with {model.library} if you trust it, and save it again."
        )


def read_licence(files: Snapshot) -> dict[str, str] | None:
    """Return what the front matter of a model's card says, under the Hub's own keys.

    None means that the card could not be fetched, which is no reason to stop a run.
    """
    try:
        path = files.find(_CARD) if files.has_file_now(_CARD) else None
    except HubError:
        return None
    if path is None:
        return None if files.offline else {}
    try:
        front = next(yaml.safe_load_all(path.read_bytes()), None)
    except yaml.YAMLError:  # A card without front matter is only Markdown.
        return {}
    if not isinstance(front, dict):
        return {}
    return {key: str(front[key]) for key in _LICENCE_KEYS if key in front}


def licence_of(base: dict[str, Any]) -> dict[str, str] | None:
    """Return the licence in a description, asking the Hub again if it did not answer then."""
    if base["licence"] is not None:
        return base["licence"]
    return read_licence(Snapshot(base["name"], base["revision"]))
