"""The models that the playground offers, and what it says of each."""

import dataclasses
import functools
import posixpath
from collections.abc import Sequence
from typing import Any

from infra.errors import UserError
from infra.tracking import registry
from tasks.artifacts.captions import training_captions
from tasks.artifacts.stored_models import find_model
from tasks.artifacts.versions import standing_of
from tasks.evaluation.metrics.junk import junk_warning
from tasks.inference.loading import open_model
from tasks.inference.prompt_notes import PromptNotes

_SIDE_BY_SIDE = 2


class OpenModel:
    """A model that has been loaded, with what the page needs to know of it."""

    def __init__(self, uri: str, device: str) -> None:
        self.uri = uri
        self._stored = find_model(uri)
        self.bundle = open_model(self._stored, device)
        self.notes = PromptNotes(self._stored, self.bundle)
        self._sampling = dataclasses.asdict(self.bundle.sampling)
        family = self.bundle.spec.family
        self.unusable_settings = self._sampling.keys() - family.sampling_settings
        """The settings of a request that its family would refuse."""
        if not family.denoises:
            self.unusable_settings.add("strength")
        if not self.bundle.spec.lora:
            self.unusable_settings.add("adapter_strength")
        self.name = posixpath.basename(uri)
        if registry.is_registry_uri(uri):
            version = registry.resolve(uri)
            self.name = f"{version.name} v{version.number}"

    def describe(self) -> dict[str, Any]:
        """Return what the page shows of the model, and needs in order to lay out its form."""
        captions = training_captions(self._stored)
        found = {
            "uri": self.uri,
            "name": self.name,
            "width": self.bundle.width,
            "height": self.bundle.height,
            "sizes": self.bundle.sizes,
            "tasks": self.bundle.tasks,
            "caveats": self.bundle.caveats,
            "unusable_settings": sorted(self.unusable_settings),
            "sampling": self._sampling,
            "examples": captions.examples,
            "num_images": captions.num_images,
        }
        if registry.is_registry_uri(self.uri):
            standing = standing_of(registry.resolve(self.uri))
            found |= standing.as_json() | {"warning": junk_warning(standing.metrics)}
        return found


class ModelCache:
    """Opens the models that were named, and any other version of those that are registered.

    Only the two that were used last stay in memory.
    """

    def __init__(self, models: Sequence[str], device: str) -> None:
        self.given = list(dict.fromkeys(find_model(each).uri for each in models))
        self._offered = set(self.given)
        self._open = functools.lru_cache(_SIDE_BY_SIDE)(lambda uri: OpenModel(uri, device))
        for uri in self.given[:_SIDE_BY_SIDE]:  # One that cannot be opened stops the command.
            self.open(uri)

    def menu(self) -> dict[str, list[str]]:
        """Return each model's URI with its aliases, including versions registered meanwhile."""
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
        """Open a model on the menu. A request cannot make the server read any other path."""
        if uri not in self._offered and uri not in self.menu():
            raise UserError(f"This playground was not started with {uri}.")
        return self._open(uri)
