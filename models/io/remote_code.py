"""Keeping the libraries of published models from fetching code from the Hub and running it."""

import contextlib
import importlib
import logging
import os
import sys

_SWITCHES = {"USE_HUB_KERNELS": "0", "DIFFUSERS_DISABLE_REMOTE_CODE": "true"}


def switch_off(library: str) -> None:
    """Call this before importing a library. Switches that the user has set are left alone."""
    for name, value in _SWITCHES.items():
        os.environ.setdefault(name, value)
    if library != "transformers" and "bitsandbytes" not in sys.modules:  # The others import it.
        _import_bitsandbytes()


def _import_bitsandbytes() -> None:
    """Import it, if it is installed, while the package `kernels` seems not to be.

    It has no switch. On some processors its import fetches a kernel that we never call, and warns
    if it cannot.
    """
    log = logging.getLogger("bitsandbytes.backends.cpu.ops")
    log.addFilter(lambda record: "kernels-community" not in str(record.msg))
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels
