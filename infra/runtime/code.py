"""The source files of the running Tessera, for sending them to other machines and for keys."""

import functools
import hashlib
from pathlib import Path

from infra.storage.manifest import digest

_JOB_PACKAGES = ("tasks", "models", "infra")


def files() -> dict[str, bytes]:
    """Return the content of every file that a job needs, by its path."""
    found = {}
    root = Path(__file__).parents[2]
    for package in _JOB_PACKAGES:
        for file in (root / package).rglob("*"):
            path = file.relative_to(root)
            if file.is_file() and not any(p.startswith((".", "__pycache__")) for p in path.parts):
                found[path.as_posix()] = file.read_bytes()
    return found


@functools.cache
def fingerprint() -> str:
    """Return a hash that is the same for the same source, however it was installed."""
    return digest({path: hashlib.sha256(content).hexdigest() for path, content in files().items()})
