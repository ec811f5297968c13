"""Finding stored work whose keys hold a published model's commit, and not the hash of its files.

Storage from before keys held hashes has such work. While a model's weights and configs are those
of the commit in those keys, runs on that storage go on using that commit in their keys, so nothing
is made again.
"""

import contextlib
import contextvars
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from infra import storage
from infra.storage import fetch
from infra.storage.manifest import DamagedError, File, Manifest, digest
from models.io import pins
from models.io.hub import is_commit
from models.io.published import HubRef
from tasks.artifacts.bundles import autoencoder_of, spec_of
from tasks.artifacts.kinds import KINDS

JANUS_CODE_RULE = {"code_distance": "cosine"}
"""In the `base` of Janus's VQ-VAE. Where it is missing, codes were chosen by Euclidean distance."""
_JUDGES = ("features", "clip")

_versions = contextvars.ContextVar[Callable[[HubRef], str] | None]("versions", default=None)


@contextlib.contextmanager
def keying_for(root: str) -> Iterator[None]:
    """Say which storage root the keys that are made meanwhile are for."""
    token = _versions.set(functools.cache(functools.partial(_version_under, root)))
    try:
        yield
    finally:
        _versions.reset(token)


def version_in_keys(model: HubRef) -> str:
    """Return what stands in a key for a judge or for one of curation's models.

    Unless `keying_for` has named a storage root, the key is for the default one.
    """
    if model.is_folder:
        return model.content()
    if version_of := _versions.get():
        return version_of(model)
    return _version_under(storage.root_or_default(None), model)


def earlier_imports(
    files: Mapping[str, File], root: str, any_code_rule: bool = False
) -> Iterator[Manifest]:
    """Yield the copies under `root` of the published model that has these files.

    With `any_code_rule`, a Janus that chooses codes by Euclidean distance counts as the same.
    """
    ours = _without_versions(files, any_code_rule)
    ref = HubRef.of(autoencoder_of(files).base or {})
    found = []
    for copy in outputs_under(root, "imported"):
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


def earlier_text_encoders(encoder: HubRef, root: str) -> Iterator[HubRef]:
    """Yield the commits of this encoder by which generators under `root` are keyed."""
    encoders = []
    for dalle in outputs_under(root, "dalle"):
        if "text_encoder" in dalle.inputs:
            with contextlib.suppress(DamagedError):
                encoders.append(spec_of(dalle.files).text_encoder)
    for name in storage.list_names(storage.join(root, "jobs")):  # Training may be half done.
        url = storage.join(root, "jobs", name, "job.json")
        if name.startswith("dalle-") and (job := storage.read_if_there(url)):
            with contextlib.suppress(ValueError):
                encoders.append(json.loads(job)["config"]["transformer"].get("text_encoder"))
    refs = [HubRef.of(each) for each in encoders if each]
    return _same_as(encoder, [each for each in refs if not each.digest])


def outputs_under(root: str, kind: str) -> list[Manifest]:
    """Read the manifests of all the finished outputs of one kind."""

    def read(name: str) -> Manifest | None:
        try:
            return Manifest.find(storage.join(root, KINDS[kind].folder, name))
        except DamagedError:
            return None

    names = storage.list_names(storage.join(root, KINDS[kind].folder))
    return list(filter(None, fetch.concurrently(read, names)))


def _version_under(root: str, model: HubRef) -> str:
    commits = [*_commits_in_curation(model, root), *_commits_in_scores(root)]
    refs = [replace(model, revision=commit, digest=None) for commit in commits]
    earlier = next(_same_as(model, refs), None)
    return earlier.revision if earlier else model.content()


def _commits_in_curation(model: HubRef, root: str) -> Iterator[str]:
    """A curated dataset names its models' commits either way, so its keys have to be tried."""
    for curated in outputs_under(root, "curated"):
        for tool, named in curated.details["models"].items():
            identity = {"revision": named["revision"], "subfolder": model.subfolder}
            length = curated.details["curate"]["caption_tokens"]
            keys = (digest(["captions", 1, identity, length]), digest(["embeddings", 1, identity]))
            if named["name"] == model.name and curated.inputs[tool] in keys:
                yield named["revision"]


def _commits_in_scores(root: str) -> Iterator[str]:
    """Scores do not name their judges, so some of these are commits of other models."""
    for scores in outputs_under(root, "scores"):
        judges = [scores.settings[name] for name in _JUDGES if name in scores.settings]
        yield from (each["revision"] for each in judges if is_commit(each["revision"]))


def _same_as(model: HubRef, others: Iterable[HubRef]) -> Iterator[HubRef]:
    """Its own commit comes first, which needs no request to the Hub."""
    ordered = sorted(set(others), key=lambda each: (each.revision != model.revision, each.revision))
    return filter(model.is_same_model, ordered)


def _without_versions(files: Mapping[str, File], any_code_rule: bool) -> object:
    """Return a published model's spec, without what says which commit it was read from."""
    ignored = [*pins.PINNED, "digest", *(JANUS_CODE_RULE if any_code_rule else ())]

    def plain(spec: Any) -> Any:
        return replace(spec, base={k: v for k, v in (spec.base or {}).items() if k not in ignored})

    autoencoder = plain(autoencoder_of(files))
    if "transformer.json" not in files:
        return autoencoder
    return replace(plain(spec_of(files)), autoencoder=autoencoder)
