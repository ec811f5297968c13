"""Ending a host that makes no progress. Its peers would otherwise wait for it for ever."""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from infra.devices.backends import Backend
from tasks.jobs.exit_status import ExitStatus
from tasks.jobs.job import Job

_OUR_CODE = tuple(str(Path(__file__).parents[3] / name) for name in ("tasks", "models", "infra"))
# The first host to leave brings down the rest, which must have said where they were by then.
_SECONDS_FOR_PEERS = 5


@contextlib.contextmanager
def watching(job: Job, backend: Backend) -> Iterator[None]:
    """End this process if the block makes no progress for `compute.stall_minutes`.

    A single local process is not watched, since nothing waits for it and nothing is being paid for.
    """
    done = threading.Event()
    worker = threading.get_ident()
    hosts = backend.hosts
    minutes = job.compute.stall_minutes

    def watch() -> None:
        while not done.wait(1):
            if time.monotonic() - backend.active_at > 60 * minutes:
                message = (
                    f"made no progress for compute.stall_minutes={minutes:g}. It was in "
                    f"{_place(sys._current_frames()[worker])}."
                )
                try:
                    ExitStatus("stalled", message, hosts.index, hosts.count).write(job)
                    time.sleep(_SECONDS_FOR_PEERS)
                finally:
                    os._exit(1)  # The thread that is stuck cannot be interrupted.

    if hosts.count > 1 or job.compute.target == "tpu":
        threading.Thread(target=watch, name="watchdog", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _place(frame: FrameType) -> str:
    """Name the innermost call of a stack, and the last few of ours that led to it."""
    *outer, innermost = traceback.extract_stack(frame)
    ours = [each for each in outer if each.filename.startswith(_OUR_CODE)]
    calls = [*ours[-3:], innermost]
    return " > ".join(f"{each.name} ({Path(each.filename).name}:{each.lineno})" for each in calls)
