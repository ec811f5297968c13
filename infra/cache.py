"""A bounded local cache, through which stored files are read when they need a real path."""

import contextlib
import functools
import os
import time
from pathlib import Path

from infra import storage
from infra.manifest import DamagedError, File, file_sha256

# A path that was just handed out must live long enough for its caller to open it.
_GRACE_SECONDS = 60


def local_path(file: File, *, verify: bool = False) -> Path:
    """A local path with the file's content.

    A remote file is downloaded once and always checked against its hash. A local one is used
    in place and checked against its size, and with `verify` against its hash too.
    """
    try:
        if path := _on_disk(file.url):
            _check(file, path, verify)
            return path
        return _fetch(file)
    except FileNotFoundError:
        raise DamagedError(file.url, "is missing") from None


@functools.lru_cache(maxsize=1024)  # A training step asks for dozens, and parsing them shows.
def _on_disk(url: str) -> Path | None:
    return Path(storage.absolute(url)) if storage.is_local(url) else None


def _check(file: File, path: Path, verify: bool) -> None:
    if (size := path.stat().st_size) != file.size:
        raise DamagedError(file.url, f"has {size} bytes instead of {file.size}")
    if verify and file_sha256(path) != file.sha256:
        raise DamagedError(file.url, "does not match its checksum")


def _fetch(file: File) -> Path:
    folder = storage.home() / "cache" / "files"
    path = folder / file.sha256
    with contextlib.suppress(FileNotFoundError):
        os.utime(path)
        return path
    _evict(folder, int(float(os.environ.get("TESSERA_CACHE_GB", 20)) * 2**30) - file.size)
    with storage.replacing(path) as temporary:
        storage.download(file.url, temporary)
        _check(file, temporary, verify=True)
    return path


def _evict(folder: Path, max_bytes: int) -> None:
    """Delete the least recently used files until the rest fit in `max_bytes`."""
    entries = []
    for path in folder.glob("*"):
        with contextlib.suppress(FileNotFoundError):  # Other processes evict too.
            stat = path.stat()
            entries.append((stat.st_mtime, stat.st_size, path))
    total = sum(size for _, size, _ in entries)
    for used, size, path in sorted(entries):
        if total <= max_bytes or used > time.time() - _GRACE_SECONDS:
            return
        path.unlink(missing_ok=True)
        total -= size
