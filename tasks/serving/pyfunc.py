"""The loader module of a registered model.

It is copied into each one, beside `models/` and `infra/images.py`, and may import nothing else
of ours.
"""

import base64
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from mlflow.exceptions import MlflowException

from infra.images import ImageError, ImagePolicy, encode_png, load_image
from models.bundle import Bundle, checked_folder, choose_device, load_vae, read_description
from models.config import ModelError

MAX_IMAGES = 256
"""In one request."""


def _load_pyfunc(folder: str) -> "Drawer | Reconstructor":
    return Drawer(folder) if Path(folder, "transformer.json").exists() else Reconstructor(folder)


class Drawer:
    """Answers each row with `count` rows of `prompt`, `seed` and `image`."""

    def __init__(self, folder: str) -> None:
        self._bundle = Bundle.load(folder)

    def predict(self, table: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        options = dict(params or {})
        count = options.pop("count", 1)
        _check_size(len(table) * count)
        rows = []
        for row in table.to_dict("records"):
            if not isinstance(row["prompt"], str):
                raise MlflowException.invalid_parameter_value("Every row needs a prompt.")
            seed = 0 if pd.isna(row.get("seed")) else int(row["seed"])
            try:
                images = self._bundle.generate(row["prompt"], count, seed=seed, **options)
            except ModelError as error:
                raise MlflowException.invalid_parameter_value(str(error)) from None
            rows += [(row["prompt"], seed, _to_text(image)) for image in images]
        return pd.DataFrame(rows, columns=["prompt", "seed", "image"])


class Reconstructor:
    """A VAE alone: answers each `input_image` with the `image` that its codes give back."""

    def __init__(self, folder: str) -> None:
        locate, _ = checked_folder(Path(folder))
        self._device = choose_device("auto")
        self._vae = load_vae(locate, self._device)
        self._policy = ImagePolicy(**read_description("vae", locate)["image"])

    def predict(self, table: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        _check_size(len(table))
        images = []
        for text in table["input_image"]:
            pixels = torch.tensor(_from_text(text, self._policy), device=self._device)[None]
            images.append(_to_text(self._vae.decode(self._vae.encode(pixels))[0].cpu().numpy()))
        return pd.DataFrame({"image": images})


def _check_size(num_images: int) -> None:
    if num_images > MAX_IMAGES:
        raise MlflowException.invalid_parameter_value(
            f"A request may ask for at most {MAX_IMAGES} images, not {num_images}."
        )


def _to_text(image: Any) -> str:
    return base64.b64encode(encode_png(image)).decode()


def _from_text(text: str, policy: ImagePolicy) -> Any:
    try:
        return load_image(base64.b64decode(text), policy)
    except (ImageError, ValueError, TypeError) as error:
        message = f"input_image is not an image file in base64: {error}"
        raise MlflowException.invalid_parameter_value(message) from None
