"""Pretrained models, by name or folder: pinned by the flow's process, and loaded by workers."""

import contextlib
import json
import posixpath
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from infra import storage
from infra.errors import UserError, import_extra
from infra.runtime import telemetry
from models.io.hub import CONFIG, HubError, Snapshot, find_snapshot, first_line, settle_commit
from models.io.published import HubRef, from_pretrained
from tasks.artifacts.migrations import commit_keys

JOINT_CLASSES = {"clip": "CLIPModel", "siglip": "SiglipModel"}
"""The models that put images and captions in one space."""
_WITHOUT_TEXT = ("dinov2",)
_PIPELINE_ENCODER = "text_encoder"
_PIPELINE_TOKENIZER = "tokenizer"
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "spiece.model", "vocab.json")
_CARD = "README.md"


@contextlib.contextmanager
def hub_errors_as_user_errors() -> Iterator[None]:
    try:
        yield
    except HubError as error:
        raise UserError(str(error)) from error


@dataclass(frozen=True)
class Pretrained:
    """A pinned model of `transformers`, with its config."""

    ref: HubRef
    snapshot: Snapshot = field(compare=False)
    config: Any = field(compare=False, repr=False)
    is_for_storage: bool = True
    """Whether its results go under a storage root. Latents and embeddings for other programs do
    not. They record a commit, which pinning keeps while the weights and configs stay the same."""

    @property
    def name(self) -> str:
        return self.ref.name

    @property
    def subfolder(self) -> str:
        return self.ref.subfolder

    @property
    def tokenizer_subfolder(self) -> str:
        return self.ref.tokenizer_subfolder

    @property
    def revision(self) -> str:
        """A Hub commit, or a hash of a folder's files."""
        return self.ref.revision

    @property
    def options(self) -> dict[str, Any]:
        return self.snapshot.options

    @property
    def identity(self) -> dict[str, str]:
        """What decides its results, for a key. A folder's path is no part of that."""
        version = commit_keys.version_in_keys(self.ref) if self.is_for_storage else self.revision
        return {"revision": version, "subfolder": self.subfolder}

    def load_model(self, class_name: str, precision: str) -> Any:
        """On the GPU if there is one."""
        import torch

        model, loading = self._load(
            class_name, self.subfolder, dtype=getattr(torch, precision), output_loading_info=True
        )
        if missing := sorted(loading["missing_keys"]):  # They would be left random.
            raise UserError(
                f"{self.name} has no weights for {missing[0]} and {len(missing) - 1} more parts "
                f"of a {class_name}. Name a complete model."
            )
        return model.eval().to("cuda" if torch.cuda.is_available() else "cpu")

    def load_tokenizer(self) -> Any:
        tokenizer = self._load("AutoTokenizer", self.tokenizer_subfolder)
        if tokenizer.pad_token_id is None:
            raise UserError(f"The tokenizer of {self.name} has no padding token. Give it one.")
        return tokenizer

    def load_processor(self) -> Any:
        return self._load("AutoProcessor", self.subfolder)

    def pixel_scaling(self) -> tuple[list[float], list[float]]:
        """The mean and the deviation of each channel."""
        scaling = self.read_json("preprocessor_config.json") or (
            self.read_json("processor_config.json") or {}
        ).get("image_processor", {})
        if not {"image_mean", "image_std"} <= scaling.keys():
            raise UserError(
                f"{self.name} does not say how to scale pixels. Save its image processor in the "
                "same folder as the model."
            )
        return scaling["image_mean"], scaling["image_std"]

    @hub_errors_as_user_errors()
    def read_json(self, name: str) -> dict[str, Any] | None:
        return self.snapshot.read_json(self.subfolder, name)

    @hub_errors_as_user_errors()
    def _load(self, class_name: str, subfolder: str, **options: Any) -> Any:
        loader = getattr(import_extra("transformers", "encoders"), class_name)
        return from_pretrained(loader, self.snapshot, subfolder, **options)


@hub_errors_as_user_errors()
def pin(
    name: str,
    subfolder: str | None,
    kinds: Collection[str],
    cache_dir: str | None = None,
    offline: bool | None = None,
    wanted: str = "",
) -> Pretrained:
    """Find a model of one of the `kinds` and fix its version, without loading its weights.

    `wanted` describes the kinds in an error, where they are too many to list. `cache_dir` and
    `offline` are settings of the commands that write for other programs, which give both.
    """
    telemetry.switch_off()
    transformers = import_extra("transformers", "encoders")
    cache_dir = cache_dir and storage.absolute(cache_dir)
    places = [subfolder.strip("/")] if subfolder else ["", _PIPELINE_ENCODER]
    name = folder_or_name(name)
    snapshot, subfolder = find_snapshot(name, None, places, cache_dir, bool(offline))
    path = config_path(snapshot, subfolder)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # It warns of its own defaults for SigLIP.
    try:
        kind = json.loads(path.read_bytes()).get("model_type")
        config = transformers.AutoConfig.from_pretrained(path.parent) if kind in kinds else None
    except (ValueError, OSError, AttributeError) as error:
        raise UserError(f"{path} cannot be read ({first_line(error)}). Restore it.") from None
    finally:
        transformers.logging.set_verbosity(verbosity)
    if config is None:
        wanted = wanted or f"one of type {' or '.join(kinds)}"
        raise UserError(f"{name} is a {kind} model. Name {wanted}.")
    places = [subfolder, subfolder.replace(_PIPELINE_ENCODER, _PIPELINE_TOKENIZER), ""]
    tokenizer_subfolder = snapshot.find_first(places, _TOKENIZER_FILES)
    if tokenizer_subfolder is None and kind not in _WITHOUT_TEXT:
        # transformers would make up an empty one.
        raise UserError(f"{name} has no tokenizer. Save it in the same folder as the model.")
    subfolders = (subfolder, tokenizer_subfolder or "")
    snapshot = settle_commit(snapshot, None, *subfolders)
    ref = HubRef.to(snapshot, "transformers", "AutoModel", *subfolders)
    return Pretrained(ref, snapshot, config, is_for_storage=offline is None)


def folder_or_name(name: str) -> str:
    """Return the absolute path of a folder that exists. Anything else is a name on the Hub."""
    path = storage.absolute(name)
    return path if Path(path).is_dir() else name


def config_path(snapshot: Snapshot, subfolder: str) -> Path:
    if (path := snapshot.find(subfolder, CONFIG)) is None:
        raise UserError(f"{snapshot.name} has no {posixpath.join(subfolder, CONFIG)}.")
    return path


@hub_errors_as_user_errors()
def check_safetensors(name: str, subfolder: str, library: str, options: dict[str, Any]) -> None:
    """Downloads the weights, unless they are in shards, so that a failure comes before any work.

    `options` are those of a `Snapshot`.
    """
    offline = options.get("local_files_only", False)
    snapshot = Snapshot(name, options.get("revision"), options.get("cache_dir"), offline)
    stem = "diffusion_pytorch_model" if library == "diffusers" else "model"
    files = [f"{stem}.safetensors.index.json", f"{stem}.safetensors"]
    if snapshot.find_first([subfolder], files) is None:
        raise UserError(
            f"{name} has no {posixpath.join(subfolder, files[1])}, or it cannot be downloaded. "
            "Other formats can run code as they load, so Tessera reads none. Load the model with "
            f"{library} if you trust it, and save it again."
        )


def read_licence(snapshot: Snapshot) -> dict[str, str] | None:
    """Return what the front matter of a model's card says, under the Hub's own keys.

    None means that the card could not be fetched, which is no reason to stop a run.
    """
    try:
        path = snapshot.find(_CARD) if snapshot.has_file_now(_CARD) else None
    except HubError:
        return None
    if path is None:
        return None if snapshot.offline else {}
    try:
        front = next(yaml.safe_load_all(path.read_bytes()), None)
    except yaml.YAMLError:  # A card without front matter is only Markdown.
        front = None
    keys = ("license", "license_name", "license_link")
    return {k: str(front[k]) for k in keys if k in front} if isinstance(front, dict) else {}


def licence_of(base: dict[str, Any]) -> dict[str, str] | None:
    """Return the licence in a description, asking the Hub again if it did not answer then."""
    if base["licence"] is not None:
        return base["licence"]
    return read_licence(Snapshot(base["name"], base["revision"]))
