"""The forms in which a tar holds an image. A reader tells them apart by their content."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from infra.images import to_pillow

# The suffix of each compressed codec's files, and Pillow's options for writing them.
_COMPRESSED: dict[str, tuple[str, dict[str, Any]]] = {
    # At its least effort, WebP is smaller than PNG, and quicker to write and to read.
    "lossless": ("webp", {"format": "WEBP", "lossless": True, "quality": 0, "method": 0}),
    # Colour at half the resolution would cost 3 dB, which a VAE would learn.
    "jpeg": ("jpg", {"format": "JPEG", "quality": 90, "subsampling": 0}),
}


def netpbm_header(shape: Sequence[int]) -> bytes:
    """Make the header that turns raw uint8 [height, width, channels] into a PPM or PGM file."""
    height, width, channels = shape
    return f"P{6 if channels == 3 else 5}\n{width} {height}\n255\n".encode()


def encode(pixels: np.ndarray, codec: str) -> tuple[str, bytes]:
    """Turn uint8 [height, width, channels] into a file, and return its suffix and its content."""
    if codec == "raw":
        suffix = "pgm" if pixels.shape[-1] == 1 else "ppm"
        return suffix, netpbm_header(pixels.shape) + pixels.tobytes()
    suffix, options = _COMPRESSED[codec]
    file = io.BytesIO()
    to_pillow(pixels).save(file, **options)
    return suffix, file.getvalue()


def decode(data: bytes, shape: Sequence[int]) -> np.ndarray:
    """Read a file of any codec. Raise ValueError or OSError unless its image has this shape."""
    header = netpbm_header(shape)
    if data.startswith(header):
        return np.frombuffer(data, np.uint8, offset=len(header)).reshape(shape)
    height, width, channels = shape
    image = Image.open(io.BytesIO(data), formats=["JPEG", "WEBP"])
    if image.size != (width, height):
        raise ValueError(f"The image's width and height are {image.size}.")
    mode = "L" if channels == 1 else "RGB"
    return np.asarray(image if image.mode == mode else image.convert(mode)).reshape(shape)
