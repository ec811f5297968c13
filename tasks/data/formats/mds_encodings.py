"""The values in MDS columns. Nothing is ever unpickled."""

import decimal
import io
import itertools
import json
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from infra.images import MAX_PIXELS, ImageError

IMAGES = ("jpeg", "png", "pil")
IMAGE_LISTS = ("list[jpeg]", "list[png]", "list[pil]", "jpeg_array", "jpegarray")

_SCALARS = {"int": np.dtype("<i8")} | {
    name: np.dtype(name).newbyteorder("<")
    for kind in ("uint", "int", "float")
    for name in (f"{kind}{bits}" for bits in (8, 16, 32, 64))
    if name != "float8"
}
_TEXTS: dict[str, Callable[[str], Any]] = {
    "str": str,
    "json": json.loads,
    "str_int": int,
    "str_float": float,
    "str_decimal": decimal.Decimal,
}
_DAMAGE = (ArithmeticError, LookupError, RecursionError, TypeError, OSError, struct.error)


def is_readable(encoding: str) -> bool:
    """False for `pkl`, and for encodings that someone added to their copy of the library."""
    known = ("bytes", "ndarray", *IMAGES, *IMAGE_LISTS, *_SCALARS, *_TEXTS)
    return encoding.partition(":")[0] in known


def decode(encoding: str, data: bytes, max_pixels: int = MAX_PIXELS) -> Any:
    """A column's value. Images come as the bytes of image files. Bad bytes raise `ValueError`."""
    try:
        if encoding in ("bytes", "jpeg", "png"):
            return data
        if encoding in _TEXTS:
            return _TEXTS[encoding](data.decode())
        if encoding in _SCALARS:
            return np.frombuffer(data, _SCALARS[encoding]).item()
        if encoding == "pil":
            return _raw_image(data, max_pixels)
        if encoding in IMAGE_LISTS:
            # The lists start with four spare bytes, and the older arrays do not.
            items = _items(data[4:] if encoding.startswith("list") else data)
            return [_raw_image(x, max_pixels) for x in items] if "pil" in encoding else items
        if encoding.partition(":")[0] == "ndarray":
            return _array(data, *encoding.split(":")[1:])
    except _DAMAGE as error:
        raise ValueError(f"it is not a valid {encoding} value") from error
    raise ValueError(f"the {encoding} encoding is never read")


def image_file(pixels: np.ndarray) -> bytes:
    """An image file of a uint8 array with its channels last, first or absent."""
    if pixels.ndim == 3 and pixels.shape[2] > 4 >= pixels.shape[0]:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    channels = pixels.shape[2] if pixels.ndim == 3 else 1
    if pixels.dtype != np.uint8 or pixels.ndim not in (2, 3) or channels > 4 or not pixels.size:
        raise ImageError("not an image", f"it is an array of {pixels.dtype} {pixels.shape}")
    return _uncompressed(Image.fromarray(pixels))


def _raw_image(data: bytes, max_pixels: int) -> bytes:
    width, height, mode_size = struct.unpack_from("<III", data)
    if width * height > max_pixels:
        raise ImageError("too large", f"{width}x{height} is over {max_pixels:,} pixels")
    mode = data[12 : 12 + mode_size].decode()
    if mode in ("P", "PA"):
        raise ImageError("not an image", "the pil encoding did not store its palette")
    image = Image.frombytes(mode, (width, height), data[12 + mode_size :])
    return _uncompressed(image.convert("RGB") if mode in ("YCbCr", "HSV") else image)


def _uncompressed(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "TIFF")
    return file.getvalue()


def _items(data: bytes) -> list[bytes]:
    (count,) = struct.unpack_from("<I", data)
    sizes = np.frombuffer(data, "<u4", count, offset=4).tolist()
    bounds = list(itertools.accumulate(sizes, initial=4 + 4 * count))
    if bounds[-1] != len(data):
        raise ValueError("the sizes of its items do not add up")
    return [data[start:end] for start, end in itertools.pairwise(bounds)]


def _array(data: bytes, dtype: str | None = None, dimensions: str | None = None) -> np.ndarray:
    start = 0
    if dtype is None:
        dtype = ("uint", "int", "float")[data[0] % 8] + str(data[0] // 8 * 8)
        start = 1
    if dimensions is None:
        rank, log_width = divmod(data[start], 4)
        sizes = np.frombuffer(data, f"<u{2**log_width}", rank, offset=start + 1)
        shape = sizes.tolist()
        start = start + 1 + sizes.nbytes
    else:
        shape = [int(each) for each in dimensions.split(",")]
    return np.frombuffer(data, _SCALARS[dtype], offset=start).reshape(shape)
