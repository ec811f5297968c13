"""The files and the pen strokes that the page sends, as images."""

import base64
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from PIL import Image, ImageDraw
from pydantic import Base64Bytes, BaseModel, Field

from infra import images
from infra.errors import UserError
from tasks.inference.preprocessing import outlined

_PREVIEW = images.ImagePolicy(512)
Fraction = Annotated[float, Field(ge=0, le=1)]
Margin = Annotated[float, Field(ge=0, le=0.5)]


class Upload(BaseModel):
    name: str
    content: Base64Bytes
    """The file as it is, to be read under each model's own policy."""

    def upright(self) -> Image.Image:
        """Decode the whole image, at no larger a size than the page shows it."""
        try:
            image = images.decode_image(images.open_image(self.content), _PREVIEW)
        except images.ImageError as error:
            raise UserError(f"Cannot read {self.name}: {_in_words(error)}.") from None
        image.thumbnail((_PREVIEW.size, _PREVIEW.size))
        return image

    def preview(self) -> str:
        """Convert it to PNG, since a browser cannot show every format that a model can read."""
        return data_url(images.encode_png(self.upright()))


class Stroke(BaseModel):
    """One line that the user drew with the pen or the brush."""

    points: Annotated[list[tuple[Fraction, Fraction]], Field(min_length=1)]
    """The x and y of each, as fractions of the image's width and height."""
    width: Fraction
    """The pen's, as a fraction of the image's longer side."""

    def points_on(self, image: Image.Image) -> list[tuple[float, float]]:
        return [(x * image.width, y * image.height) for x, y in self.points]


def sketch(strokes: Sequence[Stroke], width: int, height: int) -> np.ndarray:
    """Return bool lines, one pixel wide like the edges that a model has learned from."""
    image = Image.new("L", (width, height))
    pen = ImageDraw.Draw(image)
    for stroke in strokes:
        points = stroke.points_on(image)
        pen.line(points, 255)
        pen.point(points, 255)  # A click has one point, and so no line.
    return outlined(np.asarray(image) > 0)


def mask(
    strokes: Sequence[Stroke], painted: Image.Image, margins: tuple[float, float]
) -> Image.Image:
    """Draw white where the brush went, in the painted image's shape so that both crop alike.

    `margins` are the shares of the width and of the height, on each side, that take no paint.
    """
    scale = _PREVIEW.size / max(painted.size)
    image = Image.new("L", (round(scale * painted.width), round(scale * painted.height)))
    brush = ImageDraw.Draw(image)
    for stroke in strokes:
        width = stroke.width * _PREVIEW.size
        points = stroke.points_on(image)
        brush.line(points, 255, round(width))
        for point in points:  # These round off the line's ends and corners.
            brush.circle(point, width / 2, 255)
    left = round(margins[0] * image.width)
    top = round(margins[1] * image.height)
    inside = Image.new("L", image.size)
    inside.paste(image.crop((left, top, image.width - left, image.height - top)), (left, top))
    return inside


def _in_words(error: images.ImageError) -> str:
    """Say what is wrong with a file, without a decoder's own message or the file's bytes."""
    if error.reason == "truncated":
        return "it is empty, cut short or damaged"
    if error.reason == "too large":
        return f"it has over {images.MAX_PIXELS:,} pixels. Shrink it first"
    if error.detail.startswith("it starts with"):
        return "it is not an image. Choose a PNG, JPEG or WebP file"
    return error.detail


def data_url(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()
