"""The requests and the replies of OpenAI's image routes.

Tessera's own settings are further fields, under their usual names. A field that asks for something
which no model here does is refused, and never ignored.
"""

import base64
import contextlib
import difflib
import io
import re
import secrets
import threading
import time
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from PIL import ExifTags, Image, ImageOps
from pydantic import BaseModel, Field, ValidationError, create_model

from infra import images
from infra.tracking import registry
from models.request import GenerateRequest, settings_of
from tasks.inference.origins import public_name
from tasks.inference.publishing import pyfunc
from tasks.inference.publishing.pyfunc import Question, file_from_base64
from tasks.inference.serving.errors import RefusalError
from tasks.inference.serving.scheduler import Answer
from tasks.inference.serving.versions import ServedModel

MAX_N = 10
"""As in OpenAI's own API."""
_IGNORED = ("user", "safety_identifier")
"""These name an end user, and ask for nothing."""
_FIXED = {
    "background": (("auto", "opaque"), "Images have no transparency."),
    "moderation": (("auto",), "This server has no content filter."),
    "partial_images": (("0",), "Images are not streamed."),
    "quality": (("auto", "standard"), "Set steps or guidance instead."),
    "response_format": (("b64_json",), "This server keeps no images to link to."),
    "store": (("false",), "This server keeps no images."),
    "stream": (("false",), "Images are not streamed."),
}
"""OpenAI's fields of which only some values can be honoured, each with those and the reason."""
_SETTINGS = {each.name: each for each in settings_of("generate") if each.name != "batch_size"}
_SIZE = re.compile(r"([0-9]{1,5})x([0-9]{1,5})")
_Prompt = Annotated[str, Field(max_length=pyfunc.MAX_PROMPT_LENGTH)]
_reading_a_mask = threading.Lock()  # A file may be small, and its pixels hundreds of megabytes.


class _OpenAiFields(BaseModel, extra="forbid"):
    prompt: _Prompt
    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_N)
    size: str = "auto"
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: int = Field(100, ge=0, le=100)
    # These are ours. Without a seed, OpenAI's clients expect other images from every call.
    seed: int = Field(default_factory=lambda: secrets.randbits(31))
    best_of: int | None = Field(None, le=pyfunc.MAX_IMAGES)
    negative_prompt: _Prompt | None = None


_OTHER_FIELDS: dict[str, Any] = {
    name: (setting.type, setting.default)
    for name, setting in _SETTINGS.items()
    if not setting.is_image and name not in _OpenAiFields.model_fields
}
_Fields = create_model("_Fields", __base__=_OpenAiFields, **_OTHER_FIELDS)


class ImageCall:
    """One call of `/v1/images/generations` or `/v1/images/edits`."""

    def __init__(self, body: Mapping[str, Any], is_edit: bool) -> None:
        """`body` is a JSON object or a form, in which an upload is its content."""
        given = {
            name: value
            for name, value in body.items()
            if value is not None and name not in _IGNORED
        }
        files: dict[str, Any] = _take_edited_image(given) if is_edit else {}
        if "edges" in given:
            files["edges"] = _file(given.pop("edges"), "edges")
        self._fields = _checked_fields(given)
        self.model_name = self._fields.model
        settings = self._fields.model_dump(include=set(_SETTINGS))
        if self._fields.size != "auto":
            if settings["width"] or settings["height"]:
                raise RefusalError(400, "Give either size, or width and height.", "size")
            settings |= _sides(self._fields.size)
        self.question = Question(GenerateRequest(**settings | files), self._fields.prompt)

    def reply(self, model: ServedModel, answer: Answer) -> dict[str, Any]:
        first = answer.outputs[0]
        return {
            "created": int(time.time()),
            "model": model.uri,
            "size": f"{first.width}x{first.height}",
            "output_format": self._fields.output_format,
            "data": [self._entry(model, answer, image) for image in answer.outputs],
        }

    def _entry(self, model: ServedModel, answer: Answer, image: Image.Image) -> dict[str, Any]:
        fields = self._fields
        if fields.output_format == "png":
            content = answer.to_png(image)
        else:
            exif = Image.Exif()
            exif[ExifTags.Base.Model] = public_name(model.uri)
            file = io.BytesIO()
            image.save(file, fields.output_format, quality=fields.output_compression, exif=exif)
            content = file.getvalue()
        entry: dict[Any, Any] = {"b64_json": base64.b64encode(content).decode()}
        if drawn := image.info.get("drawn_caption"):
            entry["revised_prompt"] = drawn
        entry["seed"] = fields.seed
        entry.update(image.info)
        return entry


def model_id(name: str) -> str:
    """Return the short name of what is served, which stays the same from version to version."""
    parts = registry.name_and_number(name)
    return parts[0] if parts else public_name(name)


def describe_model(name: str, model: ServedModel) -> dict[str, Any]:
    """Return the entry of `/v1/models` for the model that the server was started with."""
    return {
        "id": model_id(name),
        "object": "model",
        "created": model.loaded_at,
        "owned_by": "tessera",
        "version": model.uri,
        "sizes": [f"{width}x{height}" for width, height in model.bundle.sizes],
        "tasks": model.bundle.tasks,
    }


def check_model_name(asked: str | None, name: str, model: ServedModel) -> None:
    """Refuse a request for any model but the one that would answer it."""
    names = {model_id(name), name, model.uri}
    if asked and asked not in names | {each.removeprefix("models:/") for each in names}:
        message = (
            f"This server has no model {asked!r}. It serves {model_id(name)!r}, which is now "
            f"{model.uri}. Name that, or leave model out."
        )
        raise RefusalError(404, message, "model", "model_not_found")


def _checked_fields(given: dict[str, Any]) -> _OpenAiFields:
    for name, (values, reason) in _FIXED.items():
        if name in given and str(given.pop(name)).lower() not in values:
            message = f"{name} can only be {' or '.join(values)}. {reason}"
            raise RefusalError(400, message, name, "unsupported_value")
    try:
        return _Fields.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
    name = str(first["loc"][0]) if first["loc"] else "The body"
    if first["type"] == "missing":
        raise RefusalError(400, f"Give a {name}.", name, "missing_required_parameter")
    if first["type"] != "extra_forbidden":
        raise RefusalError(400, f"{name}: {first['msg']}.", name, "invalid_value")
    near = difflib.get_close_matches(name, _Fields.model_fields, 1, cutoff=0.7)
    hint = f"Did you mean {near[0]}?" if near else "Leave it out."
    if name in ("image", "mask"):
        hint = "Send it to /v1/images/edits."
    raise RefusalError(400, f"This route has no use for {name}. {hint}", name, "unknown_parameter")


def _sides(size: str) -> dict[str, int]:
    if not (match := _SIZE.fullmatch(size)):
        message = "size is auto, or a width and a height such as 256x256."
        raise RefusalError(400, message, "size", "invalid_value")
    return {"width": int(match[1]), "height": int(match[2])}


def _take_edited_image(given: dict[str, Any]) -> dict[str, bytes]:
    """Remove the image and its mask from the fields, and return them as a bundle takes them."""
    sources = []
    for name in ("image", "image[]", "images"):  # The client has three ways to send it.
        value = given.pop(name, [])
        sources += value if isinstance(value, list) else [value]
    if len(sources) != 1:
        raise RefusalError(400, f"Give one image to edit, not {len(sources)}.", "image")
    image = _file(sources[0], "image")
    if "mask" not in given:  # The image is then its own mask, if any of it is transparent.
        mask = _transparent_part(image, "image")
        return {"image": image, "mask": mask} if mask else {"image": image}
    mask = _transparent_part(_file(given.pop("mask"), "mask"), "mask")
    if not mask:
        message = "The mask must be fully transparent where the image is to be drawn anew."
        raise RefusalError(400, message, "mask", "invalid_value")
    return {"image": image, "mask": mask}


def _file(value: Any, name: str) -> bytes:
    """Return the content of an upload, or of a file in base64. No path or URL is ever read."""
    if isinstance(value, dict):
        value = value.get("image_url")
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return file_from_base64(value, name)
    message = f"{name} must be a file, or its content in base64. This server reads no path or URL."
    raise RefusalError(400, message, name, "invalid_value")


def _transparent_part(file: bytes, name: str) -> bytes | None:
    """Return a mask that is white where an image is fully transparent, if it is so anywhere."""
    with _reading_a_mask:
        try:
            image = images.open_image(file)
            if not image.has_transparency_data:
                return None
            alpha = ImageOps.exif_transpose(image).convert("RGBA").getchannel("A")
        except (OSError, SyntaxError, ValueError) as error:  # Pillow's, for a damaged file.
            raise RefusalError(400, f"Cannot read the {name}: {error}.", name) from None
        is_clear = np.asarray(alpha) == 0
        return images.encode_png(is_clear * np.uint8(255)) if is_clear.any() else None
