"""Where Google's services are, and how long they are waited for.

Two variables exist for running against a fake. `TESSERA_TPU_EMULATOR` is a URL that stands in
for every service but storage, and needs no credentials. `TESSERA_TPU_TIMING` is JSON that
overrides `Timing`.
"""

import json
import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Timing:
    """The intervals and the time limits of a rental, all in seconds."""

    beat: float = 10
    """The time between reports, looks and retries. A bucket limits how often it is rewritten."""
    request: float = 60
    """How long to wait for one answer from an API."""
    patience: float = 600
    """How long to keep trying an API that fails or refuses."""
    grace: float = 120
    """How long a job that was told to stop has to save a checkpoint."""
    hurry: float = 15
    """The grace after SIGTERM. Prefect kills a cancelled flow 30 seconds after that signal."""
    glance: float = 5
    """The limit on the look at a slice before deleting it, which must fit in that time too."""
    settle: float = 90
    """How long after a crash the API may yet show a preemption that caused it."""
    setup: float = 1800
    """How long the hosts of an active slice have to install their packages."""
    idle: float = 300
    """How long a slice without work outlives its flow."""
    silence: float = 600
    """How long a host may send no report before it counts as lost."""
    stall: float = 3600
    """How long a job may send no heartbeat. A long compilation can hold up that thread."""
    overdue: float = 1800
    """How far past its deadline a slice must be to have evidently failed to remove itself."""


def timing() -> Timing:
    return Timing(**json.loads(os.environ.get("TESSERA_TPU_TIMING") or "{}"))


def emulator() -> str | None:
    return os.environ.get("TESSERA_TPU_EMULATOR") or None


def endpoint(service: str) -> str:
    """Return the address of a Google service, such as "tpu" or "storage"."""
    if service == "storage" and (buckets := os.environ.get("STORAGE_EMULATOR_HOST")):
        return buckets
    return emulator() or f"https://{service}.googleapis.com"


def metadata_endpoint() -> str:
    return emulator() or "http://metadata.google.internal"
