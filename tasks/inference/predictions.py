"""A bundle's answers to queries. An image that cannot be read spoils only its own place."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from PIL import Image

from infra import storage
from infra.errors import UserError
from models.errors import ModelError
from models.request import GenerateRequest
from tasks.artifacts.stored_models import StoredModel
from tasks.inference.loading import open_model
from tasks.inference.origins import Origin
from tasks.inference.queries import Query


@dataclass
class Prediction:
    """The answer to one query. Which of its fields are filled depends on the task."""

    query: Query
    inputs: list[Any] = field(default_factory=list)
    """The pixels of each given image as the model saw them, or None if it could not be read."""
    images: list[Image.Image] = field(default_factory=list)
    caption: str | None = None
    scores: list[float | None] | None = None
    errors: list[str] = field(default_factory=list)


class Predictor:
    """Opens a model, and applies one request to any number of queries."""

    def __init__(self, model: StoredModel, request: GenerateRequest, device: str = "auto") -> None:
        self.bundle = open_model(model, device)
        self._model = model
        self._request = request
        self._arguments = request.arguments()
        # The request names its images by URL. Each is read once, and a bad one stops all work.
        files: dict[str, Any] = {}
        for name, url in request.images().items():
            with _naming(url):
                files[name] = read_file(url)
                self.bundle.reader.pixels(files[name])
        self._arguments |= files
        self._shape = self.bundle.shape_for(replace(request, **files))
        self._shared_inputs = []
        for name, url in request.images().items():
            with _naming(url):
                self._shared_inputs.append(self._as_seen(name))

    @functools.cached_property
    def origin(self) -> Origin:
        """What the images that it draws are to say of themselves."""
        return Origin(self._model, self.bundle, replace(self._request, **self._arguments))

    def __call__(self, queries: Sequence[Query]) -> Iterator[Prediction]:
        """Answer the queries in order, taking as many at once as fill a batch."""
        request = self._request
        answer = {
            "generate": self._generate,
            "upscale": self._upscale,
            "caption": self._caption,
            "rank": self._rank,
        }[request.task]
        group_size = max(1, request.batch_size // request.num_drawn)
        for start in range(0, len(queries), group_size):
            group = [self._read(query) for query in queries[start : start + group_size]]
            answer(group)
            yield from group

    def _as_seen(self, name: str) -> np.ndarray:
        """Return the pixels that show what the model takes from one of the request's images."""
        reader = self.bundle.reader.at(self._shape)
        file = self._arguments[name]
        if name == "edges":
            return reader.edges(file) * np.uint8(255)
        if name == "mask":
            return reader.mask(file, self._arguments["image"]) * np.uint8(255)
        return reader.pixels(file)

    def _read(self, query: Query) -> Prediction:
        prediction = Prediction(query, list(self._shared_inputs))
        halved = self._request.mode == "low-level"
        for url in query.images:
            try:
                prediction.inputs.append(self.bundle.reader.pixels(read_file(url), halved))
            except ModelError as error:
                prediction.inputs.append(None)
                prediction.errors.append(f"{url}: {error}")
        return prediction

    def _generate(self, group: Sequence[Prediction]) -> None:
        prompts = [each.query.text for each in group]
        self._share_out(self.bundle.generate(prompts, **self._arguments), group)

    def _upscale(self, group: Sequence[Prediction]) -> None:
        for prompt, alike in itertools.groupby(group, lambda each: each.query.text):
            readable = [each for each in alike if not each.errors]
            inputs = [each.inputs[0] for each in readable]
            self._share_out(self.bundle.upscale(inputs, prompt, **self._arguments), readable)

    def _share_out(self, images: list[Image.Image], predictions: Sequence[Prediction]) -> None:
        n = self._request.n
        for place, prediction in enumerate(predictions):
            prediction.images = images[place * n : (place + 1) * n]

    def _caption(self, group: Sequence[Prediction]) -> None:
        readable = [each for each in group if not each.errors]
        captions = self.bundle.caption([each.inputs[0] for each in readable], **self._arguments)
        for prediction, caption in zip(readable, captions, strict=True):
            prediction.caption = caption

    def _rank(self, group: Sequence[Prediction]) -> None:
        for prediction in group:
            # An empty file cannot be read either, so it keeps its place and gets no score.
            images = [b"" if each is None else each for each in prediction.inputs]
            prediction.scores = self.bundle.rank(prediction.query.text, images, **self._arguments)


@contextlib.contextmanager
def _naming(url: str) -> Iterator[None]:
    """Say which file a `ModelError` is about."""
    try:
        yield
    except ModelError as error:
        raise UserError(f"{url}: {error}") from None


def read_file(url: str) -> bytes:
    """Read an image's file. A fault that a retry might cure is not raised as a `ModelError`."""
    try:
        return storage.read_bytes(storage.absolute(url))
    except (FileNotFoundError, NotADirectoryError):
        raise ModelError("There is no such file.") from None
    except (IsADirectoryError, PermissionError) as error:
        raise ModelError(f"{error.strerror or error}.") from None
