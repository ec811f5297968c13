"""A bounded local cache, through which stored files are read when they need a real path.

All processes of a machine share it, and only one of them downloads a file.
"""

import contextlib
import functools
import os
import queue
import shutil
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock

from infra import storage
from infra.storage.manifest import DamagedError, File, file_sha256

# A path that was just handed out must live long enough for its caller to open it.
_GRACE_SECONDS = 60
_SHARE_OF_DISK = 0.5
_PREFETCH_THREADS = 16
_SECONDS_BETWEEN_LISTINGS = 5
_room: dict[Path, tuple[float, float]] = {}
"""For each cache folder, when its last listing expires and how many bytes still fit by it."""


def local_path(file: File, *, verify: bool = False) -> Path:
    """Return a local path that has the file's content.

    A remote file is downloaded once and checked against its hash. A local one is used in place and
    checked against its size. With `verify`, either is hashed again.
    """
    try:
        if path := _on_disk(file.url):
            _check(file, path, verify)
            return path
        path = _folder() / file.sha256
        if verify and path.exists() and file_sha256(path) != file.sha256:
            path.unlink(missing_ok=True)  # The copy was damaged on this disk.
        return _fetch(file)
    except FileNotFoundError:
        raise DamagedError(file.url, "is missing") from None


def prefetch(files: Iterable[File]) -> None:
    """Start to download files in their order, as many as the cache can hold together."""
    remote = [file for file in dict.fromkeys(files) if not _on_disk(file.url)]
    room = _capacity(_entries()) if remote else 0
    for file in remote:
        room -= file.size
        if room < 0:
            return
        _prefetch_queue().put(file)


@functools.cache
def _prefetch_queue() -> "queue.SimpleQueue[File]":
    """Start the threads that download in the background, and return the queue that they read.

    They are daemons, so that a job which ends does not wait for what it will not read.
    """
    files: queue.SimpleQueue[File] = queue.SimpleQueue()

    def work() -> None:
        while True:
            with contextlib.suppress(Exception):  # Whoever needs the file will meet the error.
                _fetch(files.get())

    for _ in range(_PREFETCH_THREADS):
        threading.Thread(target=work, name="prefetch", daemon=True).start()
    return files


@functools.lru_cache(maxsize=1024)  # A training step asks for dozens, and parsing them shows.
def _on_disk(url: str) -> Path | None:
    """Return the path of a local URL, and None for a remote one."""
    return Path(storage.absolute(url)) if storage.is_local(url) else None


def _check(file: File, path: Path, verify: bool) -> None:
    if (size := path.stat().st_size) != file.size:
        raise DamagedError(file.url, f"has {size} bytes instead of {file.size}")
    if verify and file_sha256(path) != file.sha256:
        raise DamagedError(file.url, "does not match its checksum")


def _folder() -> Path:
    return storage.home() / "cache" / "files"


def _fetch(file: File) -> Path:
    """Return the cached copy of a remote file, after downloading it if there is none."""
    path = _folder() / file.sha256
    with contextlib.suppress(FileNotFoundError):
        os.utime(path)  # Marks it as just used.
        return path
    # Files share 4,096 locks, since a lock's own file cannot safely be deleted.
    lock = FileLock(storage.home() / "locks" / f"cache-{file.sha256[:3]}")
    with lock.acquire(poll_interval=0.01):
        if not path.exists():
            _make_room(file.size)
            with storage.replacing(path) as temporary:
                storage.download(file.url, temporary)
                _check(file, temporary, verify=True)
    return path


def _entries() -> list[tuple[float, int, str]]:
    """List the cached files as (time of last use, size, path)."""
    _folder().mkdir(parents=True, exist_ok=True)
    entries = []
    for entry in os.scandir(_folder()):
        with contextlib.suppress(FileNotFoundError):  # Other processes evict too.
            stat = entry.stat()
            entries.append((stat.st_mtime, stat.st_size, entry.path))
    return entries


def _capacity(entries: list[tuple[float, int, str]]) -> float:
    """Return how many bytes the cache may hold, given the files that it has now."""
    if gigabytes := os.environ.get("TESSERA_CACHE_GB"):
        return float(gigabytes) * 2**30
    held = sum(size for _, size, _ in entries)
    return _SHARE_OF_DISK * (shutil.disk_usage(_folder()).free + held)


def _make_room(num_bytes: int) -> None:
    """Delete the least recently used files until that many more bytes fit."""
    expiry, room = _room.get(_folder(), (0.0, 0.0))
    if time.monotonic() > expiry or room < num_bytes:
        expiry = time.monotonic() + _SECONDS_BETWEEN_LISTINGS
        entries = _entries()
        room = _capacity(entries) - sum(size for _, size, _ in entries)
        for used, size, path in sorted(entries):
            if room >= num_bytes or used > time.time() - _GRACE_SECONDS:
                break
            Path(path).unlink(missing_ok=True)
            room += size
    _room[_folder()] = expiry, room - num_bytes
