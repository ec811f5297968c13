"""Making images and text small enough for a request to Prefect, whose Cloud refuses over 5 MiB."""

import base64
import io
import math
from typing import Any

from PIL import Image

_LARGEST_PNG = 2**19  # Bytes. A sheet of small images stays sharp.
_MOST_PIXELS = 1_500_000  # As a JPEG, even noise then takes under a megabyte.
_QUALITY = 75
_MOST_CHARACTERS = 100_000  # JSON takes at most 12 bytes for each.


def data_url(png: bytes) -> str:
    """Return an address that holds the image itself, or a smaller JPEG of a large one."""
    if len(png) <= _LARGEST_PNG:
        return "data:image/png;base64," + base64.b64encode(png).decode()
    image = Image.open(io.BytesIO(png)).convert("RGB")
    scale = math.sqrt(_MOST_PIXELS / (image.width * image.height))
    image.thumbnail((scale * image.width, scale * image.height))
    return jpeg_url(image, quality=_QUALITY)


def jpeg_url(image: Image.Image, **options: Any) -> str:
    """Return an address that holds the image as a JPEG, saved with these options of Pillow."""
    file = io.BytesIO()
    image.save(file, "JPEG", **options)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def cut_to_fit(markdown: str) -> str:
    """Cut a long text after a whole line, since half a code span would be read as markup."""
    if len(markdown) <= _MOST_CHARACTERS:
        return markdown
    kept, _, _ = markdown[:_MOST_CHARACTERS].rpartition("\n")
    return f"{kept}\n\nThe rest is too long for this page."
