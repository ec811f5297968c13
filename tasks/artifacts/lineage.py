"""Where a model came from: its stages' outputs, and the models that it was fine-tuned from."""

import dataclasses
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from infra import storage
from infra.errors import UserError
from infra.storage.manifest import MANIFEST, Manifest
from infra.tracking import registry
from models.config import SamplingConfig
from tasks.artifacts.bundles import content_digest, select
from tasks.artifacts.kinds import output_uri, path_in_root, root_of, source
from tasks.artifacts.parts import OutputFolder
from tasks.artifacts.published import is_published
from tasks.data.shards import CURATED_KIND, DROPPED, REPORT

ANCESTORS = "ancestors"
"""The entry of a generator's details that lists them, from when its parent is deleted."""
_CURATION = ("curate", "models", "reasons", "by_source")


def follow_storage(root: str) -> None:
    """Tell the registry of the versions whose bundles have moved to this root."""
    here = set(storage.list_names(output_uri(root, "bundle")))
    for version, old in registry.bundles().items() if here else ():
        if posixpath.basename(old) in here and root_of(old) != root and _is_gone(old):
            registry.set_tag(version, registry.BUNDLE_TAG, _nearest(old, root))


def _is_gone(uri: str) -> bool:
    """A place that this machine cannot look into may well be there for others."""
    try:
        return storage.read_if_there(storage.join(uri, MANIFEST)) is None
    except (OSError, UserError):
        return False


def _nearest(uri: str, root: str | None) -> str:
    """Prefer the same output under `root`, where it is after a root was moved or copied."""
    if root and (path := path_in_root(uri)) and storage.exists(storage.join(root, path, MANIFEST)):
        return storage.join(root, path)
    return uri


def _stored_at(model: str) -> str:
    """Return where a model was stored, or "" for a published one or a deleted version."""
    if is_published(model):
        return ""
    if not registry.is_registry_uri(model):
        return model
    record = registry.look_up(model)
    return record.tags.get(registry.BUNDLE_TAG, "") if record else ""


def training_of(model: str, root: str | None = None) -> Manifest | None:
    """Find the output that holds a model's generator. An exported folder has none."""
    uri = _nearest(_stored_at(model), root)
    found = Manifest.find(uri) if uri else None
    found = source(found, "dalle") if found and found.kind == "bundle" else found
    return found if found and found.kind in ("dalle", "checkpoint") else None


@dataclass(frozen=True)
class Generation:
    model: str
    dalle: Manifest | None
    tokens: Manifest | None
    """What it was trained on. None if that can no longer be found out."""
    weights: str | None = None
    """The digest of its weights, which its child still knows when it has been deleted."""


def ancestry(model: str, root: str | None = None) -> Iterator[Generation]:
    """Yield a model, then its parent, and so on for as long as they can be traced.

    Each is looked for first in its child's storage root, and the model itself in `root`.
    """
    seen = set()
    weights = None
    while model not in seen:
        seen.add(model)
        generation = _generation(model, root, weights)
        yield generation
        dalle = generation.dalle
        if dalle is None or "parent" not in dalle.inputs:
            return
        root = root_of(dalle.uri)
        if ANCESTORS in dalle.details:
            for name, weights in dalle.details[ANCESTORS]:
                yield _generation(_nearest(name, root), root, weights)
            return
        parent = source(dalle, "parent")
        origin = parent.details["origin"] if parent else storage.join(dalle.uri, "lost-parent")
        model = _nearest(origin, root) if parent else origin
        weights = dalle.inputs["parent"]


def _generation(model: str, root: str | None, weights: str | None) -> Generation:
    if (dalle := training_of(model, root)) is None:
        return Generation(model, None, None, weights)
    return Generation(model, dalle, source(dalle, "tokens"), content_digest(select(dalle.files)))


def record_ancestors(dalle: Manifest) -> None:
    """List a generator's ancestors in its own manifest, so that deleting them breaks no chain."""
    _, *parents = ancestry(dalle.uri)
    ancestors = [[each.model, each.weights] for each in parents]
    dataclasses.replace(dalle, details=dalle.details | {ANCESTORS: ancestors}).commit()


def _is_deleted(generation: Generation) -> bool:
    is_version = generation.dalle is None and registry.is_registry_uri(generation.model)
    return is_version and registry.look_up(generation.model) is None


def evaluation_of(model: str, sampling: Mapping[str, Any]) -> Manifest | None:
    """Find a model's evaluation on its own data, with exactly these sampling settings."""
    dalle = training_of(model)
    if dalle is None or not (root := root_of(dalle.uri)):
        return None
    for found in OutputFolder(root, "evaluation").finished():
        if (
            found.details["sources"]["dalle"] == path_in_root(dalle.uri)
            and found.inputs["tokens"] == dalle.inputs["tokens"]
            and SamplingConfig(**found.settings["sampling"]) == SamplingConfig(**sampling)
        ):
            return found
    return None


def shards_of(model: str) -> Manifest | None:
    tokens = next(ancestry(model)).tokens
    shards = tokens and source(tokens, "shards")
    return shards and _with_own_dataset(shards)


def _with_own_dataset(shards: Manifest) -> Manifest:
    """The demo's images are drawn into the storage root, and so they move with it."""
    config = shards.details["config"]
    _, separator, name = str(config["source"]).rpartition("/datasets/")
    own = storage.join(shards.uri, "../../datasets", name)
    if not (separator and name.startswith("shapes-") and storage.exists(own)):
        return shards
    details = shards.details | {"config": config | {"source": own}}
    return dataclasses.replace(shards, details=details)


def describe(model: str) -> dict[str, Any]:
    """Return everything that is known of how a model was made, as JSON."""
    own, *parents = ancestry(model)
    result: dict[str, Any] = {"model": model, "parents": [each.model for each in parents]}
    if registry.is_registry_uri(model):
        tags = registry.tags(registry.resolve(model))
        result |= {
            "decision": tags.get(registry.DECISION_TAG),
            "reason": tags.get(registry.REASON_TAG),
        }
    last = (parents or [own])[-1]
    if last.dalle is None and (root := root_of(_stored_at(last.model))):
        result["note"] = (
            f"What {last.model} was made from is no longer in {root}. If that storage has moved, "
            "`tessera verify NEW_PLACE --repair` or any run there tells the registry."
        )
    if deleted := [each.model for each in parents if _is_deleted(each)]:
        result["deleted"] = deleted
        is_whole = any(each.dalle and ANCESTORS in each.dalle.details for each in (own, *parents))
        end = "" if is_whole else ", and nothing is known of what came before"
        result.setdefault("note", f"The versions under `deleted` have left the registry{end}.")
    if own.dalle is None:
        return result
    shards = shards_of(model)
    outputs = {"dalle": own.dalle, "tokenizer": source(own.dalle, "tokenizer")}
    outputs |= {"text": source(own.dalle, "text")} if "text_encoder" in own.dalle.inputs else {}
    outputs |= {"tokens": own.tokens, "vae": source(own.dalle, "vae"), "shards": shards}
    if shards and shards.kind == CURATED_KIND:
        outputs |= {"curated": shards, "shards": source(shards, "shards")}
        result["curation"] = {name: shards.details[name] for name in _CURATION}
        result["curation"] |= {"dropped": shards.files[DROPPED].url}
        result["curation"] |= {"report": shards.files[REPORT].url}
    result["code"] = own.dalle.details.get("code")
    result["rejects"] = shards and shards.files["rejects"].url
    result["data"] = shards and shards.details["config"]
    result["outputs"] = {
        name: each and {"uri": each.uri, "settings": each.settings, "metrics": each.metrics}
        for name, each in outputs.items()
    }
    return result
