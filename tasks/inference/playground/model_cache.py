"""The models that the playground offers, and what it says of each."""

import dataclasses
import gc
import re
from collections.abc import Sequence
from typing import Any

from infra.errors import UserError
from infra.tracking import registry
from models.io.published import HubRef
from tasks.artifacts.captions import training_captions
from tasks.artifacts.published import PREFIX, is_published
from tasks.artifacts.stored_models import find_model
from tasks.artifacts.versions import standing_of
from tasks.evaluation.metrics.junk import junk_warning
from tasks.inference.loading import open_model
from tasks.inference.prompt_notes import PromptNotes

_SIDE_BY_SIDE = 2


class OpenModel:
    """A model that has been loaded, with what the page needs to know of it."""

    def __init__(self, uri: str, device: str, others: Sequence[str] = ()) -> None:
        """Its name tells it from the `others`."""
        self.uri = uri
        self.name = short_name(uri, others)
        self.stored = find_model(uri)
        self.bundle = open_model(self.stored, device)
        self.notes = PromptNotes(self.stored, self.bundle)
        self._sampling = dataclasses.asdict(self.bundle.sampling)
        self.unusable_settings = self._sampling.keys() - self.bundle.sampling_settings
        """The settings of a request that its family would refuse."""
        if not self.bundle.spec.family.denoises:
            self.unusable_settings.add("strength")

    @property
    def base_uri(self) -> str | None:
        """The model that draws as it did before it was tuned, if it has a published base.

        That is the model itself if a request can switch its adapter off, which takes no memory.
        """
        spec = self.bundle.spec
        if "adapter_strength" in self.bundle.sampling_settings:
            return self.uri
        if not spec.base or (spec.has_base_weights and not spec.lora):
            return None
        ref = HubRef.of(spec.base)
        return PREFIX + (ref.name if ref.is_folder else f"{ref.name}@{ref.revision}")

    def describe(self) -> dict[str, Any]:
        """Return what the page shows of the model, and needs in order to lay out its form."""
        captions = training_captions(self.stored)
        family = self.bundle.spec.family
        found = {
            "uri": self.uri,
            "name": self.name,
            "width": self.bundle.width,
            "height": self.bundle.height,
            "sizes": self.bundle.sizes,
            "size_multiple": family.size_multiple,
            "crops": self.stored.policy.fit != "pad",
            "noun": family.noun,
            "base": self.base_uri,
            "tasks": self.bundle.tasks,
            "learnable_tasks": family.tasks,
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
        self._device = device
        self._open: dict[str, OpenModel] = {}
        """The one that was used last comes last."""
        for uri in self.given[:_SIDE_BY_SIDE]:  # One that cannot be opened stops the command.
            self.open(uri)

    def menu(self) -> dict[str, str]:
        """Return each model's URI with its label, including versions registered meanwhile."""
        found: dict[str, list[str]] = {}
        for uri in self.given:
            if not registry.is_registry_uri(uri):
                found[uri] = []
            elif uri not in found:
                versions = registry.versions(registry.resolve(uri).name)
                found |= {version.uri: aliases for version, aliases in versions.items()}
        self._offered.update(found)
        return {
            uri: " · ".join([short_name(uri, self.given), *aliases])
            for uri, aliases in found.items()
        }

    def open(self, uri: str) -> OpenModel:
        """Open a model on the menu. A request cannot make the server read any other path."""
        if uri not in self._offered and uri not in self.menu():
            raise UserError(f"This playground was not started with {uri}.")
        if uri not in self._open and len(self._open) == _SIDE_BY_SIDE:
            # Make room first, since a device may not hold three.
            del self._open[next(iter(self._open))]
            gc.collect()
        model = self._open.pop(uri, None) or OpenModel(uri, self._device, self.given)
        self._open[uri] = model
        self._offered.add(model.base_uri or uri)
        return model


def short_name(uri: str, others: Sequence[str]) -> str:
    """Name a model by the end of its path, and by any folders that tell it from the others."""
    if version := registry.name_and_number(uri):
        return f"{version[0]} v{version[1]}"
    parts = _parts_from_the_end(uri)
    places = {0}
    for other in set(others) - {uri}:
        pairs = enumerate(zip(parts, [*_parts_from_the_end(other), None], strict=False))
        places.add(next((place for place, (own, its) in pairs if own != its), 0))
    name = ""
    for place in sorted(places, reverse=True):
        name += parts[place] + ("/" if place - 1 in places else "/…/" if place else "")
    return name


def _parts_from_the_end(uri: str) -> list[str]:
    """Split a path or a name on the Hub, whose commit is cut to its usual seven digits."""
    if is_published(uri):
        uri = re.sub(r"(@[0-9a-f]{7})[0-9a-f]{33}", r"\1", uri)
    return uri.rstrip("/").split("/")[::-1]
