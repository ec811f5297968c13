"""A bundle's files as they lie in storage, and the same as a folder."""

import functools
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from infra import storage
from infra.storage.cache import local_path
from infra.storage.manifest import File, Manifest, digest, store
from models.config import ADAPTERS, COMPONENTS
from models.io import pins
from models.io.migrations import BUNDLE_FORMAT
from models.spec import AutoencoderSpec, ModelSpec

BUNDLE_IN_MODEL = "data/bundle"
"""Where a saved MLflow model keeps its bundle."""


def select(files: Mapping[str, File], *parts: str) -> dict[str, File]:
    """Those of an output's files that belong in a bundle, or in the given parts of one."""
    return {name: file for name, file in files.items() if name.startswith(parts or COMPONENTS)}


def content_digest(files: Mapping[str, File]) -> str:
    """Hash the files that decide what a model computes, which its pin files do not."""
    return digest({n: file.sha256 for n, file in files.items() if not n.endswith(pins.SUFFIX)})


def base_digest(files: Mapping[str, File]) -> str:
    """Tell a model's untuned base from any other, whatever adapters and images it has had."""
    spec = spec_of(files)
    if spec.base and spec.has_base_weights:
        return digest([spec.base.get("digest") or spec.base["revision"], spec.max_text_tokens])
    return content_digest({n: f for n, f in select(files).items() if not n.startswith(ADAPTERS)})


def spec_of(files: Mapping[str, File]) -> ModelSpec:
    return ModelSpec.read(lambda name: files[name].read())


def autoencoder_of(files: Mapping[str, File]) -> AutoencoderSpec:
    return AutoencoderSpec.read(lambda name: files[name].read())


def keep_description(spec: AutoencoderSpec | ModelSpec) -> dict[str, File]:
    """Store a description in this machine's cache, as files that a bundle can be made of."""
    return keep_json(spec.files())


def keep_json(contents: Mapping[str, Any]) -> dict[str, File]:
    files = {}
    for name, content in contents.items():
        folder = storage.home() / "cache" / "published" / digest(content)
        files[name] = store(str(folder), name, storage.to_json(content))
    return files


def keep_tensors(name: str, tensors: Mapping[str, Any], folder: Path) -> dict[str, File]:
    """Store whole tensors in a local folder, as a bundle's files for the weights called `name`."""
    from models.io.weights import index_name, piece_name, write_piece  # It imports torch.

    parts: Any = {key: (each.shape, [([0] * each.ndim, each)]) for key, each in tensors.items()}
    with tempfile.TemporaryDirectory() as scratch:
        piece = Path(scratch, piece_name(name, 0))
        index = storage.to_json(write_piece(parts, piece))
        contents: dict[str, bytes | Path] = {index_name(name): index, piece.name: piece}
        return {key: store(str(folder), key, content) for key, content in contents.items()}


def vae_digest(manifest: Manifest) -> str:
    """Tells one VAE from another by its weights and settings, wherever it is stored."""
    return content_digest(select(manifest.files, "vae"))


def locator(files: Mapping[str, File]) -> Callable[[str], Path]:
    """Gives each file's local path by its name, after checking it against its hash."""
    return functools.cache(lambda name: local_path(files[name], verify=True))


def write_bundle(files: Mapping[str, File], sampling: Mapping[str, Any], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, file in files.items():
        shutil.copyfile(local_path(file, verify=True), folder / name)
    hashes = {name: {"size": file.size, "sha256": file.sha256} for name, file in files.items()}
    contents = {"format": BUNDLE_FORMAT, "files": hashes, "sampling": dict(sampling)}
    storage.write_json(str(folder / "bundle.json"), contents)


def kept_prefix(step: int) -> str:
    """Return what begins the names of a kept checkpoint's files, in a training's output."""
    return f"step-{step}/"
