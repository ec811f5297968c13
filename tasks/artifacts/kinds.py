"""The kinds of output and where they lie in a storage root, for jobs, gc and lineage alike.

An output of a kind that is not listed here is still recognised by its manifest. `tessera gc` keeps
it and all that it was made from, so a missing line can waste space but cannot lose work.
"""

import posixpath
import re
from dataclasses import dataclass
from typing import Any

from infra import storage
from infra.storage.manifest import Manifest


@dataclass(frozen=True)
class Kind:
    folder: str
    """Below the storage root. Each output is a folder in it, named after its key."""
    is_disposable: bool = False
    """Whether a damaged one may be dropped: no model descends from it, and a run remakes it."""
    measures: str | None = None
    """The name of the source that it measures. It is kept for as long as that source is."""
    optional_files: tuple[str, ...] = ()
    """Files whose loss is not worth making the output again."""
    job: str | None = None
    """The module in `tasks` whose `make` function does its job, if a job makes it."""


KINDS = {
    "checkpoint": Kind("jobs", is_disposable=True),
    "request": Kind("requests", is_disposable=True),
    "comparison": Kind("comparison", is_disposable=True),  # Only older storage has these.
    "measurement": Kind("measurement", is_disposable=True, job="evaluation.measurement_job"),
    "scores": Kind("scores", is_disposable=True, measures="drawn", job="evaluation.scores_job"),
    "samples": Kind("samples", is_disposable=True, measures="model", job="evaluation.samples_job"),
    "choice": Kind("choice", is_disposable=True, measures="dalle"),
    "readings": Kind("readings", is_disposable=True, job="evaluation.subject.readings_job"),
    "probe": Kind("probe", is_disposable=True, job="evaluation.subject.probe_job"),
    "evaluation": Kind(
        "evaluation", is_disposable=True, measures="dalle", job="stages.evaluate.job"
    ),
    "exposure": Kind("exposure", is_disposable=True, measures="dalle"),
    "bundle": Kind("bundles"),
    "dalle": Kind("dalle", optional_files=("curves.json",), job="stages.train_dalle.job"),
    "class_images": Kind(
        "class_images", is_disposable=True, job="stages.train_dalle.aids.class_images_job"
    ),
    "masks": Kind("masks", is_disposable=True),
    "tokenizer": Kind("tokenizers"),
    "text": Kind("text", is_disposable=True),
    "text-states": Kind("text-states", is_disposable=True),
    "tokens": Kind("tokens", job="stages.encode.job"),
    "codes": Kind("codes", is_disposable=True),
    "vae": Kind("vae", optional_files=("curves.json",), job="stages.train_vae.job"),
    "imported": Kind("imported"),
    "curated": Kind("curated"),
    "curation-part": Kind("curation-parts", is_disposable=True),
    "shard-check": Kind("checked", is_disposable=True),
    "shard-source": Kind("shards/sources", is_disposable=True),
    "shards": Kind("shards"),
    "shard-part": Kind("shards/parts", is_disposable=True),
    "shard-known": Kind("shards/known", is_disposable=True),
}
"""By the `kind` in their manifests, each before those that it may depend on."""

CLAIM = "run-"
"""Begins the name of an empty file in a bundle's folder, for an MLflow run that registered it.

The run's ID follows, and then the registry's mark.
"""

_BY_FOLDER = {kind.folder: kind for kind in KINDS.values()}
_KEY = "[0-9a-f]{24}"
# Whatever has another form of name is not ours, or is too small to matter, and is never touched.
_OUTPUT = rf"jobs/[a-z_]+-{_KEY}|(?:shards/(?:sources|parts)|[a-z_-]+)/{_KEY}"
_FOLDER = re.compile(rf"(?:{_OUTPUT})(?=/)|shards/known/known-[0-9a-f]+\.npy$")
_PLACE = re.compile(
    rf"(?P<root>.*?)/(?P<path>(?:{_OUTPUT})(?:/checkpoints/step-\d+)?)(?P<file>/[^/]+)?"
)


def output_uri(root: str, kind: str, key: str = "") -> str:
    """Return where an output lies, or without a key, the folder of all the outputs of its kind."""
    return storage.join(root, KINDS[kind].folder, key)


def folder_of(path: str) -> str | None:
    """Return the folder that is kept or removed whole with a file. Both are below the root."""
    match = _FOLDER.match(path)
    return match and match[0]


def kind_at(folder: str) -> Kind | None:
    return _BY_FOLDER.get(posixpath.dirname(folder))


def root_of(url: str) -> str | None:
    """Return the storage root of an output, a checkpoint, or a file in either."""
    match = _PLACE.fullmatch(url)
    return match and match["root"]


def source(manifest: Manifest, name: str) -> Manifest | None:
    """Find an output that this one was made from, if it is still there."""
    path = manifest.details.get("sources", {}).get(name)
    root = root_of(manifest.uri)
    return Manifest.find(storage.join(root, path)) if path and root else None


def path_in_root(url: str) -> str | None:
    """Return the path of an output or a checkpoint below its root."""
    match = _PLACE.fullmatch(url)
    return match and match["path"]


def list_files(root: str) -> dict[str, dict[str, Any]]:
    """List the files of all outputs, with what fsspec says of each, by their paths in the root."""
    known = {kind.folder.partition("/")[0] for kind in KINDS.values()}
    return {
        f"{top}/{path}": info
        for top in storage.list_names(root)
        if top in known or _has_outputs(root, top)
        for path, info in storage.find(storage.join(root, top)).items()
    }


def _has_outputs(root: str, top: str) -> bool:
    try:
        names = storage.list_names(storage.join(root, top))
    except OSError:  # Such as a disk's lost+found.
        return False
    return any(folder_of(f"{top}/{name}/") for name in names)
