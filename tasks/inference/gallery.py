"""Writing a model's answers into a folder: the images, a listing and a contact sheet."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from infra.errors import UserError
from infra.sheets import SheetRow, contact_sheet
from tasks.inference.origins import Origin, png_with, public_name
from tasks.inference.predictions import Prediction

LISTING = "manifest.jsonl"
_MAX_SHEET_ROWS = 40
_MAX_SHEET_COLUMNS = 12


class Gallery:
    """A folder of answers. Nothing is overwritten, and no prompt or id can lead outside it."""

    def __init__(self, folder: Path, model: str) -> None:
        self.folder = _make_folder(folder)
        self._model = model
        self._sheet: list[SheetRow] = []
        self._numbers: dict[Path, itertools.count[int]] = {}
        """The numbers that are still free for files, in each folder that has been written to."""

    def add(
        self, prediction: Prediction, origin: Origin, urls: Mapping[str, str] | None = None
    ) -> list[dict[str, Any]]:
        """Save an answer's images, and return the rows that it adds to the listing.

        `urls` are those of the request's images. The listing says where they and the model are,
        which a PNG does not.
        """
        query = prediction.query
        common = describe(prediction, self._model)
        rows = []
        folder = self.folder if query.id is None else self._subfolder(query.id)
        for image in prediction.images:
            small = prediction.inputs[0] if origin.task == "upscale" else None
            file = self._write(
                folder, slug(query.text.lower()), origin.png(image, query.text, small)
            )
            row = origin.fields(image, query.text) | common | dict(urls or {})
            rows.append(row | {"file": file.relative_to(self.folder).as_posix()})
        rows = rows or [common]
        with (self.folder / LISTING).open("a") as listing:
            listing.writelines(json.dumps(row) + "\n" for row in rows)
        self._show_prediction(prediction)
        return rows

    def show(self, label: str, images: Sequence[Image.Image | np.ndarray | None]) -> None:
        """Put a row of images on the next contact sheet, without saving or listing them."""
        if len(self._sheet) < _MAX_SHEET_ROWS and any(each is not None for each in images):
            self._sheet.append((label, images[:_MAX_SHEET_COLUMNS]))

    def write_sheet(self) -> Path | None:
        """Save a contact sheet of the first images added since the last one, if there are any."""
        rows = self._sheet
        self._sheet = []
        if not rows:
            return None
        columns = max(1, _MAX_SHEET_COLUMNS // max(len(images) for _, images in rows))
        sheet = contact_sheet(rows, columns)
        return self._write(
            self.folder, "sheet", png_with(sheet, {"model": public_name(self._model)})
        )

    def _show_prediction(self, prediction: Prediction) -> None:
        label = prediction.caption or prediction.query.text
        images = [*prediction.inputs, *prediction.images]
        if prediction.images and (drawn := prediction.images[0].info.get("drawn_caption")):
            label = f"{label} (drawn as: {drawn})"
        if prediction.scores:
            scored = enumerate(prediction.scores)
            ranked = sorted((-score, place) for place, score in scored if score is not None)
            label = f"{label} (best first)"
            images = [images[place] for _, place in ranked]
        # A row is at least two images wide, which leaves room for its label.
        self.show(label, images + [None] * (2 - len(images)))

    def _subfolder(self, name: str) -> Path:
        folder = self.folder / slug(name)
        if folder.is_symlink():
            raise UserError(f"{folder} is a link, and nothing is written through one.")
        return _make_folder(folder)

    def _write(self, folder: Path, name: str, content: bytes) -> Path:
        """Save a PNG under the next free number, and return its path."""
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
    """Return the fields that all of a prediction's rows in the listing share."""
    query = prediction.query
    fields = {
        "prompt": query.text,
        "model": model,
        "id": query.id,
        "inputs": list(query.images) or None,
        "caption": prediction.caption,
        "scores": prediction.scores,
        "errors": prediction.errors or None,
    }
    return {name: value for name, value in fields.items() if value is not None}


def slug(text: str) -> str:
    """Turn any text into a short name that is safe for a file."""
    return "-".join(re.findall(r"\w+", text))[:40].strip("-") or "untitled"


def _make_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make the folder {folder}: {error.strerror}.") from None
    return folder
