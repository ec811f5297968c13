"""What each of the playground's tabs asks of a model, and the answer as the page shows it."""

import shlex
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import numpy as np
from PIL import Image
from pydantic import Field, create_model

from infra.errors import UserError
from infra.images import encode_png
from models.bundle import Fitted
from models.request import SETTINGS, GenerateRequest, settings_of
from tasks.inference.gallery import slug
from tasks.inference.origins import Origin
from tasks.inference.playground import inputs
from tasks.inference.playground.inputs import Margin, Stroke, Upload, data_url
from tasks.inference.playground.model_cache import OpenModel
from tasks.inference.preprocessing import size_in_words

Tab = Literal["draw", "edit", "edges", "upscale", "caption", "rank"]
Text = Annotated[str, Field(max_length=100_000)]

# Images come only as uploads. As a setting, one could name any path on this machine.
_FIELDS: dict[str, Any] = {
    name: (setting.type, setting.default)
    for name, setting in SETTINGS.items()
    if not setting.is_image and name != "batch_size"
}
_Settings: Any = create_model("Settings", **_FIELDS)


class Question(_Settings):
    """What the page sends: the settings of `GenerateRequest`, some with lower limits, and more."""

    model: str
    prompt: Text = ""
    negative_prompt: Text = ""
    n: Annotated[int, Field(ge=1, le=16)] = 1
    best_of: Annotated[int, Field(ge=1, le=256)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**53)] = 0  # JavaScript would round a larger one.
    files: Annotated[list[Upload], Field(max_length=64, default_factory=list)]
    strokes: Annotated[list[Stroke], Field(default_factory=list)]
    """The mask when editing, and the sketch when following edges."""
    margins: tuple[Margin, Margin] = (0, 0)
    """What the page showed as cropped away when editing, as `inputs.mask` takes it."""

    @property
    def file(self) -> Upload:
        if not self.files:
            raise UserError("Add an image first.")
        return self.files[0]


@dataclass(frozen=True)
class Tile:
    """One image on the page."""

    url: str
    label: str
    download: str | None = None
    """The name to save it under, if the model drew it."""


@dataclass
class Answer:
    tiles: list[Tile]
    text: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    """Those that were used, with the model's own guidance filled in."""
    notes: list[str] = field(default_factory=list)
    command: str = ""
    """A command that draws the same in a terminal. It may need a saved image."""


def answer(tab: Tab, model: OpenModel, question: Question) -> Answer:
    """Do what a tab asks, and add the notes on its prompts."""
    found = _HANDLERS[tab](model, question)
    found.notes += model.notes(question.prompt, draws=tab not in ("caption", "rank"))
    found.notes += [f"Negative prompt: {note}" for note in model.notes(question.negative_prompt)]
    return found


def _draw(model: OpenModel, question: Question) -> Answer:
    found = _generate(model, question, [])
    words = ["tessera", "generate", model.uri, "-n", str(question.n)]
    words += [f"{SETTINGS[name].flag}={value}" for name, value in found.settings.items()]
    if question.prompt.startswith("-"):  # It must not be taken for an option.
        words.append("--")
    found.command = shlex.join([*words, question.prompt])
    return found


def _edit(model: OpenModel, question: Question) -> Answer:
    file = question.file
    shown = [_input_tile(model, file)]
    mask = None
    if question.strokes:
        whole = file.upright()
        mask = inputs.mask(question.strokes, whole, question.margins)
        marked = whole.resize(mask.size, Image.Resampling.NEAREST)
        marked.paste("magenta", mask=mask)
        shown.append(_tile(model.bundle.reader.pixels(marked), "Part redrawn"))
    return _generate(model, question, shown, image=file.content, mask=mask)


def _edges(model: OpenModel, question: Question) -> Answer:
    bundle = model.bundle
    if question.strokes:
        settings = _settings(model, question, "generate")
        height, width = bundle.spec.shape_for(settings.get("width"), settings.get("height"))
        edges = inputs.sketch(question.strokes, width, height)
        shown = []
    else:
        edges = bundle.reader.edges(question.file.content)
        shown = [_input_tile(model, question.file)]
    shown.append(_tile(edges * np.uint8(255), "Edges followed"))
    found = _generate(model, question, shown, edges=Fitted(edges))
    if not edges.any():
        found.notes.append("No edges were found in this image. Try one with more contrast.")
    return found


def _upscale(model: OpenModel, question: Question) -> Answer:
    settings = _settings(model, question, "upscale")
    request = GenerateRequest("upscale", question.n, **settings)
    small = model.bundle.reader.pixels(question.file.content, halved=request.mode == "low-level")
    drawn = model.bundle.upscale(small, question.prompt, **request.arguments())
    origin = Origin(model.stored, model.bundle, request)
    tiles = [_tile(small, f"Input, {size_in_words(small.shape)}")]
    for image in drawn:
        url = data_url(origin.png(image, question.prompt, small))
        label = f"Upscaled, {size_in_words((image.height, image.width))}"
        tiles.append(Tile(url, label, _file_name(model, question, image)))
    return Answer(tiles, settings=settings, command=_repeat_command(model, tiles[-1]))


def _caption(model: OpenModel, question: Question) -> Answer:
    shown = [_input_tile(model, question.file)]
    (caption,) = model.bundle.caption(question.file.content)
    return Answer(shown, caption, notes=[] if caption else ["The model wrote nothing."])


def _rank(model: OpenModel, question: Question) -> Answer:
    if len(question.files) < 2:
        raise UserError("Add at least two images to rank.")
    pixels = [model.bundle.reader.pixels(each.content) for each in question.files]
    scores = np.array(model.bundle.rank(question.prompt, pixels), float)
    tiles = []
    best = []
    for place in np.argsort(-scores, kind="stable"):
        name = question.files[place].name
        rank = 1 + sum(scores > scores[place])  # Equal scores share a rank.
        tiles.append(_tile(pixels[place], f"{rank}. {name}, score {scores[place]:.2f}"))
        if rank == 1:
            best.append(name)
    verdict = f"{best[0]} fits best." if len(best) == 1 else f"{' and '.join(best)} tie for best."
    return Answer(tiles, verdict)


_HANDLERS = {
    "draw": _draw,
    "edit": _edit,
    "edges": _edges,
    "upscale": _upscale,
    "caption": _caption,
    "rank": _rank,
}


def _generate(model: OpenModel, question: Question, shown: list[Tile], **images: Any) -> Answer:
    """Draw the question's prompt, and put the results after the tiles that are `shown` first."""
    settings = _settings(model, question, "generate")
    request = GenerateRequest("generate", question.n, **settings, **images)
    drawn = model.bundle.generate(question.prompt, **request.arguments())
    origin = Origin(model.stored, model.bundle, request)
    tiles = []
    for image in drawn:
        url = data_url(origin.png(image, question.prompt))
        score = f", score {image.info['score']:.2f}" if "score" in image.info else ""
        label = f"No. {image.info['index']}{score}"
        tiles.append(Tile(url, label, _file_name(model, question, image)))
    return Answer(shown + tiles, settings=settings, command=_repeat_command(model, tiles[0]))


def _settings(model: OpenModel, question: Question, task: str) -> dict[str, Any]:
    """Pick the settings that a model can use, since the one beside it may be of another family."""
    names = {each.name for each in settings_of(task)} - model.unusable_settings - {"n"}
    asked = question.model_dump(include=names, exclude_unset=True, exclude_none=True)
    return {"seed": question.seed, "guidance": model.bundle.sampling.guidance} | asked


def _tile(pixels: np.ndarray, label: str) -> Tile:
    return Tile(data_url(encode_png(pixels)), label)


def _input_tile(model: OpenModel, file: Upload) -> Tile:
    """Show an upload as the model sees it."""
    pixels = model.bundle.reader.pixels(file.content)
    return _tile(pixels, f"Input, {size_in_words(pixels.shape)}")


def _file_name(model: OpenModel, question: Question, image: Image.Image) -> str:
    """Name a drawn image after what made it."""
    is_base = question.adapter_strength == 0 and model.bundle.spec.lora
    maker = slug(model.name) + ("-base" if is_base else "")
    subject = question.prompt or " ".join(each.name for each in question.files)
    return f"{maker}_{slug(subject.lower())}_seed{question.seed}_{image.info['index']}.png"


def _repeat_command(model: OpenModel, tile: Tile) -> str:
    return shlex.join(["tessera", "repeat", model.uri, str(tile.download)])
