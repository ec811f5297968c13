"""What a drawn PNG says of how it was made, which is enough to draw it again.

The settings are JSON, in the text named "tessera". What the model took from any given images is in
a private chunk, as compressed safetensors. A PNG gets shared, so it holds no path, no file's name
and nothing of an image that its drawing did not depend on.
"""

import contextlib
import io
import json
import re
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from infra import images
from infra.errors import UserError
from infra.storage.manifest import digest
from infra.tracking import registry
from models.config import ADAPTERS
from models.request import GenerateRequest, settings_of
from tasks.artifacts.bundles import base_digest, content_digest
from tasks.artifacts.stored_models import StoredModel

if TYPE_CHECKING:  # Torch is slow to import, and reading a PNG does not need it.
    from models.bundle import Bundle

_TEXT = "tessera"
_ARRAYS_CHUNK = b"teSA"  # Its case says that it is optional, private, and void after an edit.
_MAX_ARRAY_BYTES = 2**28
_HUB_MODEL = re.compile(r"hf:[\w.-]+/[\w.-]+@\w+(#[\w/-]+)?")


class Origin:
    """How the images of one request came about. Make one for each request, and not each image."""

    def __init__(
        self, model: StoredModel, bundle: "Bundle", request: GenerateRequest, known_digest: str = ""
    ) -> None:
        """The request's images are given as a bundle takes them, and not as URLs.

        A caller that has `model_digest` at hand spares reading the model's files for it.
        """
        self.task = request.task
        resolved = bundle.resolve(request)
        self._fields: dict[str, Any] = {
            "model": public_name(model.uri),
            "model_digest": known_digest or model_digest(model),
            "task": request.task,
        }
        for setting in settings_of(request.task):
            value = getattr(resolved, setting.name)
            if not setting.is_image and setting.name != "batch_size" and value is not None:
                self._fields[setting.name] = value
        # Of an image that is edited, the pixels that matter are those that the result keeps.
        self._arrays = {
            name: each.pixels if each.latents is None else each.latents
            for name, each in resolved.images().items()
        }
        given = ["small"] if request.task == "upscale" else list(self._arrays)
        if given:  # By this a reader can tell that the chunk has been dropped.
            self._fields["given"] = given

    def fields(self, image: Image.Image, prompt: str) -> dict[str, Any]:
        """Return the settings of one image, as the bundle returned it."""
        own: dict[Any, Any] = {"prompt": prompt, "width": image.width, "height": image.height}
        own |= image.info
        return self._fields | own

    def png(self, image: Image.Image, prompt: str, small: np.ndarray | None = None) -> bytes:
        """Encode an image with its origin. `small` is the fitted image that it is an upscale of."""
        arrays = self._arrays if small is None else {"small": small}
        return png_with(image, self.fields(image, prompt), arrays)


def png_with(
    image: Image.Image, fields: dict[str, Any], arrays: dict[str, np.ndarray] | None = None
) -> bytes:
    info = PngInfo()
    info.add_text(_TEXT, json.dumps(fields))
    if arrays:
        contiguous = {name: np.ascontiguousarray(each) for name, each in arrays.items()}
        info.add(_ARRAYS_CHUNK, zlib.compress(safetensors.numpy.save(contiguous)))
    file = io.BytesIO()
    image.save(file, "PNG", pnginfo=info)
    return file.getvalue()


def origin_of(file: Path) -> dict[str, Any]:
    """Read the settings in a PNG. Anyone may have written them, so they are only data."""
    try:
        image = images.open_image(Path(file).read_bytes())
    except (OSError, images.ImageError) as error:
        raise UserError(f"Cannot read {file}: {getattr(error, 'strerror', error)}.") from None
    return fields_in(image, str(file))


def fields_in(image: Image.Image, name: str) -> dict[str, Any]:
    """Return the settings in an opened image. `name` is that of its file."""
    try:
        fields = json.loads(image.info[_TEXT])
    except (KeyError, ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict) or not isinstance(fields.get("model"), str):
        raise UserError(
            f"{name} does not say which model drew it. Editors often drop that, but the "
            "manifest.jsonl beside the original has it too."
        )
    return fields


def arrays_in(image: Image.Image) -> dict[str, np.ndarray]:
    """Return the arrays in an opened image, or none if they are missing or damaged."""
    for name, content, *_ in getattr(image, "private_chunks", ()):
        if name == _ARRAYS_CHUNK:
            with contextlib.suppress(zlib.error, safetensors.SafetensorError, KeyError, ValueError):
                unpacked = zlib.decompressobj().decompress(content, _MAX_ARRAY_BYTES)
                return safetensors.numpy.load(unpacked)
    return {}


def public_name(uri: str) -> str:
    """Name a model without saying where it is kept. A path is cut down to its last part."""
    if registry.is_registry_uri(uri) or _HUB_MODEL.fullmatch(uri):
        return uri
    base, plus, _ = uri.partition("+")
    last_part = uri.partition("?")[0].rstrip("/").rpartition("/")[2]  # A query may be a secret.
    return f"{base}+{last_part}" if plus and _HUB_MODEL.fullmatch(base) else last_part


def model_digest(model: StoredModel) -> str:
    """Tell a model from any other, whatever it is called and wherever it has been copied."""
    adapters = {name: file for name, file in model.files.items() if name.startswith(ADAPTERS)}
    return digest([base_digest(model.files), content_digest(adapters)])[:16]
