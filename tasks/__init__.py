"""The pipeline's stages, and all that they are made of.

The public names are `load_bundle` and those that `tasks.data` exports.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tasks.inference.loading import load_bundle

__all__ = ["load_bundle"]


def __getattr__(name: str) -> Any:
    """Import `load_bundle` on first use, so that `tasks.data` works beside a user's `models.py`."""
    if name == "load_bundle":
        from tasks.inference.loading import load_bundle

        return load_bundle
    raise AttributeError(name)
