"""A bundle's answers to queries. An image that cannot be read spoils only its own place."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np
from PIL import Image

from infra import storage
from infra.errors import UserError
from models.errors import ModelError
from models.limits import check_count
from tasks.artifacts.stored_models import StoredModel
from tasks.inference.loading import open_model
from tasks.inference.prompt_notes import PromptNotes
from tasks.inference.queries import Query, Task


@dataclass(frozen=True)
class Request:
    """What is asked of every query."""

    task: Task
    n: int = 1
    seed: int = 0
    best_of: int | None = None
    edges: str | None = None
    mode: Literal["double", "low-level"] = "double"
    sampling: dict[str, Any] = field(default_factory=dict)
    batch_size: int = 32
    negative_prompt: str | None = None
    image: str | None = None
    mask: str | None = None
    strength: float | None = None

    def __post_init__(self) -> None:
        check_count("n", self.n)
        if self.best_of is not None:
            check_count("best_of", self.best_of)
        given = (self.negative_prompt, self.image, self.mask, self.strength)
        if self.task != "generate" and any(each is not None for each in given):
            raise ModelError("A negative prompt, image, mask or strength is for generate alone.")

    @property
    def files(self) -> dict[str, str]:
        """The URLs of the images that every query is given, by their names in `generate`."""
        urls = {"edges": self.edges, "image": self.image, "mask": self.mask}
        return {name: url for name, url in urls.items() if url}

    def as_json(self) -> dict[str, Any]:
        """What is unset and newer than stored answers is left out, so that they are still found."""
        added = ("negative_prompt", "image", "mask", "strength")
        values = {k: v for k, v in asdict(self).items() if v is not None or k not in added}
        sampling = {k: v for k, v in self.sampling.items() if v is not None or k != "steps"}
        return values | {"sampling": sampling}


@dataclass
class Prediction:
    query: Query
    inputs: list[np.ndarray | None] = field(default_factory=list)
    """The images as the model saw them."""
    images: list[Image.Image] = field(default_factory=list)
    caption: str | None = None
    scores: list[float | None] | None = None
    errors: list[str] = field(default_factory=list)
    reading: dict[str, str | None] = field(default_factory=dict)
    """Which training caption was drawn, if not the prompt itself. See `Bundle.reading`."""


class Predictor:
    def __init__(self, model: StoredModel, request: Request, device: str = "auto") -> None:
        from tasks.inference.preprocessing import Reader  # It imports torch.

        self._bundle = open_model(model, device)
        self._request = request
        self._reader = Reader.of(model.autoencoder)
        self.notes = PromptNotes(model, self._bundle)
        self._files: dict[str, bytes] = {}
        self._seen: list[np.ndarray | None] = []
        for name, url in request.files.items():
            try:
                self._files[name] = read_file(url)
                self._seen.append(self._as_seen(name))
            except ModelError as error:
                raise UserError(f"{url}: {error}") from None

    def _as_seen(self, name: str) -> np.ndarray:
        reader = self._reader
        file = self._files[name]
        if name == "image":
            return reader.pixels(file)
        image = self._files.get("image", file)
        white = reader.edges(file) if name == "edges" else reader.mask(file, image)
        return white[..., None] * np.uint8(255)

    def __call__(self, queries: Iterable[Query]) -> Iterator[Prediction]:
        request = self._request
        queries = iter(queries)
        group_size = max(1, request.batch_size // (request.best_of or request.n))
        while group := [self._read(query) for query in itertools.islice(queries, group_size)]:
            getattr(self, f"_{request.task}")(group)
            for prediction in group:
                if prediction.images:
                    prediction.reading = self._bundle.reading(prediction.query.text)
                yield prediction

    def _read(self, query: Query) -> Prediction:
        prediction = Prediction(query)
        halved = (self._request.task, self._request.mode) == ("upscale", "low-level")
        for url in query.images:
            try:
                prediction.inputs.append(self._reader.pixels(read_file(url), halved))
            except ModelError as error:
                prediction.inputs.append(None)
                prediction.errors.append(f"{url}: {error}")
        return prediction

    def _generate(self, group: Sequence[Prediction]) -> None:
        request = self._request
        images = self._bundle.generate(
            [prediction.query.text for prediction in group],
            best_of=request.best_of,
            negative_prompt=request.negative_prompt,
            strength=request.strength,
            edges=self._files.get("edges"),
            image=self._files.get("image"),
            mask=self._files.get("mask"),
            **self._drawing(),
        )
        for place, prediction in enumerate(group):
            prediction.images = images[place * request.n : (place + 1) * request.n]
            prediction.inputs = list(self._seen)

    def _upscale(self, group: Sequence[Prediction]) -> None:
        for text, same in itertools.groupby(group, lambda prediction: prediction.query.text):
            readable = [prediction for prediction in same if not prediction.errors]
            n = self._request.n
            inputs = [each for prediction in readable for each in _readable(prediction)]
            images = self._bundle.upscale(inputs, text, mode=self._request.mode, **self._drawing())
            for place, prediction in enumerate(readable):
                prediction.images = images[place * n : (place + 1) * n]

    def _caption(self, group: Sequence[Prediction]) -> None:
        readable = [prediction for prediction in group if not prediction.errors]
        images = [each for prediction in readable for each in _readable(prediction)]
        captions = self._bundle.caption(images, batch_size=self._request.batch_size)
        for prediction, caption in zip(readable, captions, strict=True):
            prediction.caption = caption

    def _rank(self, group: Sequence[Prediction]) -> None:
        for prediction in group:
            size = self._request.batch_size
            scores = iter(
                self._bundle.rank(prediction.query.text, _readable(prediction), batch_size=size)
            )
            prediction.scores = [
                None if each is None else next(scores) for each in prediction.inputs
            ]

    def _drawing(self) -> dict[str, Any]:
        request = self._request
        return {"n": request.n, "seed": request.seed, "batch_size": request.batch_size} | (
            request.sampling
        )


def _readable(prediction: Prediction) -> list[np.ndarray]:
    return [each for each in prediction.inputs if each is not None]


def read_file(url: str) -> bytes:
    """Any error but these may pass, and must not be taken for a bad image."""
    try:
        return storage.read_bytes(storage.absolute(url))
    except (FileNotFoundError, NotADirectoryError):
        raise ModelError("There is no such file.") from None
    except (IsADirectoryError, PermissionError) as error:
        raise ModelError(f"{error.strerror or error}.") from None
