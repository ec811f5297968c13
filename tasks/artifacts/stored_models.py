"""Finding a model by what a user calls it: a version, a bundle, a checkpoint or `hf:NAME`."""

import functools
import json
from dataclasses import dataclass, replace
from typing import Any

from infra import storage
from infra.errors import UserError
from infra.images import ImagePolicy
from infra.storage import integrity
from infra.storage.cache import local_path
from infra.storage.manifest import MANIFEST, DamagedError, File, Manifest, digest, store
from infra.tracking import registry
from models.config import CAVEATS, COMPONENTS
from models.io.migrations import check_format
from models.spec import AutoencoderSpec, ModelSpec
from tasks.artifacts.bundles import (
    BUNDLE_IN_MODEL,
    autoencoder_of,
    content_digest,
    keep_description,
    select,
    spec_of,
)
from tasks.artifacts.kinds import output_uri, path_in_root, root_of
from tasks.artifacts.migrations.commit_keys import earlier_imports
from tasks.artifacts.parts import find_readable
from tasks.artifacts.published import is_published, no_generator, open_published


@dataclass(frozen=True)
class StoredModel:
    uri: str
    """Pinned: an alias or a folder of checkpoints is resolved to what it means now."""
    files: dict[str, File]
    sampling: dict[str, Any]

    @functools.cached_property
    def spec(self) -> ModelSpec:
        if "transformer.json" not in self.files:
            if is_published(self.uri):
                raise no_generator(self.uri)
            raise UserError(f"{self.uri} is a VAE alone, and has no transformer.")
        return spec_of(self.files)

    @functools.cached_property
    def autoencoder(self) -> AutoencoderSpec:
        return autoencoder_of(self.files)

    @property
    def policy(self) -> ImagePolicy:
        """How its inputs are prepared."""
        return ImagePolicy(**self.autoencoder.image)

    @property
    def caveats(self) -> dict[str, str]:
        return json.loads(self.files[CAVEATS].read()) if CAVEATS in self.files else {}

    @property
    def takes_any_size(self) -> bool:
        """Whether it has a generator that is not tied to the shapes that it was trained on."""
        return "transformer.json" in self.files and bool(self.spec.family.size_multiple)

    def for_images(self, policy: ImagePolicy) -> "StoredModel":
        """Return a model that takes any size, described as taking images of this policy."""
        autoencoder = replace(self.autoencoder, image=policy.as_json())
        spec = replace(self.spec, autoencoder=autoencoder, buckets=policy.buckets)
        return replace(
            self, files=self.files | keep_description(autoencoder) | keep_description(spec)
        )

    def copy_to(self, root: str) -> Manifest:
        """Bring it under a storage root, where jobs can reach it and it cannot vanish.

        A file that an output there already holds is named, and is not stored a second time.
        """
        key = digest([content_digest(self.files), self.sampling])
        uri = storage.join(root, "imported", key)
        found = Manifest.find(uri)
        if found is None and is_published(self.uri):
            found = next(earlier_imports(self.files, root), None)
        if found and self._mend(found):
            return found
        here = self._already_under(root)
        files = {
            name: here.get(file.sha256) or store(uri, name, local_path(file, verify=True))
            for name, file in self.files.items()
        }
        details = {"origin": self.uri, "sampling": self.sampling}
        return Manifest(uri, "imported", key, files=files, details=details).commit()

    def _already_under(self, root: str) -> dict[str, File]:
        """Return the intact files of this model that the root's outputs hold, by their hashes."""
        files = list(self.files.values())
        record = registry.is_registry_uri(self.uri) and registry.look_up(self.uri)
        path = record and path_in_root(record.tags.get(registry.BUNDLE_TAG, ""))
        if path and (bundle := find_readable(storage.join(root, path))):
            wanted = {file.sha256 for file in files}
            files += [file for file in bundle.files.values() if file.sha256 in wanted]
        checkpoints = output_uri(root, "checkpoint") + "/"  # Training deletes its older ones.
        files = [f for f in files if root_of(f.url) == root and not f.url.startswith(checkpoints)]
        damaged = integrity.damaged(files)
        return {file.sha256: file for file in files if file not in damaged}

    def _mend(self, copy: Manifest) -> bool:
        """Restore a copy's damaged files from these, and return whether it is now whole."""
        ours = {file.sha256: file for file in self.files.values()}
        damaged = integrity.damaged(copy.files.values())
        if any(file.sha256 not in ours for file in damaged):  # It pins another commit.
            return False
        for file in damaged:
            storage.upload(local_path(ours[file.sha256], verify=True), file.url)
        return True


def find_model(model: str) -> StoredModel:
    if is_published(model):
        return StoredModel(*open_published(model))
    if registry.is_registry_uri(model):
        version = registry.resolve(model)
        folder = registry.download(version) / BUNDLE_IN_MODEL
        if not (folder / "bundle.json").exists() and registry.BUNDLE_TAG in registry.tags(version):
            raise DamagedError(str(folder / "bundle.json"), "is missing")
        return _from_folder(str(folder), version.uri)
    uri = storage.absolute(model)
    if uri.endswith(".safetensors"):
        raise UserError(f"An adapter needs its base. Write hf:BASE+{model}.")
    names = storage.list_names(uri)
    if "bundle.json" in names:
        return _from_folder(uri, uri)
    if "MLmodel" in names:
        return _from_folder(storage.join(uri, BUNDLE_IN_MODEL), uri)
    steps = [storage.join(uri, name) for name in reversed(names) if name.startswith("step-")]
    for manifest in filter(None, map(Manifest.find, [uri, *steps])):
        if "vae.json" not in manifest.files:
            raise UserError(f"{uri} holds {manifest.kind}, not a model.")
        sampling = manifest.details.get("sampling", {})
        return StoredModel(manifest.uri, select(manifest.files, *COMPONENTS, CAVEATS), sampling)
    if "model_index.json" in names:
        raise UserError(f"{uri} is a pipeline of diffusers. Write hf:{model}.")
    raise UserError(
        f"There is no model at {uri}: no bundle.json, {MANIFEST} or finished checkpoint. A "
        "registered model is written models:/NAME@champion or models:/NAME/3, and a published "
        "one hf:NAME or hf:FOLDER."
    )


def _from_folder(folder: str, uri: str) -> StoredModel:
    url = storage.join(folder, "bundle.json")
    if (data := storage.read_if_there(url)) is None:
        raise UserError(f"{uri} is not a Tessera model: it has no bundle.json.")
    try:
        check_format(contents := json.loads(data), uri)
        files = {n: File(storage.join(folder, n), **f) for n, f in contents["files"].items()}
        return StoredModel(uri, files, contents["sampling"])
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
        raise DamagedError(url, "is damaged") from None
