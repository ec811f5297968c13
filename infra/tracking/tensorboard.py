"""Curves and images for TensorBoard, in a local folder."""

import io
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from tensorboardX import SummaryWriter


class Board:
    """One job's log. It is written anew, since a resumed job tells its whole curve again."""

    def __init__(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        self._writer = SummaryWriter(str(folder))
        self._step = -1

    def curves(self, points: Sequence[Mapping[str, float]]) -> None:
        for point in points:
            if point["step"] > self._step:
                self._step = int(point["step"])
                for name in point.keys() - {"step"}:
                    self._writer.add_scalar(name, point[name], self._step)
        self._writer.flush()

    def image(self, name: str, png: bytes, step: int) -> None:
        pixels = np.asarray(Image.open(io.BytesIO(png)).convert("RGB"))
        self._writer.add_image(name, pixels, step, dataformats="HWC")

    def close(self) -> None:
        self._writer.close()
