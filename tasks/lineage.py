"""Where a model came from: its stages' outputs, and the models that it was fine-tuned from."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from infra import registry, storage
from infra.errors import UserError
from infra.manifest import Manifest


def source(manifest: Manifest, name: str) -> Manifest | None:
    """An output that this one was made from, if it is still there."""
    path = manifest.details.get("sources", {}).get(name)
    depth = 4 if manifest.kind == "checkpoint" else 2  # Of its folder below the storage root.
    return Manifest.find(storage.join(manifest.uri, *[".."] * depth, path)) if path else None


def training_of(model: str) -> Manifest | None:
    """The output that holds a model's transformer. An exported folder has none."""
    if registry.is_registry_uri(model):
        try:
            model = registry.tags(registry.resolve(model)).get(registry.BUNDLE_TAG, "")
        except UserError:  # It has been deleted.
            return None
    found = Manifest.find(model) if model else None
    found = source(found, "dalle") if found and found.kind == "bundle" else found
    return found if found and found.kind in ("dalle", "checkpoint") else None


@dataclass(frozen=True)
class Generation:
    model: str
    dalle: Manifest | None
    tokens: Manifest | None
    """What it was trained on. None if that can no longer be found out."""


def ancestry(model: str) -> Iterator[Generation]:
    """A model, then its parent, and so on for as long as they can be traced."""
    seen = set()
    while model not in seen:
        seen.add(model)
        dalle = training_of(model)
        yield Generation(model, dalle, dalle and source(dalle, "tokens"))
        if dalle is None or "parent" not in dalle.inputs:
            return
        parent = source(dalle, "parent")
        model = parent.details["origin"] if parent else storage.join(dalle.uri, "lost-parent")


def shards_of(model: str) -> Manifest | None:
    tokens = next(ancestry(model)).tokens
    return tokens and source(tokens, "shards")


def describe(model: str) -> dict[str, Any]:
    """Everything that is known of how a model was made, as JSON."""
    own, *parents = ancestry(model)
    result: dict[str, Any] = {"model": model, "parents": [each.model for each in parents]}
    if registry.is_registry_uri(model):
        tags = registry.tags(registry.resolve(model))
        result |= {
            "decision": tags.get(registry.DECISION_TAG),
            "reason": tags.get(registry.REASON_TAG),
        }
    if own.dalle is None:
        return result
    shards = shards_of(model)
    outputs = {"dalle": own.dalle, "tokenizer": source(own.dalle, "tokenizer")}
    outputs |= {"tokens": own.tokens, "vae": source(own.dalle, "vae"), "shards": shards}
    result["code"] = own.dalle.details.get("code")
    result["rejects"] = shards and shards.files["rejects"].url
    result["data"] = shards and shards.details["config"]
    result["outputs"] = {
        name: each and {"uri": each.uri, "settings": each.settings, "metrics": each.metrics}
        for name, each in outputs.items()
    }
    return result
