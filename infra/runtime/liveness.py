"""Telling which of this home's processes have died, however they went.

A process holds a lock on an empty file, whose name is its token, and marks its runs with that
token. The system frees the lock when the process ends, even in a power cut. A token that has no
file here belongs to another home or machine, and so is never taken for dead.
"""

import contextlib
import fcntl
import functools
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from infra import storage


def own_token() -> str:
    """Return a token that is alive for as long as this process is."""
    return _own_token(_folder())


@contextlib.contextmanager
def living_token() -> Iterator[str]:
    """Yield a token that is alive until the block ends, or this process does."""
    token, descriptor = _lock_new_file(_folder())
    try:
        yield token
    finally:
        os.close(descriptor)


def is_alive(token: str) -> bool:
    """Tell whether a process of this home holds the token."""
    try:
        with (_folder() / token).open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def dead_tokens() -> set[str]:
    """Return the tokens of this home whose processes have ended, until they are forgotten."""
    tokens = [file.name for file in _folder().iterdir() if not file.suffix]
    return {token for token in tokens if not is_alive(token)}


def forget(tokens: set[str]) -> None:
    for token in tokens:
        (_folder() / token).unlink(missing_ok=True)


def _folder() -> Path:
    folder = storage.home() / "processes"
    folder.mkdir(exist_ok=True)
    return folder


@functools.cache
def _own_token(folder: Path) -> str:
    return _lock_new_file(folder)[0]


def _lock_new_file(folder: Path) -> tuple[str, int]:
    """Return a new token, and the descriptor that holds its lock."""
    token = uuid.uuid4().hex
    # It gets its name only once it is locked, or it could be found dead at birth.
    unnamed = folder / f"{token}.new"
    descriptor = os.open(unnamed, os.O_CREAT | os.O_WRONLY, 0o600)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    unnamed.rename(folder / token)
    return token, descriptor
