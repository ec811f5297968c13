"""The families of generator, which turn text into an image's latents."""

import importlib

from ..errors import ModelError
from ..family import ModelFamily, PublishedFamily

FAMILIES = {
    "transformer": ".transformer.family",
    "flow": ".flow.family",
    "janus": ".janus.family",
    "klein": ".diffusers.klein",
    "sdxl": ".diffusers.sdxl",
    "z_image": ".diffusers.z_image",
    "qwen_image": ".diffusers.qwen_image",
}
"""By the name in `dalle.model.type`, the module whose `FAMILY` is that family."""


def family_named(name: str) -> ModelFamily:
    if name not in FAMILIES:
        raise ModelError(f"type should be one of {', '.join(sorted(FAMILIES))}, not {name!r}")
    return importlib.import_module(FAMILIES[name], __name__).FAMILY


def families() -> list[ModelFamily]:
    return [family_named(name) for name in FAMILIES]


def published_families() -> list[PublishedFamily]:
    return [each for each in families() if isinstance(each, PublishedFamily)]
