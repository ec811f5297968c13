"""Contact sheets: rows of images, each row under its label."""

import contextlib
import functools
import importlib.util
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from infra.images import to_pillow

SheetRow = tuple[str, Sequence[np.ndarray | Image.Image | None]]
_Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

_MIN_CELL = 96  # Pixels. Smaller images are enlarged by a whole factor, without smoothing.
_GAP = 4
_MAX_BLOCKS_ACROSS = 4
_LABEL_HEIGHT = 20
_PAPER = (240, 240, 240)
_INK = (20, 20, 20)
_FONT_SIZE = 13
_EAST_ASIAN_FONTS = ("NotoSansCJK-Regular.ttc", "Arial Unicode.ttf", "wqy-zenhei.ttc")


def contact_sheet(rows: Sequence[SheetRow], columns: int = 1, side: int = 0) -> Image.Image:
    """Lay out (label, images) rows, `columns` of them side by side.

    Arrays are uint8 [height, width, channels], and None is a gap. A long label is cut. Every
    image is enlarged as one of `side` pixels is, by default the largest.
    """
    side = side or _largest_side(rows)
    cell = side * math.ceil(_MIN_CELL / side)
    row_width = max(len(images) for _, images in rows) * (cell + _GAP) + 2 * _GAP
    row_height = _LABEL_HEIGHT + cell + _GAP
    columns = min(columns, len(rows))
    size = (columns * row_width + _GAP, math.ceil(len(rows) / columns) * row_height + _GAP)
    sheet = Image.new("RGB", size, _PAPER)
    draw = ImageDraw.Draw(sheet)
    for number, (label, images) in enumerate(rows):
        left = number % columns * row_width + 2 * _GAP
        top = number // columns * row_height
        font = _font(east_asian=any("\u2e80" <= each <= "\ud7af" for each in label))
        draw.text((left, top + _GAP), _shorten(label, font, row_width - 3 * _GAP), _INK, font)
        for place, pixels in enumerate(images):
            if pixels is None:
                continue
            image = to_pillow(pixels).convert("RGB")
            scale = cell / max(image.size)
            scaled = (round(image.width * scale), round(image.height * scale))
            corner = (left + place * (cell + _GAP), top + _LABEL_HEIGHT)
            sheet.paste(image.resize(scaled, Image.Resampling.NEAREST), corner)
    return sheet


def side_by_side(blocks: Mapping[str, Sequence[SheetRow]]) -> Image.Image:
    """Put a contact sheet under each title, all of one size, so that their rows line up."""
    side = max(map(_largest_side, blocks.values()))
    sheets = [contact_sheet(rows, side=side) for rows in blocks.values()]
    width = sheets[0].width + 2 * _GAP
    height = sheets[0].height + _LABEL_HEIGHT + 2 * _GAP
    num_rows = math.ceil(len(sheets) / _MAX_BLOCKS_ACROSS)
    across = math.ceil(len(sheets) / num_rows)
    whole = Image.new("RGB", (across * width - 2 * _GAP, num_rows * height), _INK)
    draw = ImageDraw.Draw(whole)
    font = _font(east_asian=False)
    for number, (title, sheet) in enumerate(zip(blocks, sheets, strict=True)):
        left = number % across * width
        top = number // across * height
        # Paths differ at their ends, so a long title loses its beginning.
        title = _shorten(title[::-1], font, sheet.width - 4 * _GAP)[::-1]
        draw.text((left + 2 * _GAP, top + 2 * _GAP), title, _PAPER, font)
        whole.paste(sheet, (left, top + height - sheet.height))
    return whole


def _largest_side(rows: Sequence[SheetRow]) -> int:
    return max(max(to_pillow(each).size) for _, row in rows for each in row if each is not None)


@functools.cache
def _font(east_asian: bool) -> _Font:
    """Find a font with many scripts, since Pillow's own has not even accents."""
    names = list(_EAST_ASIAN_FONTS) if east_asian else []
    spec = importlib.util.find_spec("matplotlib")  # MLflow brings it, and it brings DejaVu.
    if spec and spec.origin:
        names.append(str(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"))
    for name in [*names, "DejaVuSans.ttf"]:
        with contextlib.suppress(OSError):
            return ImageFont.truetype(name, _FONT_SIZE)
    return ImageFont.load_default(_FONT_SIZE)


def _shorten(label: str, font: _Font, width: int) -> str:
    """Put a label on one line, and cut it to a width in pixels."""
    text = " ".join(label.split())[:width]
    if font.getlength(text) <= width:
        return text
    while text and font.getlength(text + "...") > width:
        text = text[:-1]
    return text + "..."
