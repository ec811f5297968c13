"""The models, which compute on tensors. The public name is `Bundle`: see `tasks.load_bundle`.

Imports within this package are relative, because a registered model carries it under another
name.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .bundle import Bundle

__all__ = ["Bundle"]


def __getattr__(name: str) -> Any:
    """Import `Bundle` on first use, so that reading `models.config` does not import torch."""
    if name == "Bundle":
        from .bundle import Bundle

        return Bundle
    raise AttributeError(name)
