"""Contact sheets: rows of pictures, each row under its label."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

Row = tuple[str, Sequence[np.ndarray | Image.Image | None]]

_MIN_CELL = 96  # Pixels. Smaller pictures are enlarged by a whole factor, without smoothing.
_GAP = 4
_LABEL_HEIGHT = 20
_PAPER, _INK = (240, 240, 240), (20, 20, 20)


def contact_sheet(rows: Sequence[Row], columns: int = 1) -> Image.Image:
    """Lay out (label, pictures) rows, `columns` of them side by side.

    Arrays are uint8 [height, width, channels], and None is a gap. A long label is cut.
    """
    pictures = [[None if p is None else _to_image(p) for p in row] for _, row in rows]
    side = max(max(each.size) for row in pictures for each in row if each)
    cell = side * math.ceil(_MIN_CELL / side)
    row_width = max(map(len, pictures)) * (cell + _GAP) + 2 * _GAP
    row_height = _LABEL_HEIGHT + cell + _GAP
    columns = min(columns, len(rows))
    size = (columns * row_width + _GAP, math.ceil(len(rows) / columns) * row_height + _GAP)
    sheet = Image.new("RGB", size, _PAPER)
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for number, ((label, _), row) in enumerate(zip(rows, pictures, strict=True)):
        left, top = number % columns * row_width + 2 * _GAP, number // columns * row_height
        draw.text((left, top + _GAP), _fit(label, font, row_width - 3 * _GAP), _INK, font)
        for place, picture in enumerate(row):
            if picture is None:
                continue
            scale = cell / max(picture.size)
            scaled = (round(picture.width * scale), round(picture.height * scale))
            sheet.paste(
                picture.resize(scaled, Image.Resampling.NEAREST),
                (left + place * (cell + _GAP), top + _LABEL_HEIGHT),
            )
    return sheet


def _to_image(picture: np.ndarray | Image.Image) -> Image.Image:
    if isinstance(picture, np.ndarray):
        picture = Image.fromarray(picture[..., 0] if picture.shape[-1] == 1 else picture)
    return picture.convert("RGB")


def _fit(label: str, font: ImageFont.FreeTypeFont | ImageFont.ImageFont, width: int) -> str:
    text = " ".join(label.split())[:width]
    if font.getlength(text) <= width:
        return text
    while text and font.getlength(text + "...") > width:
        text = text[:-1]
    return text + "..."
