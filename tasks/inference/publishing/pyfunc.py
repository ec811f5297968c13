"""The loader module of a registered model.

It is copied into each one, beside `models/`, `infra/images.py` and `preprocessing.py`, and may
import nothing else of ours. That package's `__init__.py` makes a server ask for the password.
"""

import base64
import contextlib
import difflib
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from mlflow.exceptions import MlflowException
from mlflow.pyfunc import PyFuncModel

if TYPE_CHECKING:  # It runs only as a copy, beside copies of these.
    from infra.images import encode_png
    from models.bundle import Bundle
    from models.config import CAVEATS, SamplingConfig
    from models.errors import ModelError
    from models.io import loading
    from tasks.inference.preprocessing import Reader
else:
    from .infra.images import encode_png
    from .models.bundle import Bundle
    from .models.config import CAVEATS, SamplingConfig
    from .models.errors import ModelError
    from .models.io import loading
    from .preprocessing import Reader

MAX_IMAGES = 256
"""Read or drawn in one request."""
MAX_PROMPT_LENGTH = 100_000

_COLUMNS = {
    "generate": ["prompt", "seed", "image"],
    "upscale": ["prompt", "seed", "image"],
    "caption": ["caption"],
    "rank": ["prompt", "score"],
}
_NOTES = ("score", "drawn_caption", "nearest_caption")
_IMAGES = {"edges": "input_image", "image": "init_image", "mask": "mask_image"}
"""The column for each image that `Bundle.generate` takes."""


def _load_pyfunc(folder: str) -> "WholeModel | VaeAlone":
    _refuse_unknown_parameters()
    whole = Path(folder, "transformer.json").exists()
    return WholeModel(Path(folder)) if whole else VaeAlone(Path(folder))


@functools.cache
def _refuse_unknown_parameters() -> None:
    """Wrap MLflow's `predict`, once, with a check that applies only to this module's models.

    MLflow drops the parameters that a signature lacks before the model sees them, and has no
    option or hook to refuse them instead. A misspelt one would silently have no effect.
    """
    predict = PyFuncModel.predict

    @functools.wraps(predict)
    def checked(self: PyFuncModel, data: Any, params: Any = None) -> Any:
        if self.loader_module == __name__ and isinstance(params, dict):
            with _refusing():
                _check_names(
                    params, [each.name for each in self.metadata.get_params_schema() or ()]
                )
        return predict(self, data, params)

    PyFuncModel.predict = checked  # type: ignore[method-assign]


def _check_names(params: dict[str, Any], known: list[str]) -> None:
    if unknown := [str(name) for name in params if name not in known]:
        near = difflib.get_close_matches(unknown[0], known, 1)
        hint = f"Did you mean {near[0]}?" if near else f"It takes {', '.join(known) or 'none'}."
        raise ModelError(f"This model has no parameter {unknown[0]}. {hint}")


class WholeModel:
    """Answers each row with one row, or with `count` rows if it draws."""

    def __init__(self, folder: Path) -> None:
        locate, contents = loading.checked_folder(folder)
        sampling = SamplingConfig(**contents["sampling"])
        files = loading.ModelFiles(locate)
        self._bundle = Bundle.open(files, Reader.of(files.autoencoder_spec), sampling)
        if CAVEATS in contents["files"]:
            self._bundle.caveats = json.loads(locate(CAVEATS).read_bytes())

    def predict(self, table: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        options = dict(params or {})
        task = options.pop("task", "generate")
        count = options.pop("count", 1)
        best_of = options.pop("best_of", 0)
        mode = options.pop("mode", "double")
        strength = options.pop("strength", 0)  # A signature has no way to say None.
        with _refusing():
            if task not in _COLUMNS:
                raise ModelError(f"The task is one of {', '.join(_COLUMNS)}, not {task!r}.")
            if table.empty:  # MLflow drops the columns that it does not know.
                raise ModelError("Give at least one row, with a prompt or an input_image.")
            _check_size(len(table) * max(1, count, best_of))
            drawing = {"best_of": best_of or None, "strength": strength or None}
            options |= {"mode": mode} if task == "upscale" else drawing
            rows = [
                prediction
                for row in table.to_dict("records")
                for prediction in self._answer(task, _given(row), count, options)
            ]
        # These are there only if some image has them.
        extras = [name for name in _NOTES if any(name in row for row in rows)]
        predictions = pd.DataFrame(rows, columns=list(dict.fromkeys(_COLUMNS[task] + extras)))
        if predictions.notna().all(axis=None):
            return predictions
        return predictions.astype(object).where(predictions.notna(), None)  # NaN is not JSON.

    def _answer(
        self, task: str, row: dict[str, Any], count: int, options: dict[str, Any]
    ) -> list[dict[str, Any]]:
        bundle = self._bundle
        seed = int(row.get("seed", 0))
        if task == "caption":
            return [{"caption": bundle.caption(_image(row))[0]}]
        prompt = row.get("prompt", "") if task == "upscale" else _needed(row, "prompt")
        negative = row.get("negative_prompt", "")
        if max(len(prompt), len(negative)) > MAX_PROMPT_LENGTH:
            raise ModelError(f"A prompt may have at most {MAX_PROMPT_LENGTH:,} characters.")
        if task == "rank":
            image = b""  # Which cannot be read, and so has no score.
            with contextlib.suppress(ModelError):
                image = _image(row)
            return [{"prompt": prompt, "score": bundle.rank(prompt, image)[0]}]
        if task == "upscale":
            images = bundle.upscale(_image(row), prompt, count, seed=seed, **options)
        else:
            given = {name: _image(row, each) for name, each in _IMAGES.items() if row.get(each)}
            options = options | given | {"negative_prompt": negative}
            images = bundle.generate(prompt, count, seed=seed, **options)
        common = {"prompt": prompt, "seed": seed}
        return [dict(common, image=_to_text(each), **each.info) for each in images]


class VaeAlone:
    """Answers each `input_image` with the `image` that its codes give back."""

    def __init__(self, folder: Path) -> None:
        locate, _ = loading.checked_folder(folder)
        self._device = loading.choose_device("auto")
        self._vae = loading.ModelFiles(locate).load_autoencoder(self._device)
        self._reader = Reader.of(self._vae.spec)

    def predict(self, table: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        images = []
        with _refusing():
            _check_size(len(table))
            for row in table.to_dict("records"):
                pixels = self._reader.pixels(_image(_given(row)))
                codes = self._vae.encode(torch.tensor(pixels, device=self._device)[None])
                images.append(_to_text(self._vae.decode(codes)[0].cpu().numpy()))
        return pd.DataFrame({"image": images})


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    """MLflow's server answers this kind of exception with status 400."""
    try:
        yield
    except ModelError as error:
        raise MlflowException.invalid_parameter_value(str(error)) from None


def _check_size(num_images: int) -> None:
    if num_images > MAX_IMAGES:
        raise ModelError(f"A request may ask for at most {MAX_IMAGES} images, not {num_images}.")


def _given(row: dict[Any, Any]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if pd.isna(value) is not True}


def _needed(row: dict[str, Any], column: str) -> str:
    if not isinstance(row.get(column), str):
        raise ModelError(f"For this task, every row needs text in the column {column}.")
    return row[column]


def _image(row: dict[str, Any], column: str = "input_image") -> bytes:
    """Always bytes: a bundle would take text for a path."""
    text = _needed(row, column)
    try:
        return base64.b64decode("".join(text.rpartition(";base64,")[2].split()), validate=True)
    except ValueError:
        raise ModelError(f"{column} must be the content of an image file, in base64.") from None


def _to_text(image: Any) -> str:
    return base64.b64encode(encode_png(image)).decode()
