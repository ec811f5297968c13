"""The forms in which a tar holds an image at the model's size. A reader tells them by content."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

_COMPRESSED: dict[str, tuple[str, dict[str, Any]]] = {
    # At its least effort, WebP is smaller than PNG, and quicker to write and to read.
    "lossless": ("webp", {"format": "WEBP", "lossless": True, "quality": 0, "method": 0}),
    # Colour at half the resolution would cost 3 dB, which a VAE would learn.
    "jpeg": ("jpg", {"format": "JPEG", "quality": 90, "subsampling": 0}),
}


def netpbm_header(shape: Sequence[int]) -> bytes:
    """What makes raw uint8 [height, width, channels] pixels into a PPM or PGM file."""
    height, width, channels = shape
    return f"P{6 if channels == 3 else 5}\n{width} {height}\n255\n".encode()


def encode(pixels: np.ndarray, codec: str) -> tuple[str, bytes]:
    """The suffix and the content of a file of uint8 [height, width, channels] pixels."""
    is_grey = pixels.shape[-1] == 1
    if codec == "raw":
        return "pgm" if is_grey else "ppm", netpbm_header(pixels.shape) + pixels.tobytes()
    suffix, options = _COMPRESSED[codec]
    Image.fromarray(pixels[..., 0] if is_grey else pixels).save(file := io.BytesIO(), **options)
    return suffix, file.getvalue()


def decode(data: bytes, shape: Sequence[int]) -> np.ndarray:
    """Raises ValueError or OSError unless `data` is an image of that shape."""
    if data.startswith(header := netpbm_header(shape)):
        return np.frombuffer(data, np.uint8, offset=len(header)).reshape(shape)
    image = Image.open(io.BytesIO(data), formats=["JPEG", "WEBP"])
    if image.size != (shape[1], shape[0]):
        raise ValueError(f"The image's width and height are {image.size}.")
    mode = "L" if shape[-1] == 1 else "RGB"
    return np.asarray(image if image.mode == mode else image.convert(mode)).reshape(shape)
