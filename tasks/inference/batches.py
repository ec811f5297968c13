"""Answering a large file of queries on workers, a part at a time, so that a rerun does the rest."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from infra import storage
from infra.progress import Progress, no_progress
from infra.runtime.mapping import map_shards
from infra.storage.manifest import Manifest, digest, stage_key
from models.errors import ModelError
from tasks.artifacts.bundles import content_digest
from tasks.artifacts.stored_models import StoredModel
from tasks.inference.gallery import LISTING, Gallery
from tasks.inference.predictions import Predictor, Request, read_file
from tasks.inference.queries import Query

_VERSION = 1


@dataclass(frozen=True)
class _Part:
    number: int
    queries: Sequence[Query]


def predict_in_parts(
    model: StoredModel,
    request: Request,
    queries: Sequence[Query],
    out: str,
    part_size: int,
    progress: Progress = no_progress,
) -> Manifest:
    """Each different request gets a folder of its own in `out`, with one listing of all parts."""
    settings = request.as_json() | {"batch_size": None, "part_size": part_size}
    if model.spec.text_encoder and model.spec.text_encoder["anchors"]:
        settings["names_captions"] = True  # Parts without this do not say which caption was drawn.
    inputs = {
        "model": digest([content_digest(model.files), model.sampling]),
        "queries": digest([dataclasses.astuple(query) for query in queries]),
    }
    key = stage_key("answers", _VERSION, inputs, settings)
    uri = storage.join(storage.absolute(out), key[:12])
    starts = range(0, len(queries), part_size)
    parts = (_Part(n, queries[start : start + part_size]) for n, start in enumerate(starts))
    worker = functools.partial(_Worker, model, request, uri)
    metrics = {
        "queries": len(queries),
        "images": 0,
        "errors": 0,
        "replaced": 0,
        "computed_parts": 0.0,
    }
    details: dict[str, str] = {}
    with tempfile.TemporaryDirectory() as scratch:
        with Path(scratch, LISTING).open("w") as listing:
            for done, (name, computed) in enumerate(map_shards(worker, parts, use_gpu=True), 1):
                for line in storage.read_bytes(storage.join(uri, name, LISTING)).splitlines():
                    row = json.loads(line)
                    if "file" in row:
                        row["file"] = f"{name}/{row['file']}"
                    metrics["images"] += "file" in row
                    metrics["replaced"] += "drawn_caption" in row
                    metrics["errors"] += len(row.get("errors", ()))
                    listing.write(json.dumps(row) + "\n")
                metrics["computed_parts"] += computed
                details.setdefault("first_part", name)
                progress(min(done * part_size, len(queries)), len(queries))
        storage.upload(Path(scratch, LISTING), storage.join(uri, LISTING))
    return Manifest(
        uri, "answers", key, inputs, settings, metrics=metrics, details=details
    ).commit()


class _Worker:
    def __init__(self, model: StoredModel, request: Request, uri: str) -> None:
        self._model = model
        self._request = request
        self._uri = uri

    @functools.cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self._model, self._request)

    def __call__(self, part: _Part) -> tuple[str, bool]:
        """The part's folder, and whether it had to be made. Its listing is written last."""
        # The name follows the images, so that one which was mended or replaced is noticed.
        urls = [url for query in part.queries for url in query.images]
        name = f"{part.number:05}-{_content([*urls, *self._request.files.values()])}"
        if storage.exists(storage.join(self._uri, name, LISTING)):
            return name, False
        with tempfile.TemporaryDirectory() as scratch:
            gallery = Gallery(Path(scratch), self._model.uri)
            for prediction in self._predictor(part.queries):
                gallery.add(prediction, self._request.seed)
            gallery.write_sheet()
            for file in [*Path(scratch).rglob("*.png"), Path(scratch, LISTING)]:
                place = file.relative_to(scratch).as_posix()
                storage.upload(file, storage.join(self._uri, name, place))
        return name, True


def _content(urls: Sequence[str]) -> str:
    hashes = []
    for url in urls:
        with contextlib.suppress(ModelError):
            hashes.append([url, hashlib.sha256(read_file(url)).hexdigest()])
    return digest(hashes)[:8]
