"""Writing answers into a folder, beside those already there."""

import io
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from infra.errors import UserError
from infra.sheets import SheetRow, contact_sheet
from tasks.inference.predictions import Prediction

LISTING = "manifest.jsonl"
_MAX_SHEET_ROWS = 40
_MAX_SHEET_COLUMNS = 12


def png_with_origin(image: Image.Image, origin: dict[str, Any]) -> bytes:
    info = PngInfo()
    buffer = io.BytesIO()
    info.add_text("tessera", json.dumps(origin))
    image.save(buffer, "PNG", pnginfo=info)
    return buffer.getvalue()


def origin_of(file: Path) -> dict[str, Any]:
    """What a gallery wrote into an image: its model, prompt and seed."""
    try:
        with Image.open(file) as image:
            return json.loads(image.info["tessera"])
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error}") from None
    except (KeyError, ValueError):
        raise UserError(
            f"{file} does not say which model drew it. Editors often drop that, but the {LISTING} "
            "beside the original has it too."
        ) from None


class Gallery:
    """Nothing is overwritten, and no prompt or id can name a place outside the folder."""

    def __init__(self, folder: Path, model: str) -> None:
        self.folder = _made(folder)
        self._model = model
        self._sheet: list[SheetRow] = []
        self._numbers: dict[Path, itertools.count[int]] = {}

    def add(self, prediction: Prediction, seed: int) -> list[dict[str, Any]]:
        """Save an answer's images, and return the rows that it adds to the listing."""
        query = prediction.query
        rows = []
        folder = self.folder if query.id is None else self._subfolder(query.id)
        for image in prediction.images:
            row = describe(prediction, self._model) | {"seed": seed}
            row |= {name: image.info[name] for name in ("index", "score") if name in image.info}
            file = self._write(folder, slug(query.text.lower()), image, row)
            rows.append(row | {"file": file.relative_to(self.folder).as_posix()})
        rows = rows or [describe(prediction, self._model)]
        with (self.folder / LISTING).open("a") as listing:
            listing.writelines(json.dumps(row) + "\n" for row in rows)
        self._show_prediction(prediction)
        return rows

    def show(self, label: str, images: Sequence[Image.Image | np.ndarray | None]) -> None:
        """Put images on the sheet alone."""
        if len(self._sheet) < _MAX_SHEET_ROWS and any(each is not None for each in images):
            self._sheet.append((label, images[:_MAX_SHEET_COLUMNS]))

    def write_sheet(self) -> Path | None:
        """A contact sheet of the first images added since the last one, if there are any."""
        rows = self._sheet
        self._sheet = []
        if not rows:
            return None
        columns = max(1, _MAX_SHEET_COLUMNS // max(len(images) for _, images in rows))
        sheet = contact_sheet(rows, columns)
        return self._write(self.folder, "sheet", sheet, {"model": self._model})

    def _show_prediction(self, prediction: Prediction) -> None:
        label = prediction.caption or prediction.query.text
        images = [*prediction.inputs, *prediction.images]
        if drawn := prediction.reading.get("drawn_caption"):
            label = f"{label} (drawn as: {drawn})"
        if prediction.scores:
            ranked = sorted((-s, k) for k, s in enumerate(prediction.scores) if s is not None)
            label = f"{label} (best first)"
            images = [images[k] for _, k in ranked]
        self.show(label, images + [None] * (2 - len(images)))  # Room for the label.

    def _subfolder(self, name: str) -> Path:
        folder = self.folder / slug(name)
        if folder.is_symlink():
            raise UserError(f"{folder} is a link, and nothing is written through one.")
        return _made(folder)

    def _write(self, folder: Path, name: str, image: Image.Image, origin: dict[str, Any]) -> Path:
        content = png_with_origin(image, origin)
        if folder not in self._numbers:
            taken = (re.match(r"(\d+)-.*\.png", path.name) for path in folder.iterdir())
            last = max((int(match[1]) for match in taken if match), default=-1)
            self._numbers[folder] = itertools.count(last + 1)
        while True:
            path = folder / f"{next(self._numbers[folder]):05}-{name}.png"
            try:
                with path.open("xb") as file:
                    file.write(content)
                return path
            except FileExistsError:  # Another command is writing here too.
                continue


def describe(prediction: Prediction, model: str) -> dict[str, Any]:
    query = prediction.query
    optional = {
        "id": query.id,
        "inputs": list(query.images) or None,
        "caption": prediction.caption,
        "scores": prediction.scores,
        "errors": prediction.errors or None,
    }
    given = {name: value for name, value in optional.items() if value is not None}
    return {"prompt": query.text, **prediction.reading, "model": model} | given


def slug(text: str) -> str:
    return "-".join(re.findall(r"\w+", text))[:40].strip("-") or "untitled"


def _made(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make the folder {folder}: {error.strerror}.") from None
    return folder
