"""Finding stored work whose keys hold a published model's commit, and not the hash of its files.

Storage from before keys held hashes has such work. While a model's weights and configs are those
of the commit in those keys, runs on that storage go on using that commit in their keys, so nothing
is made again.
"""

import contextlib
import contextvars
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from infra import storage
from infra.storage.manifest import DamagedError, File, Manifest, digest
from models.generators import published_families
from models.io import pins
from models.io.published import HubRef
from tasks.artifacts.bundles import autoencoder_of, spec_of
from tasks.artifacts.parts import OutputFolder

_JUDGES = ("features", "clip")
_COMMIT_LENGTH = 40  # A digest has 24 digits.

_root = contextvars.ContextVar[str | None]("root", default=None)


@contextlib.contextmanager
def keying_for(root: str) -> Iterator[None]:
    """Say which storage root the keys that are made meanwhile are for."""
    token = _root.set(root)
    try:
        yield
    finally:
        _root.reset(token)


def as_in_stored_keys(model: HubRef) -> HubRef:
    """Return a judge or one of curation's models with the `identity` that stored work has.

    That work is under the root that `keying_for` has named.
    """
    root = _root.get()
    if root is None or model.is_folder:  # A folder's revision has always been its digest.
        return model
    commits = [*_commits_in_curation(model, root), *_commits_in_scores(root)]
    return _first_alike(model, map(model.keyed_by, commits))


def code_rule_of(files: Mapping[str, File]) -> Mapping[str, str]:
    """Return how a published autoencoder should choose codes, if its family has a rule for that."""
    architecture = (autoencoder_of(files).base or {}).get("architecture")
    for family in published_families():
        if family.architecture == architecture:
            return family.code_rule
    return {}


def earlier_imports(
    files: Mapping[str, File], root: str, any_code_rule: bool = False
) -> Iterator[Manifest]:
    """Yield the copies under `root` of the published model that has these files.

    With `any_code_rule`, a copy that lacks its family's `code_rule` counts as the same.
    """
    ours = _without_versions(files, any_code_rule)
    ref = HubRef.of(autoencoder_of(files).base or {})
    found = []
    for copy in OutputFolder(root, "imported").finished():
        # A copy of a published model has descriptions and no weights.
        if "vae.json" not in copy.files or any(n.endswith(".safetensors") for n in copy.files):
            continue
        with contextlib.suppress(DamagedError):
            if _without_versions(copy.files, any_code_rule) == ours:
                found.append((copy, autoencoder_of(copy.files).base or {}))
    # There are several if the card was edited or could not be fetched. Most work is on the copy
    # that has today's commit and a licence.
    found.sort(key=lambda each: (each[1]["revision"] != ref.revision, not each[1]["licence"]))
    return (copy for copy, base in found if ref.is_same_model(HubRef.of(base)))


def text_encoder_in_stored_keys(encoder: HubRef, root: str) -> HubRef:
    """Return a text encoder with the `identity` that the generators under `root` are keyed by."""
    encoders = []
    for dalle in OutputFolder(root, "dalle").finished():
        if "text_encoder" in dalle.inputs:
            with contextlib.suppress(DamagedError):
                encoders.append(spec_of(dalle.files).text_encoder)
    for name in storage.list_names(storage.join(root, "jobs")):  # Training may be half done.
        url = storage.join(root, "jobs", name, "job.json")
        if name.startswith("dalle-") and (job := storage.read_if_there(url)):
            with contextlib.suppress(ValueError):
                encoders.append(json.loads(job)["config"]["transformer"].get("text_encoder"))
    refs = [HubRef.of(each) for each in encoders if each]
    return _first_alike(encoder, [each for each in refs if not each.digest])


def _commits_in_curation(model: HubRef, root: str) -> Iterator[str]:
    """A curated dataset names its models' commits either way, so its keys have to be tried."""
    for curated in OutputFolder(root, "curated").finished():
        for tool, named in curated.details["models"].items():
            identity = {"revision": named["revision"], "subfolder": model.subfolder}
            length = curated.details["curate"]["caption_tokens"]
            keys = (digest(["captions", 1, identity, length]), digest(["embeddings", 1, identity]))
            if named["name"] == model.name and curated.inputs[tool] in keys:
                yield named["revision"]


def _commits_in_scores(root: str) -> Iterator[str]:
    """Scores do not name their judges, so some of these are commits of other models."""
    for scores in OutputFolder(root, "scores").finished():
        judges = [scores.settings[name] for name in _JUDGES if name in scores.settings]
        yield from (each["revision"] for each in judges if len(each["revision"]) == _COMMIT_LENGTH)


def _first_alike(model: HubRef, others: Iterable[HubRef]) -> HubRef:
    """Return the first of the others that has the model's weights, or else the model itself."""
    # Its own commit comes first, since that needs no request to the Hub.
    ordered = sorted(set(others), key=lambda each: (each.revision != model.revision, each.revision))
    return next(filter(model.is_same_model, ordered), model)


def _without_versions(files: Mapping[str, File], any_code_rule: bool) -> object:
    """Return a published model's spec, without what says which commit it was read from."""
    ignored = [*pins.PINNED, "digest", *(code_rule_of(files) if any_code_rule else ())]

    def plain(spec: Any) -> Any:
        return replace(spec, base={k: v for k, v in (spec.base or {}).items() if k not in ignored})

    autoencoder = plain(autoencoder_of(files))
    if "transformer.json" not in files:
        return autoencoder
    return replace(plain(spec_of(files)), autoencoder=autoencoder)
