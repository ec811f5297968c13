"""The errors that are reported by their message alone, without a traceback.

This file is copied into registered models, so it imports only the standard library at the top.
"""

import contextlib
import errno
import importlib
import re
from collections.abc import Iterator
from types import ModuleType


class UserError(ValueError):
    """The input or a setting is bad. The message names the cause and the remedy.

    The command line prints it without a traceback and exits 2, and nothing retries it.
    """


class InterruptedRunError(RuntimeError):
    """Work was stopped from outside. Running it again goes on from where it was."""


class StorageError(InterruptedRunError, OSError):
    """A disk or a bucket failed, after whatever retries its client makes."""


class FullDiskError(StorageError):
    """A disk or a quota has no room for what is being written."""


_FULL_DISK = re.compile(
    "^.*(No space left on device|Disk quota exceeded|database or disk is full).*", re.MULTILINE
)


@contextlib.contextmanager
def naming_a_full_disk() -> Iterator[None]:
    """Raise `FullDiskError` in place of any error that a full disk has caused.

    The system's words are the only sign, since safetensors, SQLite and Ray each wrap them in an
    error of their own. Our own messages may quote anything, so only their causes are searched.
    """
    try:
        yield
    except StorageError:
        raise
    except Exception as error:
        cause: BaseException | None = error
        while isinstance(cause, (UserError, InterruptedRunError)):
            cause = cause.__cause__ or cause.__context__
        lines = [match[0].strip() for match in _FULL_DISK.finditer(str(cause))]
        if not lines:
            raise
        raise FullDiskError(
            f"A disk is full: {lines[-1]}. Nothing that was stored is harmed. Make room in "
            "the storage (see `tessera gc`), in TESSERA_HOME and in TMPDIR."
        ) from error


_UNUSABLE = {
    errno.EACCES: "this user has no permission",
    errno.EPERM: "this user has no permission",
    errno.EROFS: "the disk is read-only",
    errno.EEXIST: "a file is in the way",
    errno.ENOTDIR: "a file is in the way",
    errno.EISDIR: "a folder is in the way",
    errno.ENAMETOOLONG: "the name is too long",
}
"""The system's errors that a user mends by choosing another path."""


def why_unusable(error: OSError) -> str:
    """Say in a few words what is wrong with a path."""
    return _UNUSABLE.get(error.errno or 0) or str(error.strerror or error).lower()


@contextlib.contextmanager
def naming_a_bad_path() -> Iterator[None]:
    """Raise `UserError` in place of the system's refusal of a path that no check had foreseen."""
    try:
        yield
    except OSError as error:
        if error.errno not in _UNUSABLE or not error.filename:
            raise
        raise UserError(f"Cannot use {error.filename}: {why_unusable(error)}.") from error


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which command installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing_extra(module, extra) from error


def missing_extra(package: str, extra: str) -> UserError:
    """Return the error for a package that is missing, with the command that installs it."""
    from infra.installation import command_for_extra  # Slow, for what every process imports.

    return UserError(
        f"This needs {package}, which is not installed. Run: {command_for_extra(extra)}"
    )
