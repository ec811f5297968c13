"""From an image's file to its id, its pixels, and the bytes that go into a tar.

The id decides the image's side of the held-out split. It is a hash of the original image, so it is
the same at every size and in every codec.
"""

import contextlib
import dataclasses
import zipfile
import zlib
from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import ExifTags, Image

from infra import images
from infra.storage import fetch
from tasks.data.config import DataConfig
from tasks.data.shards import codecs, format1, short_hash
from tasks.data.shards.resizing import quick_bicubic
from tasks.data.sources import base

# What the tars are to hold:
#   pixels    the images to train on, in the configured codec
#   png       the same pixels as PNG files, for an export
#   original  the files as they are, for an export
#   view      each whole image as a JPEG of limited size, for curation to look at
Payload = Literal["pixels", "png", "original", "view"]

_PORTABLE_SUFFIXES = {"JPEG": "jpg", "MPO": "jpg", "PNG": "png", "WEBP": "webp"}
# The markers of a JPEG's application segments and of its comment.
_JPEG_METADATA = {bytes([0xFF, marker]) for marker in (*range(0xE0, 0xF0), 0xFE)}


@dataclass(frozen=True)
class DecodedImage:
    id: str
    """Converting the image's colours does not change it, since it decides the split."""
    srgb_id: str | None
    """A hash of the image with its colour profile, if that profile changes its pixels."""
    whole: Image.Image
    """The image before it was cropped or padded."""
    pixels: np.ndarray
    """uint8 [height, width, channels], as the model sees it."""
    file_format: str | None
    original_size: tuple[int, int]
    """The width and the height that the file has, once it is upright."""


def read_file(
    url: str,
    size: int | None,
    config: DataConfig,
    how_to_skip: str = "set data.skip_unreachable=true",
) -> bytes | tuple[str, str]:
    """Return an image file's bytes, or else the reason and the detail of its reject."""
    try:
        if (size or 0) > config.max_record_bytes:
            raise fetch.TooLargeError
        return fetch.read_bytes(url, config.max_record_bytes)
    except fetch.TooLargeError:
        return base.TOO_LARGE, f"the file is over {config.max_record_bytes:,} bytes"
    except FileNotFoundError as error:
        return base.MISSING, error.strerror or str(error)
    except (PermissionError, IsADirectoryError) as error:
        return base.MISSING, str(error.strerror)
    except (zipfile.BadZipFile, zlib.error) as error:
        return base.BAD_CHECKSUM, str(error)
    except fetch.RefusedError as error:
        return base.MISSING, f"HTTP {error.status}"
    except fetch.UnreachableError as error:
        if config.skip_unreachable:
            return base.UNREACHABLE, "its server kept failing"
        message = f"{error} To go on without such files, {how_to_skip}."
        raise fetch.UnreachableError(message) from None


def content_hash(data: bytes, max_pixels: int) -> str:
    """Hash a file's bytes. A file whose hash is known is not decoded again."""
    with contextlib.suppress(images.ImageError):
        if images.needs_srgb_conversion(images.open_image(data, max_pixels)):
            # The hash of its bytes alone may name an image that was stored unconverted.
            return short_hash(data, b"sRGB")
    return short_hash(data)


def decode(data: bytes, config: DataConfig, payload: Payload) -> DecodedImage:
    """Decode an image file and fit it to the policy, or raise an `ImageError`."""
    policy = config.policy
    opened = images.open_image(data, config.max_pixels)
    file_format = opened.format
    short, long = sorted(opened.size)  # Decoding may rotate and reduce the image in place.

    def upright_size() -> tuple[int, int]:
        return (long, short) if opened.width > opened.height else (short, long)

    if config.image_ids != "original":
        decoded = format1.decode_with_resized_id(opened, policy, as_view=payload == "view")
        return DecodedImage(*decoded, file_format, upright_size())

    profile = opened.info["icc_profile"] if images.needs_srgb_conversion(opened) else None
    image_id = _id_of_jpeg(data, opened) if opened.format in ("JPEG", "MPO") else None
    whole = images.decode_image(opened, policy, oversampling=1 if payload == "pixels" else 2)
    if image_id is None:
        unconverted = images.decode_image(opened, policy, to_srgb=False) if profile else whole
        image_id = short_hash(f"{unconverted.size}".encode(), unconverted.tobytes())
    srgb_id = short_hash(image_id.encode(), profile) if profile else None
    pixels = images.fit_image(whole, policy, quick_bicubic)
    return DecodedImage(image_id, srgb_id, whole, pixels, file_format, upright_size())


def encode(
    image: DecodedImage, data: bytes, config: DataConfig, payload: Payload
) -> tuple[str, bytes]:
    """Return the suffix and the bytes that a tar holds for an image, whose file was `data`."""
    if payload == "png":
        return "png", images.encode_png(image.pixels)
    if payload == "original":
        if image.file_format in _PORTABLE_SUFFIXES:
            return _PORTABLE_SUFFIXES[image.file_format], data
        full_size = dataclasses.replace(config.policy, size=max(image.original_size))
        opened = images.open_image(data, config.max_pixels)
        return "png", images.encode_png(images.decode_image(opened, full_size))
    codec = "jpeg" if payload == "view" else config.codec
    suffix, encoded = codecs.encode(image.pixels, codec)
    is_smaller_jpeg = codec == "jpeg" and image.file_format == "JPEG" and len(data) < len(encoded)
    if payload == "pixels" and is_smaller_jpeg and _decodes_to(data, image.pixels):
        return suffix, data  # Compressing it again could only do harm.
    return suffix, encoded


def _decodes_to(jpeg: bytes, pixels: np.ndarray) -> bool:
    try:
        return np.array_equal(codecs.decode(jpeg, pixels.shape), pixels)
    except ValueError:  # It has another size.
        return False


def _id_of_jpeg(data: bytes, opened: Image.Image) -> str:
    """Hash a JPEG's compressed image and its rotation, which editing its tags leaves alone."""
    start = 2  # Each segment is a marker of two bytes, and then its length in two more.
    while data[start : start + 2] in _JPEG_METADATA:
        start += 2 + int.from_bytes(data[start + 2 : start + 4])
    orientation = 1
    if "exif" in opened.info:
        with contextlib.suppress(Exception):  # As in decoding, broken EXIF means no rotation.
            orientation = opened.getexif()[ExifTags.Base.Orientation]
    rotation = b"%d" % orientation if orientation in range(2, 9) else b""
    return short_hash(rotation, data[start:])
