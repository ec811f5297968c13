"""The files and the pen strokes that the page sends, as images."""

import base64
from collections.abc import Sequence
from typing import Annotated

from PIL import Image, ImageDraw
from pydantic import Base64Bytes, BaseModel, Field

from infra import images
from infra.errors import UserError

_PREVIEW = images.ImagePolicy(512)
Fraction = Annotated[float, Field(ge=0, le=1)]


class Upload(BaseModel):
    name: str
    content: Base64Bytes
    """The file as it is, to be read under each model's own policy."""

    def upright(self) -> Image.Image:
        """Decode the whole image, at no larger a size than the page shows it."""
        try:
            image = images.decode_image(images.open_image(self.content), _PREVIEW)
        except images.ImageError as error:
            raise UserError(f"Cannot read {self.name}: {error}.") from None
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


def sketch(strokes: Sequence[Stroke], width: int, height: int) -> Image.Image:
    """Draw white lines on black, one pixel wide like the edges that a model has learned from."""
    image = Image.new("L", (width, height))
    pen = ImageDraw.Draw(image)
    for stroke in strokes:
        points = stroke.points_on(image)
        pen.line(points, 255)
        pen.point(points, 255)  # A click has one point, and so no line.
    return image


def mask(strokes: Sequence[Stroke], painted: Image.Image) -> Image.Image:
    """Draw white where the brush went, in the painted image's shape so that both crop alike."""
    scale = _PREVIEW.size / max(painted.size)
    image = Image.new("L", (round(scale * painted.width), round(scale * painted.height)))
    brush = ImageDraw.Draw(image)
    for stroke in strokes:
        width = stroke.width * _PREVIEW.size
        points = stroke.points_on(image)
        brush.line(points, 255, round(width))
        for point in points:  # These round off the line's ends and corners.
            brush.circle(point, width / 2, 255)
    return image


def data_url(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()
