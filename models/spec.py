"""What a bundle holds, apart from its weights. Only this module reads or writes descriptions.

A bundle describes its autoencoder in `vae.json` and its generator in `transformer.json`. No torch
is needed here, so settings can be checked before any work.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from .autoencoders import KINDS, AutoencoderKind
from .config import VaeConfig
from .errors import ModelError
from .family import ModelFamily
from .generators import families, family_named
from .io import pins
from .io.migrations import BUNDLE_FORMAT, stated, upgrade
from .latents import LatentSpec
from .tasks import TASKS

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
        """The height, the width and the channels of its images."""
        height = self.image["size"]
        return height, self.image.get("width") or height, self.image["channels"]

    @functools.cached_property
    def grid(self) -> tuple[int, int]:
        """The rows and the columns of an image's latents."""
        height, width, _ = self.image_shape
        return height // self.latents.reduction, width // self.latents.reduction

    def check(self) -> None:
        """Raise unless it can encode its images."""
        step = self.latents.reduction
        height, width, _ = self.image_shape
        for setting, side in {"image_size": height, "image_width": width}.items():
            if side % step:
                raise ModelError(
                    f"data.{setting} is {side}, but the VAE makes a token of every {step} pixels "
                    f"each way. Use a multiple of {step}, such as {side + -side % step}."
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
    """The `rank` and the `alpha` of its adapters."""

    @classmethod
    def read(cls, read: Read) -> "ModelSpec":
        return cls.from_json(pins.joined("transformer", read), AutoencoderSpec.read(read))

    @classmethod
    def from_json(cls, description: Mapping[str, Any], autoencoder: AutoencoderSpec) -> "ModelSpec":
        values = upgrade(description)
        config = values.pop("model")
        del values["format"]
        values["tasks"] = tuple(values["tasks"])
        return cls(autoencoder, family_named(config["type"]).config_class(**config), **values)

    def as_json(self) -> dict[str, Any]:
        """Describe the generator. The autoencoder has its own files."""
        values = {name: value for name, value in asdict(self).items() if value is not None}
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
    def grid(self) -> tuple[int, int]:
        return self.autoencoder.grid

    @property
    def num_cells(self) -> int:
        return math.prod(self.grid)

    @property
    def references(self) -> list[Reference]:
        """The published models that it builds on."""
        return [each for each in (self.autoencoder.base, self.base, self.text_encoder) if each]

    @property
    def condition_shape(self) -> tuple[int, ...]:
        """[height, width, channels] of a condition, or nothing if none of its tasks has one."""
        height, width, channels = self.autoencoder.image_shape
        is_conditioned = any(TASKS[task].condition for task in self.tasks)
        return (height, width, channels + 1) if is_conditioned else ()

    @property
    def text_width(self) -> int:
        """The width of its text encoder's states, or 0 if it reads ids."""
        return self.text_encoder["shape"][1] if self.text_encoder else 0

    def text_slots(self, num_ids: int) -> int:
        """Return the most places in a sequence that a text of so many ids can take."""
        return max(num_ids, self.text_encoder["shape"][0] if self.text_encoder else 0)

    def check(self) -> None:
        """Raise unless the generator can learn its tasks from the autoencoder's latents."""
        self.autoencoder.check()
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
        if self.text_encoder:
            family.check_text_encoder()
        family.check(self)


def autoencoder_kind(name: str) -> AutoencoderKind:
    """Find the kind that `vae.model.type` names. A family may bring kinds of its own."""
    if name in KINDS:
        return KINDS[name]
    kinds = dict(KINDS)
    for family in families():
        kinds |= family.autoencoders
    if name not in kinds:
        raise ModelError(
            f"vae.model.type should be one of {', '.join(sorted(kinds))}, not {name!r}"
        )
    return kinds[name]
