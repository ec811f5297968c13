"""The models that the playground offers, and what it says of each."""

import dataclasses
import functools
import posixpath
from collections.abc import Sequence
from typing import Any

from infra.errors import UserError
from infra.tracking import registry
from models.config import SamplingConfig
from tasks.artifacts.captions import training_captions
from tasks.artifacts.stored_models import find_model
from tasks.artifacts.versions import standing_of
from tasks.evaluation.metrics.junk import junk_warning
from tasks.inference.loading import open_model
from tasks.inference.preprocessing import Reader
from tasks.inference.prompt_notes import PromptNotes

_SIDE_BY_SIDE = 2


class OpenModel:
    def __init__(self, uri: str, device: str) -> None:
        self.uri = uri
        self._stored = find_model(uri)
        self.bundle = open_model(self._stored, device)
        self.reader = Reader.of(self._stored.autoencoder)
        self.notes = PromptNotes(self._stored, self.bundle)
        self.sampling = dataclasses.asdict(SamplingConfig(**self._stored.sampling))
        self.name = posixpath.basename(uri)
        if registry.is_registry_uri(uri):
            version = registry.resolve(uri)
            self.name = f"{version.name} v{version.number}"

    def describe(self) -> dict[str, Any]:
        captions = training_captions(self._stored)
        found = {
            "uri": self.uri,
            "name": self.name,
            "size": self.bundle.size,
            "tasks": self.bundle.tasks,
            "caveats": self.bundle.caveats,
            "denoises": self.bundle.denoises,
            "sampling": self.sampling,
            "examples": captions.examples,
            "num_images": captions.num_images,
        }
        if registry.is_registry_uri(self.uri):
            standing = standing_of(registry.resolve(self.uri))
            found |= standing.as_json() | {"warning": junk_warning(standing.metrics)}
        return found


class Shelf:
    """The models that were named, and every other version of those that are registered."""

    def __init__(self, models: Sequence[str], device: str) -> None:
        self.given = list(dict.fromkeys(find_model(each).uri for each in models))
        self._offered = set(self.given)
        self._open = functools.lru_cache(_SIDE_BY_SIDE)(lambda uri: OpenModel(uri, device))
        for uri in self.given[:_SIDE_BY_SIDE]:  # One that cannot be opened stops the command.
            self.open(uri)

    def menu(self) -> dict[str, list[str]]:
        """The aliases of each model. A version that is registered meanwhile is found too."""
        found: dict[str, list[str]] = {}
        for uri in self.given:
            if not registry.is_registry_uri(uri):
                found[uri] = []
            elif uri not in found:
                versions = registry.versions(registry.resolve(uri).name)
                found |= {version.uri: aliases for version, aliases in versions.items()}
        self._offered.update(found)
        return found

    def open(self, uri: str) -> OpenModel:
        """A request cannot make the server read any other path or URL."""
        if uri not in self._offered and uri not in self.menu():
            raise UserError(f"This playground was not started with {uri}.")
        return self._open(uri)
