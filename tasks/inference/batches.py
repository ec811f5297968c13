"""Answering a large file of queries on workers, a part at a time, so that a rerun does the rest.

Each distinct request has a folder, and each part a subfolder with its images and its listing. That
listing is written last, and so marks the part as finished.
"""

import dataclasses
import functools
import hashlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from infra import storage
from infra.progress import Progress, no_progress
from infra.runtime.mapping import map_shards
from infra.storage import fetch
from infra.storage.manifest import Manifest, digest, stage_key
from models.config import SamplingConfig
from models.errors import ModelError
from models.request import GenerateRequest
from tasks.artifacts.bundles import content_digest
from tasks.artifacts.parts import complete_parts
from tasks.artifacts.stored_models import StoredModel
from tasks.inference.gallery import LISTING, Gallery
from tasks.inference.predictions import Predictor, read_file
from tasks.inference.queries import Query

_VERSION = 1
_KEYED_IN_FORMAT_1 = "task n seed best_of edges mode guidance temperature top_k top_p"
"""These are keyed even at their defaults, so that stored batches are found. Never add to them."""


class _Part(NamedTuple):
    name: str
    """That of its subfolder."""
    queries: Sequence[Query]


def predict_in_parts(
    model: StoredModel,
    request: GenerateRequest,
    queries: Sequence[Query],
    out: str,
    part_size: int,
    progress: Progress = no_progress,
) -> Manifest:
    """Answer the queries into a folder inside `out`, which gets one listing of all its parts."""
    settings = _keyed(request) | {"part_size": part_size}
    if model.spec.text_encoder and model.spec.text_encoder["anchors"]:
        settings["names_captions"] = True  # Parts without this do not say which caption was drawn.
    inputs = {
        "model": digest([content_digest(model.files), model.sampling]),
        "queries": digest([dataclasses.astuple(query) for query in queries]),
    }
    key = stage_key("answers", _VERSION, inputs, settings)
    uri = storage.join(storage.absolute(out), key[:12])
    finished = []

    def find(part: _Part) -> str | None:
        return part.name if storage.exists(storage.join(uri, part.name, LISTING)) else None

    def report(name: str) -> None:
        finished.append(name)
        progress(min(len(finished) * part_size, len(queries)), len(queries))

    parts = complete_parts(
        _split(queries, part_size, request),
        functools.partial(_Worker, model, request, uri),
        spread=functools.partial(map_shards, use_gpu=True),
        find=find,
        on_result=report,
    )
    metrics = _join_listings(uri, parts.results)
    metrics |= {"queries": len(queries), "computed_parts": parts.num_made}
    details = {"first_part": parts.results[0]}
    output = Manifest(uri, "answers", key, inputs, settings, metrics=metrics, details=details)
    return output.commit()


def _keyed(request: GenerateRequest) -> dict[str, Any]:
    """Return what decides a request's answers. A new setting counts once it is changed."""
    values = {name: getattr(request, name) for name in _KEYED_IN_FORMAT_1.split()}
    values |= request.changes()
    sampling = {name: values.pop(name) for name in list(values) if hasattr(SamplingConfig, name)}
    return values | {"sampling": sampling, "batch_size": None}  # No answer depends on that size.


def _split(queries: Sequence[Query], size: int, request: GenerateRequest) -> Iterator[_Part]:
    """Name each part after the content of its images, so that a replaced one is noticed."""
    shared = list(map(_hash_of, request.images().values()))
    for number, start in enumerate(range(0, len(queries), size)):
        own = queries[start : start + size]
        urls = [url for query in own for url in query.images]
        hashes = [each for each in (*fetch.concurrently(_hash_of, urls), *shared) if each]
        yield _Part(f"{number:05}-{digest(hashes)[:8]}", own)


def _hash_of(url: str) -> tuple[str, str] | None:
    try:
        return url, hashlib.sha256(read_file(url)).hexdigest()
    except ModelError:
        return None


def _join_listings(uri: str, part_names: Sequence[str]) -> dict[str, float]:
    """Write the listing of the whole batch from those of its parts, and count what it holds."""
    counts: dict[str, float] = {"images": 0, "errors": 0, "replaced": 0}
    with tempfile.NamedTemporaryFile("w") as listing:
        for name in part_names:
            for line in storage.read_bytes(storage.join(uri, name, LISTING)).splitlines():
                row = json.loads(line)
                if "file" in row:
                    row["file"] = f"{name}/{row['file']}"
                    counts["images"] += 1
                if "drawn_caption" in row:
                    counts["replaced"] += 1
                counts["errors"] += len(row.get("errors", ()))
                print(json.dumps(row), file=listing)
        listing.flush()
        storage.upload(Path(listing.name), storage.join(uri, LISTING))
    return counts


class _Worker:
    """Loads the model once, and then answers and stores one part with each call."""

    def __init__(self, model: StoredModel, request: GenerateRequest, uri: str) -> None:
        self._predictor = Predictor(model, request)
        self._model_uri = model.uri
        self._urls = request.images()
        self._uri = uri

    def __call__(self, part: _Part) -> str:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            gallery = Gallery(folder, self._model_uri)
            for prediction in self._predictor(part.queries):
                gallery.add(prediction, self._predictor.origin, self._urls)
            gallery.write_sheet()
            for file in [*folder.rglob("*.png"), folder / LISTING]:
                place = file.relative_to(folder).as_posix()
                storage.upload(file, storage.join(self._uri, part.name, place))
        return part.name
