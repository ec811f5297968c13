"""What a bundle holds, apart from its weights. Only this module reads or writes descriptions.

A bundle describes its autoencoder in `vae.json` and its generator in `transformer.json`. No torch
is needed here, so settings can be checked before any work.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from .autoencoders import KINDS, AutoencoderKind
from .config import VaeConfig
from .errors import ModelError
from .examples import Example, Shape
from .family import ModelFamily
from .generators import families, family_named
from .io import pins
from .io.migrations import BUNDLE_FORMAT, stated, upgrade
from .latents import LatentSpec
from .tasks import TASKS

_MAX_SIDE = 4096

Read = Callable[[str], bytes]
"""Gives the content of a file, by its name in a bundle."""
Reference = dict[str, Any]
"""The fields of a `HubRef`, with the published model's config, licence and use."""


@dataclass(frozen=True)
class AutoencoderSpec:
    config: VaeConfig
    image: Mapping[str, Any]
    """The fields of the `ImagePolicy` by which its inputs are prepared."""
    base: Reference | None = None
    """The published model whose weights it has, if it has none of its own."""

    @classmethod
    def read(cls, read: Read) -> "AutoencoderSpec":
        description = pins.joined("vae", read)
        return cls(VaeConfig(**description["model"]), description["image"], description.get("base"))

    def files(self) -> dict[str, dict[str, Any]]:
        """Return the JSON of each file that describes it. Stored tokens are keyed by its hash."""
        description: dict[str, Any] = {"model": stated(self.config), "image": dict(self.image)}
        if self.base:
            description |= {"base": self.base, "weights": "base"}
        return pins.split("vae", description)

    @functools.cached_property
    def kind(self) -> AutoencoderKind:
        return autoencoder_kind(self.config.type)

    @functools.cached_property
    def latents(self) -> LatentSpec:
        return self.kind.latents(self.config, self.image["channels"])

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """The height, the width and the channels of its images. With buckets, of the square."""
        height = self.image["size"]
        return height, self.image.get("width") or height, self.image["channels"]

    @functools.cached_property
    def grid(self) -> Shape:
        """The rows and the columns of the latents of an image of `image_shape`."""
        return self.grid_at(self.image_shape[:2])

    @property
    def bytes_per_image(self) -> int:
        """The room that one image's stored latents take."""
        values_per_cell = 1 if self.latents.num_codes else self.latents.channels
        return math.prod(self.grid) * values_per_cell * self.latents.dtype.itemsize

    def grid_at(self, shape: Sequence[int]) -> Shape:
        """Return the rows and the columns of the latents of [height, width, ...] pixels."""
        return shape[0] // self.latents.reduction, shape[1] // self.latents.reduction

    def check(self, buckets: Sequence[Shape] = ()) -> None:
        """Raise unless it can encode its images, which may have the shapes of any `buckets`."""
        step = self.latents.reduction
        height, width, _ = self.image_shape
        for setting, side in {"image_size": height, "image_width": width}.items():
            if side % step:
                raise ModelError(
                    f"data.{setting} is {side}, but the VAE reduces images {step} times each "
                    f"way. Use a multiple of {step}, such as {side + -side % step}."
                )
        for height, width in buckets:
            if height % step or width % step:
                raise ModelError(
                    f"One of the buckets is {width} by {height} px, but the VAE reduces images "
                    f"{step} times each way. Set data.bucket_multiple={step}."
                )
        if self.latents.num_codes > 2**32:
            raise ModelError(
                f"vae.model.levels give {self.latents.num_codes:,} codes, and at most {2**32:,} "
                "can be stored. Use fewer or lower levels."
            )


@dataclass(frozen=True)
class ModelSpec:
    """A whole model. A family builds its generator from this alone."""

    autoencoder: AutoencoderSpec
    config: Any
    """The settings of its family, in that family's own subclass of `GeneratorConfig`."""
    text_size: int
    """How many ids its text tokenizer has."""
    max_text_tokens: int
    longest_caption: int
    """The most tokens that a training caption had. Compiled programs pad prompts to this."""
    tasks: tuple[str, ...] = ("text_to_image",)
    text_encoder: Reference | None = None
    """The frozen encoder through which it reads prompts."""
    base: Reference | None = None
    """The published model whose architecture it has."""
    has_base_weights: bool = False
    """Whether it reads its weights from `base`, and stores at most adapters."""
    lora: Mapping[str, Any] | None = None
    """The `rank` and the `alpha` of its adapters, and their `layers` unless those are the usual."""
    buckets: tuple[Shape, ...] = ()
    """The shapes that it has learned, the commonest first, if it or a parent had buckets."""
    trigger: str | None = None
    """The words that call up the subject that it was tuned on."""

    @classmethod
    def read(cls, read: Read) -> "ModelSpec":
        return cls.from_json(pins.joined("transformer", read), AutoencoderSpec.read(read))

    @classmethod
    def from_json(cls, description: Mapping[str, Any], autoencoder: AutoencoderSpec) -> "ModelSpec":
        values = upgrade(description)
        config = values.pop("model")
        del values["format"]
        values["tasks"] = tuple(values["tasks"])
        values["buckets"] = tuple(map(tuple, values.get("buckets", ())))
        return cls(autoencoder, family_named(config["type"]).config_class(**config), **values)

    def as_json(self) -> dict[str, Any]:
        """Describe the generator. The autoencoder has its own files."""
        values = {name: value for name, value in asdict(self).items() if value not in (None, ())}
        del values["autoencoder"]
        values["model"] = values.pop("config")
        return values | {"format": BUNDLE_FORMAT}

    def files(self) -> dict[str, dict[str, Any]]:
        """Return the JSON of each file that describes the generator."""
        return pins.split("transformer", self.as_json())

    @property
    def family(self) -> ModelFamily:
        return family_named(self.config.type)

    @property
    def latents(self) -> LatentSpec:
        return self.autoencoder.latents

    @property
    def shapes(self) -> tuple[Shape, ...]:
        """The heights and the widths that it can draw. The first is its default."""
        return self.buckets or (self.autoencoder.image_shape[:2],)

    @property
    def grid(self) -> Shape:
        """The grid that its tables are laid out for. With buckets, that of the square."""
        return self.autoencoder.grid

    @property
    def num_cells(self) -> int:
        return math.prod(self.grid)

    @property
    def grids(self) -> list[Shape]:
        """The rows and the columns of the latents of each of its `shapes`."""
        return [self.autoencoder.grid_at(shape) for shape in self.shapes]

    def grid_of(self, example: Example) -> Shape:
        """Return the rows and the columns of an example's latents, or of those it asks for."""
        if example.latents is not None:
            return example.latents.shape[0], example.latents.shape[1]
        return example.grid or self.grids[0]

    def shape_for(self, width: int | None, height: int | None) -> Shape:
        """Return its commonest shape with the sides that are given, or say which is nearest."""

        def distance(shape: Shape) -> float:
            sides = zip(shape, (height, width), strict=True)
            return sum(math.log(own / wanted) ** 2 for own, wanted in sides if wanted)

        nearest = min(self.shapes, key=distance)
        if not distance(nearest):
            return nearest
        if step := self.family.size_multiple:
            return _checked_size(height or self.shapes[0][0], width or self.shapes[0][1], step)
        asked = f"{width} by {height} px"
        if not (width and height):
            asked = f"a width of {width} px" if width else f"a height of {height} px"
        others = ", ".join(f"{w} by {h}" for h, w in sorted(self.shapes) if (h, w) != nearest)
        rest = f"It also draws {others}."
        if not others:
            rest = "For more shapes, train on images of those with data.fit=bucket."
        raise ModelError(
            f"This model cannot draw {asked}. The nearest size that it can draw is {nearest[1]} "
            f"by {nearest[0]} (width by height). {rest}"
        )

    @property
    def references(self) -> list[Reference]:
        """The published models that it builds on."""
        return [each for each in (self.autoencoder.base, self.base, self.text_encoder) if each]

    @property
    def condition_channels(self) -> int:
        """The channels of a condition, or 0 if none of its tasks has one."""
        is_conditioned = any(TASKS[task].condition for task in self.tasks)
        return self.autoencoder.image_shape[2] + 1 if is_conditioned else 0

    def stack_conditions(self, examples: Sequence[Example]) -> np.ndarray:
        """Stack a batch's conditions. An example without one gets zeros, which mean nothing."""
        sides = [side * self.latents.reduction for side in self.grid_of(examples[0])]
        nothing = np.zeros((*sides, self.condition_channels), np.int8)
        return np.stack([nothing if e.condition is None else e.condition for e in examples])

    @property
    def text_width(self) -> int:
        """The width of its text encoder's states, or 0 if it reads ids."""
        return self.text_encoder["shape"][1] if self.text_encoder else 0

    def text_slots(self, num_ids: int) -> int:
        """Return the most places in a sequence that a text of so many ids can take."""
        return max(num_ids, self.text_encoder["shape"][0] if self.text_encoder else 0)

    def check(self) -> None:
        """Raise unless the generator can learn its tasks from the autoencoder's latents."""
        self.autoencoder.check(self.buckets)
        family = self.family
        for task in self.tasks:
            if task not in family.tasks:
                raise ModelError(
                    f"A {family.noun} cannot learn to {TASKS[task].verb}. Set dalle.tasks.{task}=0."
                )
        height, width, _ = self.autoencoder.image_shape
        if "super_resolution" in self.tasks and (height % 2 or width % 2):
            raise ModelError(
                f"dalle.tasks.super_resolution halves images, and {width} by {height} pixels "
                "cannot be halved. Make data.image_size even."
            )
        if self.text_encoder and "family" not in self.text_encoder:
            family.check_text_encoder()
        family.check(self)


def _checked_size(height: int, width: int, step: int) -> Shape:
    """Return a size whose sides are multiples of `step`, or refuse it with the nearest such."""
    rows, columns = (min(max(1, round(side / step)) * step, _MAX_SIDE) for side in (height, width))
    if (rows, columns) != (height, width):
        raise ModelError(
            f"This model cannot draw {width} by {height} px. The nearest size that it can draw is "
            f"{columns} by {rows}, since its sides are multiples of {step} up to {_MAX_SIDE:,}."
        )
    return height, width


def autoencoder_kind(name: str) -> AutoencoderKind:
    """Find the kind that `vae.model.type` names. A family may bring kinds of its own."""
    if name in KINDS:
        return KINDS[name]
    kinds = dict(KINDS)
    for family in families():
        kinds |= family.autoencoders
    if name not in kinds:
        # Published kinds are named by `vae.reuse`, and not by this setting.
        offered = ", ".join(sorted(each for each in kinds if not each.startswith("published")))
        raise ModelError(f"vae.model.type should be one of {offered}, not {name!r}")
    return kinds[name]
