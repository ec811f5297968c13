"""The one way in which an image file becomes the pixels that a model sees.

Registered models carry a copy of this file, so it imports nothing from our other modules.
"""

import contextlib
import functools
import importlib.util
import io
import itertools
import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import IO, Any, Literal, get_args

import numpy as np
from PIL import Image, ImageCms, ImageFile, ImageOps, UnidentifiedImageError

Fit = Literal["crop", "pad", "bucket"]
Shape = tuple[int, int]
"""A height and a width in pixels."""

MAX_PIXELS = 80_000_000
_PROFILE_ROUNDING = 3  # Levels of 255.
# Stored shards and models depend on these, so they must never change.
_BUCKET_ASPECTS = ((4, 3), (3, 2), (16, 9), (5, 2))
_BUCKET_AREA_ERROR = 0.1
_BUCKET_STEPS = (64, 32, 16)

# Pillow knows more, but some of those (EPS) are decoded by running another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000", "HEIF")
# A file that begins like one of those and cannot be opened is damaged.
_SIGNATURES = (b"\xff\xd8", b"\x89PNG", b"RIFF", b"GIF8", b"II*\0", b"MM\0*")
_HEIC = rb"(?s)....ftyp(hei[cxms]|hev[cx]|mif1)"
# How other kinds of file begin, and what their reject says.
_OTHER_KINDS = {
    rb"(?is).*<(!doctype )?html": "it is a web page, perhaps an error from a download",
    rb"(?s).*<svg": "it is an SVG drawing. Convert it to PNG",
    _HEIC: "it is HEIC, which needs the heic extra (pillow-heif). With that, it is damaged",
    rb"\xff\x0a|\0\0\0\x0cJXL ": "it is JPEG XL. Convert it to PNG",
    rb"%PDF": "it is a PDF. Convert it to PNG",
    rb"version https://git-lfs": "it is a Git LFS pointer. Run `git lfs pull`",
}


class ImageError(ValueError):
    """An image that cannot be used. `reason` is "truncated", "too large" or "not an image"."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}"


@dataclass(frozen=True)
class ImagePolicy:
    """How any image is given a model's shape and colours."""

    size: int
    """The height in pixels, and the width too unless `width` is set. With buckets, it is the
    side of the square whose area they all have."""
    channels: int = 3
    fit: Fit = "crop"
    background: tuple[int, int, int] = (255, 255, 255)
    """The colour behind transparency, and of padding."""
    width: int | None = None
    """The width of an image that is not to be square."""
    bucket_multiple: int | None = None
    """A further number that the sides of buckets must be multiples of."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "background", tuple(self.background))  # JSON gives a list.
        if self.width == self.size:  # A square has one form, so that it has one key.
            object.__setattr__(self, "width", None)
        if self.fit != "bucket":
            object.__setattr__(self, "bucket_multiple", None)
        is_empty = self.size < 1 or (self.width is not None and self.width < 1)
        if is_empty or self.channels not in (1, 3) or self.fit not in get_args(Fit):
            raise ValueError(f"{self} needs a positive size, 1 or 3 channels, and a known fit.")
        if self.width and self.fit == "bucket":
            raise ValueError(
                "data.image_width gives every image one shape, and data.fit=bucket keeps the shape "
                "of each. Set only one of them."
            )
        if len(self.background) != 3 or not all(0 <= each <= 255 for each in self.background):
            raise ValueError(f"The background is three numbers up to 255, not {self.background}.")

    @property
    def shape(self) -> tuple[int, int, int]:
        """The height, the width and the channels. With buckets, those of the square."""
        return self.size, self.width or self.size, self.channels

    @property
    def buckets(self) -> tuple[Shape, ...]:
        """The shapes that images may get, the square first, or none if they all get one."""
        return _buckets(self.size, self.bucket_multiple or 1) if self.fit == "bucket" else ()

    def at(self, shape: Sequence[int] | None) -> "ImagePolicy":
        """Return the policy that gives every image this [height, width, ...], if one is given."""
        if shape is None:
            return self
        fit = "crop" if self.fit == "bucket" else self.fit
        return replace(self, size=shape[0], width=shape[1], fit=fit)

    def for_image(self, width: int, height: int, among: Sequence[Shape] = ()) -> "ImagePolicy":
        """Return the policy for one image: that of the nearest bucket, or nearest of `among`."""
        shapes = among or self.buckets
        if not shapes:
            return self
        return self.at(max(shapes, key=functools.partial(kept_share, width, height)))

    def scaled(self, factor: float) -> "ImagePolicy":
        width = self.width and int(factor * self.width)
        return replace(self, size=int(factor * self.size), width=width)

    def as_json(self) -> dict[str, Any]:
        """Return it as keys and manifests hold it. What is not set is left out."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    def as_settings(self) -> dict[str, Any]:
        """Return it by the names that its fields have under `data`."""
        values = asdict(self)
        return {"image_size": values.pop("size"), "image_width": values.pop("width"), **values}


@functools.cache
def _buckets(size: int, multiple: int) -> tuple[Shape, ...]:
    """Choose a shape for each of the usual aspects, upright and on its side.

    Sides are multiples of about an eighth of the size, and of at least 8, so that the autoencoders
    which suit that size divide them.
    """
    usual = next((each for each in _BUCKET_STEPS if 8 * each <= size), 8)
    step = math.gcd(size, math.lcm(usual, multiple))
    longs = range(size, 4 * size + 1, step)
    candidates = [
        (short, long)
        for short, long in itertools.product(range(step, size + 1, step), longs)
        if abs(short * long - size**2) <= _BUCKET_AREA_ERROR * size**2
    ]
    candidates.sort(key=lambda shape: abs(shape[0] * shape[1] - size**2))  # This settles ties.
    shapes = [(size, size)]
    for width, height in _BUCKET_ASPECTS:
        short, long = max(candidates, key=functools.partial(kept_share, width, height))
        shapes += [(short, long), (long, short)]
    return tuple(dict.fromkeys(shapes))


def kept_share(width: int, height: int, shape: Sequence[int]) -> float:
    """Return the share of an image that is left once it is cropped to [height, width, ...]."""
    sides = width * shape[0], height * shape[1]
    return min(sides) / max(sides)


def load_image(data: bytes, policy: ImagePolicy, max_pixels: int = MAX_PIXELS) -> np.ndarray:
    """Decode an image file and fit it to the policy, as uint8 [height, width, channels]."""
    return fit_image(decode_image(open_image(data, max_pixels), policy), policy)


def open_image(data: bytes, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """Read a file's header and no more. The format comes from the content, never the name."""
    if not data:
        raise ImageError("truncated", "the file is empty")
    with _image_errors():
        try:
            image = open_header(io.BytesIO(data))
        except UnidentifiedImageError:
            if data.startswith(_SIGNATURES):
                raise ImageError("truncated", "the header is cut short or damaged") from None
            raise ImageError("not an image", _what_it_is(data)) from None
    if image.width * image.height > max_pixels:
        raise ImageError("too large", f"{image.width}x{image.height} is over {max_pixels:,} pixels")
    return image


def open_header(stream: IO[bytes]) -> ImageFile.ImageFile:
    """Open an image in one of the formats that we read. Pillow's errors are left as they are."""
    if re.match(_HEIC, stream.read(64)) and reads_heic():
        importlib.import_module("pillow_heif").register_heif_opener()
    stream.seek(0)
    return Image.open(stream, formats=_formats())


def reads_heic() -> bool:
    return importlib.util.find_spec("pillow_heif") is not None


def needs_srgb_conversion(image: Image.Image) -> bool:
    """Say whether an opened image has a colour profile that changes its pixels."""
    return _srgb_transform(image) is not None


def decode_image(
    image: Image.Image, policy: ImagePolicy, *, to_srgb: bool = True, oversampling: int = 2
) -> Image.Image:
    """Decode an opened image to an upright and opaque one, in 8-bit sRGB or grey, uncropped.

    A JPEG is decoded at the smallest scale that leaves `oversampling` times the policy's size.
    """
    transform = _srgb_transform(image) if to_srgb else None
    with _image_errors():
        # Both sides must be long enough, since the image may yet be rotated.
        side = oversampling * max(policy.shape[:2])
        image.draft(None, (side, side))
        image.load()
        with contextlib.suppress(Exception):  # Broken EXIF is common and spoils no pixel.
            ImageOps.exif_transpose(image, in_place=True)
        image = _to_eight_bits(image)
        if transform:
            image = _convert_to_srgb(transform, image)
        if image.has_transparency_data:
            paper = Image.new("RGBA", image.size, policy.background)
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        mode = "RGB" if policy.channels == 3 else "L"
        return image if image.mode == mode else image.convert("RGB").convert(mode)


def bicubic(image: Image.Image, width: int, height: int) -> Image.Image:
    return image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3.0)


def fit_image(
    image: Image.Image,
    policy: ImagePolicy,
    resize: Callable[[Image.Image, int, int], Image.Image] = bicubic,
) -> np.ndarray:
    """Crop the middle of a decoded image, or pad it, into uint8 pixels of the policy's shape."""
    policy = policy.for_image(*image.size)
    height, width, _ = policy.shape
    is_wider = image.width * height > image.height * width
    if policy.fit == "crop":
        kept_width = max(1, image.height * width // height) if is_wider else image.width
        kept_height = image.height if is_wider else max(1, image.width * height // width)
        left = (image.width - kept_width) // 2
        top = (image.height - kept_height) // 2
        middle = image.crop((left, top, left + kept_width, top + kept_height))
        fitted = resize(middle, width, height)
    else:
        inner_width = width if is_wider else max(1, round(image.width * height / image.height))
        inner_height = max(1, round(image.height * width / image.width)) if is_wider else height
        corner = (width - inner_width) // 2, (height - inner_height) // 2
        fitted = Image.new("RGB", (width, height), policy.background).convert(image.mode)
        fitted.paste(resize(image, inner_width, inner_height), corner)
    return np.array(fitted).reshape(policy.shape)


def to_pillow(image: np.ndarray | Image.Image) -> Image.Image:
    """Turn uint8 [height, width] or [height, width, channels] into an image, unless it is one."""
    if isinstance(image, Image.Image):
        return image
    return Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)


def encode_png(image: np.ndarray | Image.Image) -> bytes:
    """Make a PNG file of an image or of its pixels."""
    file = io.BytesIO()
    to_pillow(image).save(file, "PNG")
    return file.getvalue()


def _formats() -> list[str]:
    """List those of our formats that this installation of Pillow can open."""
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _what_it_is(data: bytes) -> str:
    kinds = (words for pattern, words in _OTHER_KINDS.items() if re.match(pattern, data[:2048]))
    return next(kinds, f"it starts with {data[:24]!r}")


def _srgb_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    profile = image.info.get("icc_profile")
    mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode[0] in "1LIF" else "RGB"
    return _transform_of(profile, mode) if profile and isinstance(profile, bytes) else None


@functools.lru_cache(maxsize=32)
def _transform_of(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Make the conversion to sRGB, unless the profile is damaged or is sRGB but for rounding."""
    try:
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    # Try it on 4,096 colours that are spread evenly.
    grid = np.indices((16, 16, 16), np.uint8).reshape(3, 64, 64).transpose(1, 2, 0) * 17
    probe = Image.fromarray(grid).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > _PROFILE_ROUNDING else None


def _convert_to_srgb(transform: ImageCms.ImageCmsTransform, image: Image.Image) -> Image.Image:
    rgba = image.convert("RGBA") if image.has_transparency_data else None
    converted = transform.apply((rgba or image).convert(transform.input_mode))
    converted.info = {}
    if rgba:
        converted.putalpha(rgba.getchannel("A"))
    return converted


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale deep greys, which Pillow's own conversion would clip to white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.nan_to_num(np.asarray(image, np.float32))
    if image.mode == "F":
        white = 1 if values.max() <= 1 else 255
    else:
        white = max(65535, int(values.max()))
    grey = Image.fromarray(np.rint(values * (255 / white)).clip(0, 255).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]).convert("L"))
    return grey


@contextlib.contextmanager
def _image_errors() -> Iterator[None]:
    """Turn the many exceptions that Pillow's decoders raise for bad bytes into an `ImageError`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (ImageError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise ImageError("too large", str(error)) from None
    except Exception as error:
        raise ImageError("truncated", f"cut short or damaged ({error})") from None
