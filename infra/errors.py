"""The errors that are reported by their message alone."""

import contextlib
import importlib
from collections.abc import Iterator
from types import ModuleType


class UserError(ValueError):
    """Bad input or a bad setting. The message names the cause and the remedy.

    The command line prints it without a traceback and exits 2, and nothing retries it.
    """


class InterruptedRunError(RuntimeError):
    """Work was stopped from outside. Running it again goes on from where it was."""


class StorageError(InterruptedRunError, OSError):
    """A disk or a bucket failed, after whatever retries its client makes."""


_FULL = ("No space left on device", "Disk quota exceeded", "database or disk is full")


def is_full_disk(error: BaseException) -> bool:
    return any(each in str(error) for each in _FULL)


@contextlib.contextmanager
def naming_a_full_disk() -> Iterator[None]:
    """By its words, since safetensors, SQLite and Ray each wrap it in an error of their own."""
    try:
        yield
    except Exception as error:
        lines = [line for line in str(error).splitlines() if any(each in line for each in _FULL)]
        if not lines or isinstance(error, StorageError):
            raise
        raise StorageError(
            f"A disk is full: {lines[-1].strip()}. Nothing that was stored is harmed. Make room in "
            "the storage (see `tessera gc`), in TESSERA_HOME and in TMPDIR."
        ) from error


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which command installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing_extra(module, extra) from error


def missing_extra(package: str, extra: str) -> UserError:
    from infra.installation import command_for_extra  # Slow, for what every process imports.

    return UserError(
        f"This needs {package}, which is not installed. Run: {command_for_extra(extra)}"
    )
