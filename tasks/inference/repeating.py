"""Drawing a saved PNG again, from what it records.

The file may come from anywhere. Its values are checked like any other request's, and none of them
is ever opened as a path, a URL or a model.
"""

import functools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image
from pydantic import NonNegativeInt, TypeAdapter, ValidationError

from infra import images
from infra.errors import UserError
from infra.tracking import registry
from models.errors import ModelError
from models.latents import LatentSpec
from models.request import GenerateRequest, settings_of
from tasks.artifacts.stored_models import StoredModel, find_model
from tasks.inference.loading import open_model
from tasks.inference.origins import Origin, arrays_in, fields_in, model_digest
from tasks.inference.predictions import Prediction, read_file
from tasks.inference.prompt_notes import quoted
from tasks.inference.queries import Query

if TYPE_CHECKING:
    from models.bundle import Bundle

_NOT_READ = ("n", "best_of", "batch_size")
"""The index names the one image, however many were drawn beside it."""


@dataclass(frozen=True)
class SavedImage:
    """A PNG that Tessera drew, and what it says of itself."""

    url: str
    pixels: np.ndarray
    """uint8 [height, width, channels]."""
    model: str
    model_digest: str
    prompt: str
    index: int
    request: GenerateRequest
    """Without its strength and its images, for which the model has to be known."""
    strength: float | None
    arrays: dict[str, np.ndarray]

    @classmethod
    def read(cls, url: str) -> "SavedImage":
        try:
            image = images.open_image(read_file(url))
            fields = fields_in(image, url)
            policy = images.ImagePolicy(1, channels=1 if image.mode == "L" else 3)
            pixels = np.atleast_3d(images.decode_image(image, policy))
            return cls._checked(url, pixels, fields, arrays_in(image))
        except (ModelError, images.ImageError) as error:
            raise UserError(f"{url}: {error}") from None

    @classmethod
    def _checked(
        cls, url: str, pixels: np.ndarray, fields: dict[str, Any], arrays: dict[str, np.ndarray]
    ) -> "SavedImage":
        def value(name: str, kind: Any, default: Any = None) -> Any:
            try:
                return TypeAdapter(kind).validate_python(fields.get(name, default), strict=True)
            except ValidationError:
                raise ModelError(f"What it records as its {name} is missing or damaged.") from None

        task = fields.get("task")
        if task not in ("generate", "upscale"):
            raise ModelError(
                "It does not record all of its settings. It is a sheet of several images, or an "
                "earlier release drew it. `tessera models lineage` shows what it does record."
            )
        if set(value("given", list[str], [])) != arrays.keys():
            raise ModelError(
                "It was drawn from another image, and has lost its record of that. Editors often "
                "drop it, so use the file as it was saved."
            )
        settings = {
            each.name: value(each.name, each.type, each.default)
            for each in settings_of(task)
            if not each.is_image and each.name not in _NOT_READ
        }
        strength = settings.pop("strength", None)
        return cls(
            url,
            pixels,
            fields["model"],
            value("model_digest", str),
            value("prompt", str),
            value("index", NonNegativeInt),
            GenerateRequest(task, **settings),
            strength,
            arrays,
        )

    def difference_from(self, image: Image.Image) -> int | None:
        """Return the largest difference in any pixel, or None if the sizes differ."""
        other = np.atleast_3d(image)
        if other.shape != self.pixels.shape:
            return None
        return int(np.abs(other.astype(int) - self.pixels).max())


class Repeater:
    """Draws saved images again, with the model that the user named and no other."""

    def __init__(self, model: str, device: str = "auto") -> None:
        self._named = model
        self._find = functools.cache(find_model)
        self._open = functools.lru_cache(1)(lambda name: open_model(self._find(name), device))

    def __call__(self, saved: SavedImage) -> tuple[str, Prediction, Origin]:
        """Return the model's URI, the new image as a prediction, and its origin."""
        name = self._version_for(saved)
        model: StoredModel = self._find(name)
        if model_digest(model) != saved.model_digest:
            raise UserError(
                f"{model.uri} did not draw {saved.url}, which says that {quoted(saved.model)} did. "
                "Name that model, or an export or a copy of it."
            )
        bundle = self._open(name)
        try:
            request = _with_images(saved, bundle)
            prediction = _draw(saved, request, bundle)
        except ModelError as error:
            raise UserError(f"{saved.url}: {error}") from None
        return model.uri, prediction, Origin(model, bundle, request)

    def _version_for(self, saved: SavedImage) -> str:
        """An alias has often moved on since, so it stands for any version of its model."""
        name, number = registry.name_and_number(self._named) or (None, None)
        drawn_name, drawn_number = registry.name_and_number(saved.model) or (None, None)
        is_among_them = drawn_number and name == drawn_name and number is None
        return saved.model if is_among_them else self._named


def _draw(saved: SavedImage, request: GenerateRequest, bundle: "Bundle") -> Prediction:
    arguments = request.arguments() | {"first_index": saved.index}
    query = Query(saved.prompt)
    if request.task == "generate":
        return Prediction(query, images=bundle.generate(saved.prompt, **arguments))
    small = saved.arrays.get("small", np.empty(0))
    _require(small.dtype == np.uint8 and small.shape[2:] == saved.pixels.shape[2:] and small.size)
    return Prediction(query, [small], bundle.upscale(small, saved.prompt, **arguments))


def _with_images(saved: SavedImage, bundle: "Bundle") -> GenerateRequest:
    """Complete the request with the recorded arrays, once they are known to suit the model."""
    from models.bundle import Fitted

    request = saved.request
    if request.task != "generate":
        return request
    shape = bundle.shape_for(request)
    given: dict[str, Any] = {"height": shape[0], "width": shape[1]}
    for name in ("edges", "mask"):
        if (marks := saved.arrays.get(name)) is not None:
            _require(marks.dtype == bool and marks.shape == shape)
            given[name] = Fitted(marks)
    if (latents := saved.arrays.get("image")) is not None:
        autoencoder = bundle.spec.autoencoder
        _require(_are_latents(latents, autoencoder.latents, autoencoder.grid_at(shape)))
        _require(saved.pixels.shape == (*shape, autoencoder.image_shape[2]))
        given["image"] = Fitted(saved.pixels, latents)  # Its own pixels are those that were kept.
    return replace(request, strength=saved.strength, **given)


def _are_latents(values: np.ndarray, spec: LatentSpec, grid: tuple[int, int]) -> bool:
    usual = spec.zeros(*grid)
    if (values.shape, values.dtype) != (usual.shape, usual.dtype):
        return False
    if spec.num_codes:
        return bool(values.min() >= 0 and values.max() < spec.num_codes)
    return bool(np.isfinite(values).all())


def _require(is_sound: object) -> None:
    if not is_sound:
        raise ModelError("Its record of the image that it was drawn from does not fit the model.")
