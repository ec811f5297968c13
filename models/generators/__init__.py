"""The families of generator, which turn text into an image's latents."""

import importlib

from ..errors import ModelError
from ..family import ModelFamily

FAMILIES = {
    "transformer": ".transformer.family",
    "flow": ".flow.family",
    "janus": ".janus.family",
}
"""By the name in `dalle.model.type`, the module whose `FAMILY` is that family."""


def family_named(name: str) -> ModelFamily:
    if name not in FAMILIES:
        raise ModelError(f"type should be one of {', '.join(sorted(FAMILIES))}, not {name!r}")
    return importlib.import_module(FAMILIES[name], __name__).FAMILY


def families() -> list[ModelFamily]:
    return [family_named(name) for name in FAMILIES]
