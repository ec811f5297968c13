"""Reading, sharding and streaming captioned images.

The names in `__all__` are public. Each is imported on first use, so that the rest of this package
works without importing torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tasks.data.loaders.latents import read_latents
    from tasks.data.loaders.prior import prior_loaders
    from tasks.data.loaders.text_to_image import text_to_image_loaders

__all__ = ["prior_loaders", "read_latents", "text_to_image_loaders"]

_MODULES = {
    "prior_loaders": "prior",
    "read_latents": "latents",
    "text_to_image_loaders": "text_to_image",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.loaders.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
