"""A bundle's files as they lie in storage, and the same as a folder."""

import functools
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from infra import storage
from infra.storage.cache import local_path
from infra.storage.manifest import File, Manifest, digest, store
from models.config import COMPONENTS, bundle_format
from models.io import pins

BUNDLE_IN_MODEL = "data/bundle"
"""Where a saved MLflow model keeps its bundle."""


def select(files: Mapping[str, File], *parts: str) -> dict[str, File]:
    """Those of an output's files that belong in a bundle, or in the given parts of one."""
    return {name: file for name, file in files.items() if name.startswith(parts or (*COMPONENTS,))}


def content_digest(files: Mapping[str, File]) -> str:
    """Hash the files that decide what a model computes, which its pin files do not."""
    return digest({n: file.sha256 for n, file in files.items() if not n.endswith(pins.SUFFIX)})


def description_of(files: Mapping[str, File], part: str) -> dict[str, Any]:
    """Read the description of the "vae" or the "transformer", with its pins."""
    return pins.joined(part, lambda name: files[name].read())


def keep_description(part: str, description: dict[str, Any]) -> dict[str, File]:
    """Store a description in this machine's cache, as files that a bundle can be made of."""
    files = {}
    for name, content in pins.split(part, description).items():
        folder = storage.home() / "cache" / "published" / digest(content)
        files[name] = store(str(folder), name, storage.to_json(content))
    return files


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
    components, descriptions = {}, {}
    for name, default in COMPONENTS.items():
        if own := select(files, name):
            if name != "tokenizer":
                descriptions[name] = storage.read_json(str(folder / f"{name}.json"))
            kind = descriptions[name]["model"].get("type") if name in descriptions else None
            components[name] = {"type": kind or default, "files": sorted(own)}
    version = bundle_format(descriptions, sampling)
    contents = {"format": version, "files": hashes, "sampling": dict(sampling)}
    storage.write_json(str(folder / "bundle.json"), contents | {"components": components})
