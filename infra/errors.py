"""The errors that are reported by their message alone."""

import importlib
from types import ModuleType


class UserError(ValueError):
    """Bad input or a bad setting. The message names the cause and the remedy.

    The command line prints it without a traceback and exits 2, and nothing retries it.
    """


class InterruptedRunError(RuntimeError):
    """Work was stopped from outside. Running it again goes on from where it was."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which command installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing_extra(module, extra) from error


def missing_extra(package: str, extra: str) -> UserError:
    return UserError(
        f"This needs {package}, which is not installed. "
        f"In Tessera's folder, run: make install EXTRAS={extra}"
    )
