"""`tessera doctor`: what a run will meet on this machine, and the remedy for each fault."""

import functools
import importlib
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Literal, NamedTuple

from flows.config import RunConfig
from flows.doctor import machine, services
from flows.doctor.faults import LimitationError
from infra.errors import UserError
from models.errors import ModelError

SECONDS = 45
"""The checks run side by side, and one that has not ended by then has failed."""

Check = Callable[[RunConfig], str | None]
"""Describes what it finds, returns None if it does not apply, or raises with the remedy."""

_CHECKS: dict[str, Check] = {
    "Device": machine.device,
    "Driver": machine.driver,
    "Packages": machine.packages,
    "Memory": machine.memory,
    "Disk": machine.disk,
    "Storage": services.storage_root,
    "Hub": services.hub,
    "Model": services.starting_point,
    "Prefect": services.prefect_server,
    "MLflow": services.mlflow_server,
    "Ray": services.ray_cluster,
}


class Finding(NamedTuple):
    name: str
    status: Literal["ok", "warning", "failed"]
    message: str


def examine(run: RunConfig) -> list[Finding]:
    """Make every check for a run with these settings. Nothing is started or trained."""
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")  # A run would wait for minutes.
    _import_first()
    deadline = time.monotonic() + SECONDS
    started = {name: _start(functools.partial(check, run)) for name, check in _CHECKS.items()}
    findings = (_finding(name, future, deadline) for name, future in started.items())
    return [each for each in findings if each]


def _import_first() -> None:
    """Threads that import the same large package at once can deadlock."""
    for module in ("torch", "huggingface_hub.hf_api", "flows.planning.starting_point"):
        importlib.import_module(module)


def _start(check: Callable[[], str | None]) -> Future[str | None]:
    """Run it in a daemon thread, so that one that hangs does not keep the command from ending."""
    future: Future[str | None] = Future()

    def work() -> None:
        try:
            future.set_result(check())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def _finding(name: str, future: Future[str | None], deadline: float) -> Finding | None:
    try:
        found = future.result(max(0, deadline - time.monotonic()))
    except LimitationError as error:
        return Finding(name, "warning", str(error))
    except (UserError, ModelError) as error:
        return Finding(name, "failed", str(error))
    except Exception as error:  # One broken library must not hide what the other checks found.
        why = f"{type(error).__name__}: {error}"
        if not future.done():
            why = f"There was no answer within {SECONDS} seconds. Check the address and any proxy."
        return Finding(name, "failed", why)
    return Finding(name, "ok", found) if found else None
