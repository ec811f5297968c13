"""Writing generated pictures into a folder, beside those already there."""

import io
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from infra.errors import UserError
from infra.sheets import contact_sheet

_MAX_SHEET_ROWS, _MAX_SHEET_COLUMNS = 40, 12


class Gallery:
    """Nothing is overwritten, and no prompt can name a place outside the folder."""

    def __init__(self, folder: Path, model: str) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Cannot make the folder {folder}: {error.strerror}.") from None
        self.folder, self._model = folder, model
        self.rows: list[dict[str, Any]] = []
        self._sheet: list[tuple[str, Sequence[Image.Image]]] = []
        taken = (re.match(r"(\d+)-", path.name) for path in folder.iterdir())
        self._numbers = itertools.count(max((int(m[1]) for m in taken if m), default=-1) + 1)

    def add(self, prompt: str, images: Sequence[Image.Image], seed: int) -> None:
        """Save a prompt's pictures, and list them in `manifest.jsonl` and inside themselves."""
        slug = "-".join(re.findall(r"[^\W_]+", prompt.lower()))[:40].strip("-") or "untitled"
        for index, image in enumerate(images):
            row = {"prompt": prompt, "seed": seed, "index": index, "model": self._model}
            row["file"] = self._write(slug, image, row).name
            with (self.folder / "manifest.jsonl").open("a") as manifest:
                manifest.write(json.dumps(row) + "\n")
            self.rows.append(row)
        self.show(prompt, images)

    def show(self, label: str, images: Sequence[Image.Image]) -> None:
        """Put pictures on the sheet alone."""
        if len(self._sheet) < _MAX_SHEET_ROWS:
            self._sheet.append((label, images[:_MAX_SHEET_COLUMNS]))

    def write_sheet(self) -> Path:
        """A contact sheet of the first of the pictures added."""
        columns = max(1, _MAX_SHEET_COLUMNS // max(len(images) for _, images in self._sheet))
        return self._write("sheet", contact_sheet(self._sheet, columns), {"model": self._model})

    def _write(self, slug: str, image: Image.Image, origin: dict[str, Any]) -> Path:
        info, buffer = PngInfo(), io.BytesIO()
        info.add_text("tessera", json.dumps(origin))
        image.save(buffer, "PNG", pnginfo=info)
        while True:
            path = self.folder / f"{next(self._numbers):05}-{slug}.png"
            try:
                with path.open("xb") as file:
                    file.write(buffer.getvalue())
                return path
            except FileExistsError:  # Another command is writing here too.
                continue
