"""The source files of the running Tessera, for sending them to other machines and for keys."""

import functools
import hashlib
from pathlib import Path

from infra.storage.manifest import digest

_JOB_PACKAGES = ("tasks", "models", "infra")
_CONTAINERS = "infra/containers"
"""No job needs these files. Users edit them, and keep their passwords among them."""


def files() -> dict[str, bytes]:
    """Return the content of every file that a job needs, by its path."""
    found = {}
    root = Path(__file__).parents[2]
    for package in _JOB_PACKAGES:
        for file in (root / package).rglob("*"):
            path = file.relative_to(root)
            is_hidden = any(part.startswith((".", "__pycache__")) for part in path.parts)
            if file.is_file() and not is_hidden and not path.is_relative_to(_CONTAINERS):
                found[path.as_posix()] = file.read_bytes()
    return found


@functools.cache
def fingerprint() -> str:
    """Return a hash that is the same for the same source, however it was installed."""
    return digest({path: hashlib.sha256(content).hexdigest() for path, content in files().items()})
