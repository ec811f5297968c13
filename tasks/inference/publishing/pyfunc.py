"""The loader module of a registered model.

It is copied into each one, beside `models/`, `infra/images.py` and `preprocessing.py`, and may
import nothing else of ours. That package's `__init__.py` makes a server ask for the password.
`tessera serve` imports it where it lies, so that both servers take and return the same.
"""

import base64
import contextlib
import difflib
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd
import torch
from mlflow.exceptions import MlflowException
from mlflow.pyfunc import PyFuncModel

if TYPE_CHECKING or __package__ == "tasks.inference.publishing":
    from infra.images import encode_png
    from models.bundle import Bundle
    from models.config import CAVEATS, SamplingConfig
    from models.errors import ModelError
    from models.io import devices, loading
    from models.request import GenerateRequest, settings_of
    from tasks.inference.preprocessing import Reader
else:
    from .infra.images import encode_png
    from .models.bundle import Bundle
    from .models.config import CAVEATS, SamplingConfig
    from .models.errors import ModelError
    from .models.io import devices, loading
    from .models.request import GenerateRequest, settings_of
    from .preprocessing import Reader

MAX_IMAGES = 256
"""The most that one request may have read or drawn."""
MAX_PROMPT_LENGTH = 100_000

OPTIONAL_COLUMNS = ("score", "drawn_caption", "nearest_caption")
"""A reply has one of these only if the `info` of some image in it does."""


def _load_pyfunc(folder: str) -> "WholeModel | VaeAlone":
    """Load the bundle in a folder. MLflow calls this function by its name."""
    refuse_unknown_parameters()
    locate, contents = loading.checked_folder(Path(folder))
    files = loading.ModelFiles(locate)
    if not Path(folder, "transformer.json").exists():
        return VaeAlone(files)
    sampling = SamplingConfig(**contents["sampling"])
    bundle = Bundle.open(files, Reader.of(files.spec), sampling)
    if CAVEATS in contents["files"]:
        bundle.caveats = json.loads(locate(CAVEATS).read_bytes())
    return WholeModel(bundle)


@functools.cache
def refuse_unknown_parameters() -> None:
    """Wrap MLflow's `predict`, once, with a check that applies only to this module's models.

    MLflow drops the parameters that a signature lacks before the model sees them, and has no
    option or hook to refuse them instead. A misspelt one would silently have no effect.
    """
    predict = PyFuncModel.predict

    @functools.wraps(predict)
    def checked(self: PyFuncModel, data: Any, params: Any = None) -> Any:
        if self.loader_module == __name__ and isinstance(params, dict):
            known = [each.name for each in self.metadata.get_params_schema() or ()]
            _check_names(params, known)
        return predict(self, data, params)

    PyFuncModel.predict = checked  # type: ignore[method-assign]


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    """Turn a user's mistake into the exception that MLflow's server answers with status 400."""
    try:
        yield
    except ModelError as error:
        raise MlflowException.invalid_parameter_value(str(error)) from None


@_refusing()
def _check_names(params: dict[str, Any], known: list[str]) -> None:
    for name in params:
        if name not in known:
            near = difflib.get_close_matches(str(name), known, 1)
            hint = f"Did you mean {near[0]}?" if near else f"It takes {', '.join(known) or 'none'}."
            raise ModelError(f"This model has no parameter {name}. {hint}")


class Question(NamedTuple):
    """All that one row asks of a model."""

    request: GenerateRequest
    prompt: str
    file: bytes = b""
    """The image that is to be captioned, ranked or upscaled."""


def ask(bundle: Bundle, question: Question) -> list[Any]:
    """Return the images that answer a question, or its one caption or score."""
    request, prompt, file = question
    if request.task == "caption":
        return bundle.caption(file)
    if request.task == "rank":
        return bundle.rank(prompt, file)
    if request.task == "upscale":
        return bundle.upscale(file, prompt, **request.arguments())
    return bundle.generate(prompt, **request.arguments())


class WholeModel:
    """Answers each row with one row, or with `count` rows if it draws."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle

    @_refusing()
    def predict(self, table: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        params = params or {}
        if table.empty:  # MLflow drops the columns that it does not know.
            raise ModelError("Give at least one row, with a prompt or an input_image.")
        _check_size(len(table) * max(1, params.get("count", 1), params.get("best_of", 0)))
        questions = [_question(row, params) for row in _rows(table)]
        reply = pd.DataFrame(list(self._answer(questions)))
        if reply.notna().all(axis=None):
            return reply
        return reply.astype(object).where(reply.notna(), None)  # NaN is not JSON.

    def _answer(self, questions: Sequence[Question]) -> Iterable[dict[str, Any]]:
        for question in questions:
            for output in ask(self._bundle, question):
                yield reply_row(question, output, encode_png)


def reply_row(question: Question, output: Any, to_png: Callable[[Any], bytes]) -> dict[str, Any]:
    """Lay out one image, caption or score as a row of the reply."""
    request = question.request
    if request.task == "caption":
        return {"caption": output}
    if request.task == "rank":
        return {"prompt": question.prompt, "score": output}
    image = base64.b64encode(to_png(output)).decode()
    optional = {name: output.info[name] for name in OPTIONAL_COLUMNS if name in output.info}
    return {"prompt": question.prompt, "seed": request.seed, "image": image, **optional}


class VaeAlone:
    """Answers each `input_image` with the `image` that its latents give back."""

    def __init__(self, files: loading.ModelFiles) -> None:
        self._device = devices.choose_device("auto")
        self._vae = files.load_autoencoder(self._device)
        self._reader = Reader.of(files.autoencoder_spec)

    @_refusing()
    def predict(self, table: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        _check_size(len(table))
        images = []
        for row in _rows(table):
            pixels = torch.tensor(self._reader.pixels(_image(row)), device=self._device)
            decoded = self._vae.decode(self._vae.encode(pixels[None]))
            images.append(base64.b64encode(encode_png(decoded[0].cpu().numpy())).decode())
        return pd.DataFrame({"image": images})


def _question(row: dict[str, Any], params: dict[str, Any]) -> Question:
    request = _request(row, params)
    if request.task == "caption":
        return Question(request, "", _image(row))
    prompt = row.get("prompt", "") if request.task == "upscale" else _text(row, "prompt")
    if max(len(prompt), len(request.negative_prompt or "")) > MAX_PROMPT_LENGTH:
        raise ModelError(f"A prompt may have at most {MAX_PROMPT_LENGTH:,} characters.")
    if request.task == "upscale":
        return Question(request, prompt, _image(row))
    if request.task == "rank":
        with contextlib.suppress(ModelError):  # A row without a readable image gets no score.
            return Question(request, prompt, _image(row))
    return Question(request, prompt)


def _request(row: dict[str, Any], params: dict[str, Any]) -> GenerateRequest:
    """Gather the settings of the task from a row's columns and the parameters of the whole call."""
    task = params.get("task", "generate")
    settings: dict[str, Any] = {}
    for setting in settings_of(task):
        name = setting.name
        if setting.is_parameter:
            value = params.get(setting.parameter or name, setting.default)
            # In the signature, 0 stands for None. Only for a sampling setting is it a value.
            is_unset = value == 0 and setting.default is None and not hasattr(SamplingConfig, name)
            settings[name] = None if is_unset else value
        if setting.column and row.get(setting.column):
            value = _image(row, setting.column) if setting.is_image else row[setting.column]
            # A column of whole numbers becomes one of floats if it has a gap.
            settings[name] = int(value) if isinstance(value, float) else value
    return GenerateRequest(task, **settings)


def _check_size(num_images: int) -> None:
    if num_images > MAX_IMAGES:
        raise ModelError(f"A request may ask for at most {MAX_IMAGES} images, not {num_images}.")


def _rows(table: pd.DataFrame) -> Iterator[dict[Any, Any]]:
    """Yield each row, without the columns in which it has a gap."""
    for row in table.to_dict("records"):
        yield {name: value for name, value in row.items() if pd.isna(value) is not True}


def _text(row: dict[str, Any], column: str) -> str:
    if not isinstance(row.get(column), str):
        raise ModelError(f"For this task, every row needs text in the column {column}.")
    return row[column]


def _image(row: dict[str, Any], column: str = "input_image") -> bytes:
    return file_from_base64(_text(row, column), column)


def file_from_base64(text: str, name: str) -> bytes:
    """Decode an image's file. It never stays text, which a bundle would take for a path."""
    encoded = text.rpartition(";base64,")[2]  # It may be a data URL.
    try:
        return base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        raise ModelError(f"{name} must be the content of an image file, in base64.") from None
