"""Decoding the values in MDS columns. Nothing is ever unpickled."""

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

# The little-endian NumPy type of each encoding of a number.
_SCALARS = {
    "int": "<i8",
    "int8": "<i1",
    "int16": "<i2",
    "int32": "<i4",
    "int64": "<i8",
    "uint8": "<u1",
    "uint16": "<u2",
    "uint32": "<u4",
    "uint64": "<u8",
    "float16": "<f2",
    "float32": "<f4",
    "float64": "<f8",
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
    """Return whether `decode` knows an encoding. It knows neither `pkl` nor users' own."""
    known = ("bytes", "ndarray", *IMAGES, *IMAGE_LISTS, *_SCALARS, *_TEXTS)
    return encoding.partition(":")[0] in known


def decode(encoding: str, data: bytes, max_pixels: int = MAX_PIXELS) -> Any:
    """Return a column's value, with images as image files' bytes. Bad bytes raise `ValueError`."""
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
    """Make an image file of a uint8 array with its channels last, first or absent."""
    if pixels.ndim == 3 and pixels.shape[2] > 4 >= pixels.shape[0]:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    channels = pixels.shape[2] if pixels.ndim == 3 else 1
    if pixels.dtype != np.uint8 or pixels.ndim not in (2, 3) or channels > 4 or not pixels.size:
        raise ImageError("not an image", f"it is an array of {pixels.dtype} {pixels.shape}")
    return _uncompressed(Image.fromarray(pixels))


def _raw_image(data: bytes, max_pixels: int) -> bytes:
    """Make an image file of a `pil` value: its width, height and mode, and then its pixels."""
    width, height, mode_size = struct.unpack_from("<III", data)
    if width * height > max_pixels:
        raise ImageError("too large", f"{width}x{height} is over {max_pixels:,} pixels")
    mode = data[12 : 12 + mode_size].decode()
    if mode in ("P", "PA"):
        raise ImageError("not an image", "the pil encoding did not store its palette")
    image = Image.frombytes(mode, (width, height), data[12 + mode_size :])
    return _uncompressed(image.convert("RGB") if mode in ("YCbCr", "HSV") else image)


def _uncompressed(image: Image.Image) -> bytes:
    """Return an image as a TIFF file, which is quick to write and holds any mode."""
    file = io.BytesIO()
    image.save(file, "TIFF")
    return file.getvalue()


def _items(data: bytes) -> list[bytes]:
    """Split a list's bytes: the number of items, the size of each, and then the items."""
    (count,) = struct.unpack_from("<I", data)
    sizes = np.frombuffer(data, "<u4", count, offset=4).tolist()
    bounds = list(itertools.accumulate(sizes, initial=4 + 4 * count))
    if bounds[-1] != len(data):
        raise ValueError("the sizes of its items do not add up")
    return [data[start:end] for start, end in itertools.pairwise(bounds)]


def _array(data: bytes, dtype: str | None = None, dimensions: str | None = None) -> np.ndarray:
    """Decode an `ndarray`. Its first bytes give whichever of type and shape the encoding omits."""
    start = 0
    if dtype is None:  # One byte: the number of bits, plus 0, 1 or 2 for the kind.
        dtype = ("uint", "int", "float")[data[0] % 8] + str(data[0] // 8 * 8)
        start = 1
    if dimensions is None:  # One byte for the rank and the bytes of each size, and then the sizes.
        rank, log_width = divmod(data[start], 4)
        sizes = np.frombuffer(data, f"<u{2**log_width}", rank, offset=start + 1)
        shape = sizes.tolist()
        start += 1 + sizes.nbytes
    else:
        shape = [int(each) for each in dimensions.split(",")]
    return np.frombuffer(data, _SCALARS[dtype], offset=start).reshape(shape)
