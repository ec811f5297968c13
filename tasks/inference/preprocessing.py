"""Reading the images that a bundle is given, under the policy that it was trained with.

Registered models carry a copy of this file, beside `models/` and `infra/images.py`.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageFilter

if TYPE_CHECKING or __package__ == "tasks.inference":
    from infra import images
    from models import bundle, conditions, config
    from models.io import loading, weights
else:
    from .infra import images
    from .models import bundle, conditions, config
    from .models.io import loading, weights

# A drawing is judged at no more than this many times the model's size.
_MAX_DRAWING_SCALE = 4


class Reader:
    def __init__(self, policy: images.ImagePolicy) -> None:
        self._policy, self.size = policy, policy.size

    @classmethod
    def of(cls, locate: weights.Locate) -> "Reader":
        return cls(images.ImagePolicy(**loading.read_description("vae", locate)["image"]))

    def pixels(self, source: bundle.ImageInput, size: int) -> np.ndarray:
        """uint8 [size, size, channels]."""
        policy = replace(self._policy, size=size)
        return images.fit_image(_decode(source, policy), policy)

    def edges(self, source: bundle.ImageInput) -> np.ndarray:
        """bool [size, size]: the lines of a line drawing, or else the image's Canny edges."""
        lines = _lines(_decode(source, replace(self._policy, channels=3)), self._policy)
        return conditions.canny(self.pixels(source, self.size)) if lines is None else lines

    def mask(self, source: bundle.ImageInput, image: bundle.ImageInput) -> np.ndarray:
        """bool [size, size]: where a mask is white. It is cropped or padded as its image is."""
        policy = replace(self._policy, channels=1, background=(0, 0, 0))
        mask, (width, height) = _decode(source, policy), _decode(image, policy).size
        if not math.isclose(mask.width / mask.height, width / height, rel_tol=0.02):
            raise config.ModelError("The mask must have the same proportions as its image.")
        white = images.fit_image(mask, policy)[..., 0] > 127
        if not white.any():
            raise config.ModelError(
                f"The mask marks nothing at the model's size of {self.size} px. Make it white "
                "where the image is to be drawn anew."
            )
        return white


def _lines(image: Image.Image, policy: images.ImagePolicy) -> np.ndarray | None:
    """Thin white lines on black, or black ones on white, if that is all there is."""
    pixels = np.asarray(image)
    white, black = pixels.min(-1) > 191, pixels.max(-1) < 64
    ink = white if white.sum() < black.sum() else black
    # Smoothed lines have grey rims, but a photograph is grey far more than it is either.
    if (~white & ~black).sum() > ink.sum() or not ink.any():
        return None
    side = min(image.size) if policy.fit == "crop" else max(image.size)
    scale = min(max(1, side // policy.size), _MAX_DRAWING_SCALE)
    on_black = images.ImagePolicy(policy.size * scale, 1, policy.fit, (0, 0, 0))
    shrink = max(1.0, side / on_black.size)  # A line fades by this much as it is shrunk.
    fine = images.fit_image(Image.fromarray(ink).convert("L"), on_black)[..., 0] > 127 / shrink
    thick = Image.fromarray(fine).convert("L").filter(ImageFilter.MinFilter(2 * scale + 1))
    if np.count_nonzero(np.asarray(thick)) > 0.1 * fine.sum():
        return None
    return fine.reshape(policy.size, scale, policy.size, scale).sum((1, 3)) >= scale


def _decode(source: bundle.ImageInput, policy: images.ImagePolicy) -> Image.Image:
    with _naming(source):
        if isinstance(source, str | Path):
            source = Path(source).expanduser().read_bytes()
        elif isinstance(source, np.ndarray):
            source = images.encode_png(source)
        image = images.open_image(source) if isinstance(source, bytes) else source.copy()
        return images.decode_image(image, policy)


@contextlib.contextmanager
def _naming(source: bundle.ImageInput) -> Iterator[None]:
    name = source if isinstance(source, str | Path) else "the image"
    try:
        yield
    except (images.ImageError, OSError, ValueError) as error:
        raise config.ModelError(
            f"Cannot read {name}: {getattr(error, 'strerror', None) or error}."
        ) from None
