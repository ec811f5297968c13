"""The settings of a request to a model, declared and checked in one place.

The commands' options, the playground's fields and a served model's columns and parameters are all
made from `SETTINGS`. To add a setting, give `GenerateRequest` a field, act on it in `Bundle`, and
add it to the signature of the flow `flows.batch.batch`.

This module imports nothing slow, since `tessera --help` needs it.
"""
# ruff: noqa: RUF009 (`_setting` returns a dataclass field, and not a shared default.)

from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple, get_args

from .errors import ModelError

BATCH_SIZE = 32
MAX_IMAGES_PER_QUERY = 100_000
MAX_PIXELS_PER_CALL = 2**31
"""A call returns all of its images at once, and Pillow needs 8 GiB for this many pixels."""
Task = Literal["generate", "caption", "rank", "upscale"]
"""The methods of `Bundle` that answer a request."""
UpscaleMode = Literal["double", "low-level"]


class Setting(NamedTuple):
    """A field of `GenerateRequest`, with all that a command or a server needs to offer it."""

    name: str
    type: Any
    default: Any
    help: str
    tasks: tuple[Task, ...] = ("generate", "upscale")
    is_image: bool = False
    column: str | None = None
    """The column that gives it to a served model, if each row may have its own."""
    parameter: str | None = None
    """The name of a served model's parameter for it, if that differs from its own. A setting with
    a column has no parameter unless one is named, and then a row's own value wins."""

    @property
    def is_parameter(self) -> bool:
        return bool(self.parameter or not self.column)

    @property
    def flag(self) -> str:
        """Its option on the command line."""
        return f"-{self.name}" if len(self.name) == 1 else f"--{self.name.replace('_', '-')}"


def _setting(default: Any, help: str, **details: Any) -> Any:
    """Declare a field of the request. `details` are the optional fields of its `Setting`."""
    return field(default=default, metadata={"help": help, **details})


def _image(help: str, column: str) -> Any:
    return _setting(None, help, tasks=("generate",), is_image=True, column=column)


def _side(name: str, help: str) -> Any:
    return _setting(None, help, tasks=("generate",), column=name, parameter=name)


@dataclass(frozen=True)
class GenerateRequest:
    """What is asked of a model for each prompt or image. None leaves a setting to the model.

    An image is anything that `Bundle` reads as one. The commands give its path or URL.
    """

    task: Task = "generate"
    n: int = _setting(1, "Images for each query.", parameter="count")
    seed: int = _setting(0, "Another seed gives other images.", column="seed")
    width: int | None = _side("width", "In pixels. By default, as in --image or in training.")
    height: int | None = _side("height", "In pixels, with the same default.")
    best_of: int | None = _setting(
        None, "Draw this many, and keep the -n that score highest.", tasks=("generate",)
    )
    negative_prompt: str | None = _setting(
        None, "Steer away from this.", tasks=("generate",), column="negative_prompt"
    )
    edges: Any = _image("Follow this image's edges, or this drawing.", "input_image")
    image: Any = _image("Start from this image.", "init_image")
    mask: Any = _image("Change --image only where this is white.", "mask_image")
    strength: float | None = _setting(
        None,
        "How much noise hides --image, up to 1. By default 0.6, or 1 with --mask.",
        tasks=("generate",),
    )
    mode: UpscaleMode = _setting(
        "double", "To twice the model's size, or from half of it to its size.", tasks=("upscale",)
    )
    # These seven replace the model's own `SamplingConfig`, which checks them.
    guidance: float | None = _setting(None, "1 is none; more is stricter.")
    temperature: float | None = _setting(None, "Below 1 is less varied.")
    top_k: int | None = _setting(None, "Draw among this many tokens.")
    top_p: float | None = _setting(None, "Draw among this much probability.")
    steps: int | None = _setting(None, "A flow model's steps from noise to an image.")
    adapter_strength: float | None = _setting(None, "Of a pipeline's LoRA. 0 is its base.")
    extrapolate: float | None = _setting(None, "Share of a pipeline's steps to spare, such as 0.6.")
    batch_size: int = _setting(BATCH_SIZE, "Images taken at once.", tasks=get_args(Task))

    def __post_init__(self) -> None:
        """Refuse whatever no model could do, so that none has to be loaded first."""
        if self.task not in get_args(Task):
            raise ModelError(f"The task is one of {', '.join(get_args(Task))}, not {self.task!r}.")
        for name in self.changes():
            tasks = SETTINGS[name].tasks
            if len(tasks) == 1 and self.task not in tasks:
                raise ModelError(f"{name} is for {tasks[0]} alone. Leave it out.")
        check_count("n", self.n)
        if self.best_of is not None:
            check_count("best_of", self.best_of)
            if self.best_of < self.n:
                raise ModelError(
                    f"Cannot keep {self.n} images out of {self.best_of}. Raise best_of."
                )
        for name, side in {"width": self.width, "height": self.height}.items():
            if side is not None and side < 1:
                raise ModelError(f"{name} must be at least 1, not {side}.")
        if self.image is None and (self.mask is not None or self.strength is not None):
            raise ModelError("A mask or a strength needs an image to start from.")
        if self.strength is not None and not 0 < self.strength <= 1:
            raise ModelError(f"strength must be above 0 and at most 1, not {self.strength}.")
        if self.mode not in get_args(UpscaleMode):
            raise ModelError(f"The mode is double or low-level, not {self.mode!r}.")
        if self.batch_size < 1:
            raise ModelError(f"batch_size must be at least 1, not {self.batch_size}.")

    @property
    def num_drawn(self) -> int:
        """The number of images that are drawn for each prompt, of which `n` are kept."""
        return self.best_of or self.n

    def changes(self) -> dict[str, Any]:
        """Return the settings that differ from their defaults."""
        changed = {}
        for name, setting in SETTINGS.items():
            value = getattr(self, name)
            # An image may be an array, which `!=` would compare pixel by pixel.
            if value is not None and (setting.is_image or value != setting.default):
                changed[name] = value
        return changed

    def images(self) -> dict[str, Any]:
        """Return the images that it gives, by the names of their settings."""
        return {name: value for name, value in self.changes().items() if SETTINGS[name].is_image}

    def arguments(self) -> dict[str, Any]:
        """Return the keyword arguments for the method of `Bundle` that does its task."""
        return {each.name: getattr(self, each.name) for each in settings_of(self.task)}


SETTINGS = {
    each.name: Setting(each.name, each.type, each.default, **each.metadata)
    for each in fields(GenerateRequest)
    if each.metadata
}


def settings_of(task: str) -> list[Setting]:
    """Return the settings that a task has a use for."""
    return [each for each in SETTINGS.values() if task in each.tasks]


def check_count(name: str, count: int) -> None:
    """Raise unless one query may ask for this many images. `name` is that of the setting."""
    if count < 1:
        raise ModelError(f"{name} must be at least 1, not {count:,}.")
    if count > MAX_IMAGES_PER_QUERY:
        raise ModelError(
            f"{name} may be at most {MAX_IMAGES_PER_QUERY:,}, not {count:,}. For more images, ask "
            "again with another seed."
        )


def check_total(num_images: int, height: int, width: int) -> None:
    """Raise unless one call may return this many images of this size."""
    max_images = MAX_PIXELS_PER_CALL // (height * width)
    if num_images > max_images:
        raise ModelError(
            f"At most {max_images:,} images of {width} by {height} px can be held in memory at "
            f"once, not {num_images:,}. Ask for fewer at a time."
        )
