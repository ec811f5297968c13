"""From an image file to its id and the pixels that are stored."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import Image

from infra import images
from tasks.data.config import DataConfig
from tasks.data.shards.codecs import netpbm_header
from tasks.data.shards.identity import id_of_jpeg, id_of_pixels, short_hash
from tasks.data.shards.resizing import quick_bicubic

# What goes into the tars: pixels to train on, a few of them to look at, files to export, or views.
# A view is the whole image as a JPEG, reduced to the policy's size if it is larger.
Payload = Literal["pixels", "preview", "png", "original", "view"]


@dataclass(frozen=True)
class Picture:
    id: str
    """It decides the split, so converting the image's colours does not change it."""
    srgb: str | None
    """A hash of the image with its colour profile, if that changes its pixels."""
    format: str
    size: tuple[int, int]
    """The file's width and height."""
    whole: Image.Image
    """Before it is made square."""
    pixels: np.ndarray


def read_picture(data: bytes, config: DataConfig, payload: Payload) -> Picture:
    image = images.open_image(data, config.max_pixels)
    kind = image.format or ""
    size = image.size
    converts = images.needs_srgb_conversion(image)
    if config.image_ids != "original":
        whole, pixels = _exactly(image, config, payload, to_srgb=True)
        plain = _exactly(image, config, payload, to_srgb=False)[1] if converts else pixels
        image_id = _hash(plain)
        srgb = _hash(pixels) if converts else None
        return Picture(image_id, srgb if srgb != image_id else None, kind, size, whole, pixels)

    policy = config.policy
    profile = image.info.get("icc_profile", b"")
    known = id_of_jpeg(data, image) if kind in ("JPEG", "MPO") else None
    whole = images.decode_image(image, policy, oversampling=1 if payload == "pixels" else 2)
    image_id = known or id_of_pixels(
        images.decode_image(image, policy, to_srgb=False) if converts else whole
    )
    srgb = short_hash(image_id.encode(), profile) if converts else None
    return Picture(
        image_id, srgb, kind, size, whole, images.fit_image(whole, policy, quick_bicubic)
    )


def _exactly(
    image: Image.Image, config: DataConfig, payload: Payload, *, to_srgb: bool
) -> tuple[Image.Image, np.ndarray]:
    """Where ids are hashes of these pixels, no bit of them may ever change."""
    whole = images.decode_image(image, config.policy, to_srgb=to_srgb)
    if payload != "view":
        return whole, images.fit_image(whole, config.policy)
    whole = whole.copy()
    whole.thumbnail((config.image_size, config.image_size))
    return whole, np.asarray(whole)


def _hash(pixels: np.ndarray) -> str:
    return short_hash(netpbm_header(pixels.shape), pixels.tobytes())
