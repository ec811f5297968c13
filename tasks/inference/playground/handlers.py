"""What each of the playground's tabs asks of a model, and the answer as the page shows it."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import numpy as np
from PIL import Image
from pydantic import BaseModel, Field

from infra.errors import UserError
from infra.images import encode_png
from tasks.inference.gallery import png_with_origin, slug
from tasks.inference.playground import inputs
from tasks.inference.playground.inputs import Stroke, Upload, data_url
from tasks.inference.playground.model_cache import OpenModel

Tab = Literal["draw", "edit", "edges", "upscale", "caption", "rank"]
Text = Annotated[str, Field(max_length=100_000)]


class Question(BaseModel):
    """A setting that is None is left to the model."""

    model: str
    prompt: Text = ""
    negative_prompt: Text = ""
    n: Annotated[int, Field(ge=1, le=16)] = 1
    best_of: Annotated[int, Field(ge=1, le=256)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**53)] = 0
    guidance: float | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    steps: Annotated[int, Field(ge=1, le=1000)] | None = None
    strength: float | None = None
    mode: Literal["double", "low-level"] = "double"
    files: Annotated[list[Upload], Field(max_length=64)] = []
    strokes: list[Stroke] = []
    """The mask when editing, and the sketch when following edges."""

    @property
    def file(self) -> Upload:
        if not self.files:
            raise UserError("Add an image first.")
        return self.files[0]


@dataclass(frozen=True)
class Tile:
    url: str
    label: str
    download: str | None = None
    """The name to save it under, if the model drew it."""


@dataclass
class Answer:
    tiles: list[Tile]
    text: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    """Those that were used, with the model's own filled in."""
    notes: list[str] = field(default_factory=list)
    command: str = ""
    """Draws the same in a terminal."""


def answer(tab: Tab, model: OpenModel, question: Question) -> Answer:
    found = _TABS[tab](model, question)
    found.notes += model.notes(question.prompt, draws=tab not in ("caption", "rank"))
    found.notes += [f"Negative prompt: {n}" for n in model.notes(question.negative_prompt)]
    return found


def _draw(model: OpenModel, question: Question) -> Answer:
    found = _generate(model, question, [], {"best_of": question.best_of})
    words = ["tessera", "generate", model.uri, "-n", question.n]
    words += [f"--{name.replace('_', '-')}={value}" for name, value in found.settings.items()]
    words += ["--"] * question.prompt.startswith("-") + [question.prompt]
    found.command = shlex.join(map(str, words))
    return found


def _edit(model: OpenModel, question: Question) -> Answer:
    file = question.file
    mask = None
    shown = [_as_seen(model, file)]
    if question.strokes:
        mask = inputs.mask(question.strokes, file)
        whole = file.upright().resize(mask.size, Image.Resampling.NEAREST)
        marked = Image.composite(Image.new("RGB", mask.size, "magenta"), whole, mask)
        shown.append(_tile(model.reader.pixels(marked), "Part redrawn"))
    strength = question.strength if model.bundle.denoises else None
    return _generate(model, question, shown, {"strength": strength}, image=file.content, mask=mask)


def _edges(model: OpenModel, question: Question) -> Answer:
    source: Image.Image | bytes
    if question.strokes:
        source = inputs.sketch(question.strokes, model.bundle.size)
        shown = []
    else:
        source = question.file.content
        shown = [_as_seen(model, question.file)]
    edges = model.reader.edges(source)
    shown.append(_tile(edges * np.uint8(255), "Edges followed"))
    found = _generate(model, question, shown, {"best_of": question.best_of}, edges=source)
    if not edges.any():
        found.notes.append("No edges were found in this image. Try one with more contrast.")
    return found


def _upscale(model: OpenModel, question: Question) -> Answer:
    file = question.file
    size = model.bundle.size
    side = size if question.mode == "double" else size // 2
    settings = _settings(model, question, {"mode": question.mode})
    before = _as_seen(model, file, side)
    drawn = model.bundle.upscale(file.content, question.prompt, question.n, **settings)
    label = f"Upscaled, {2 * side} px"
    tiles = [_result(model, question, settings, each, label) for each in drawn]
    return Answer([before, *tiles], settings=settings)


def _caption(model: OpenModel, question: Question) -> Answer:
    seen = _as_seen(model, question.file)
    (caption,) = model.bundle.caption(question.file.content)
    return Answer([seen], caption, notes=[] if caption else ["The model wrote nothing."])


def _rank(model: OpenModel, question: Question) -> Answer:
    files = question.files
    if len(files) < 2:
        raise UserError("Add at least two images to rank.")
    pixels = [model.reader.pixels(each.content) for each in files]
    scores = np.array(model.bundle.rank(question.prompt, pixels), float)
    tiles = [
        _tile(pixels[k], f"{1 + sum(scores > scores[k])}. {files[k].name}, score {scores[k]:.2f}")
        for k in np.argsort(-scores, kind="stable")
    ]
    best = [each.name for each, score in zip(files, scores, strict=True) if score == scores.max()]
    verdict = f"{best[0]} fits best." if len(best) == 1 else f"{' and '.join(best)} tie for best."
    return Answer(tiles, verdict)


_TABS: dict[Tab, Callable[[OpenModel, Question], Answer]] = {
    "draw": _draw,
    "edit": _edit,
    "edges": _edges,
    "upscale": _upscale,
    "caption": _caption,
    "rank": _rank,
}


def _generate(
    model: OpenModel, question: Question, shown: Sequence[Tile], own: dict[str, Any], **given: Any
) -> Answer:
    """`own` are the tab's settings, and `given` its images."""
    own = own | {"negative_prompt": question.negative_prompt or None}
    settings = _settings(model, question, own)
    drawn = model.bundle.generate(question.prompt, question.n, **settings, **given)
    tiles = [_result(model, question, settings, each) for each in drawn]
    return Answer([*shown, *tiles], settings=settings)


def _settings(model: OpenModel, question: Question, own: dict[str, Any]) -> dict[str, Any]:
    """Two families of model may stand side by side, and each takes only what it knows."""
    names = set(model.bundle.spec.family.sampling_settings)
    settings = {"seed": question.seed, "guidance": model.sampling["guidance"]}
    asked = question.model_dump(include=names) | own
    return settings | {name: value for name, value in asked.items() if value is not None}


def _as_seen(model: OpenModel, file: Upload, side: int | None = None) -> Tile:
    side = side or model.bundle.size
    return _tile(model.reader.pixels(file.content, side < model.bundle.size), f"Input, {side} px")


def _tile(pixels: np.ndarray, label: str) -> Tile:
    return Tile(data_url(encode_png(pixels)), label)


def _result(
    model: OpenModel,
    question: Question,
    settings: dict[str, Any],
    image: Image.Image,
    label: str = "",
) -> Tile:
    """Its file says what made it, in its name and in the way that `models lineage` reads."""
    index = image.info["index"]
    names = [each.name for each in question.files]
    origin = {"model": model.uri, "prompt": question.prompt, **settings}
    origin |= {str(name): value for name, value in image.info.items()}
    origin |= {"inputs": names} if names else {}
    subject = slug((question.prompt or " ".join(names)).lower())
    name = f"{slug(model.name)}_{subject}_seed{question.seed}_{index}.png"
    score = f", score {image.info['score']:.2f}" if "score" in image.info else ""
    return Tile(data_url(png_with_origin(image, origin)), label or f"No. {index}{score}", name)
