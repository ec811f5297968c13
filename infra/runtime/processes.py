"""Child processes that cannot outlive their parent, however it dies.

A child's standard input is a pipe from the parent, which closes when the parent goes, even by
SIGKILL. Run as a module, this file is the child's side.
"""

import contextlib
import multiprocessing
import os
import runpy
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any

from infra.runtime.memory import collect_garbage_seldom

_SECONDS_TO_DIE = 5


@contextlib.contextmanager
def child(
    module: str, *arguments: str, grace_seconds: float, **options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """Run `python -m module`. On leaving, it gets SIGTERM and then, after the grace, SIGKILL.

    `options` are Popen's. By default its output goes to our stderr, keeping stdout for results.
    """
    # -P keeps the working folder off the path, where a user's `tasks.py` would hide ours. In a
    # session of its own, the child hears of Ctrl-C only from us.
    command = [sys.executable, "-P", "-m", "infra.runtime.processes", module, *arguments]
    options = {"stdout": 2} | options
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **options) as run:
        try:
            yield run
        finally:
            try:
                run.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    run.wait(grace_seconds)
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(run.pid, signal.SIGKILL)  # With whatever it has started itself.


@contextlib.contextmanager
def connected_child(module: str, *arguments: str, **options: Any) -> Iterator[Connection]:
    """Start a `child`, and yield a pipe to it. It gets its own end from `connection_to_parent`."""
    ours, theirs = multiprocessing.Pipe()
    number = theirs.fileno()
    with ours, theirs, child(module, str(number), *arguments, pass_fds=[number], **options):
        theirs.close()  # So that reading ends when the child does.
        yield ours


def connection_to_parent() -> Connection:
    """Return the child's end of the pipe. Call it once: it takes an argument from `sys.argv`."""
    return Connection(int(sys.argv.pop(1)))


@contextlib.contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set variables for the processes that are started in this block."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _exit_with_parent() -> None:
    """Wait until standard input closes, and then kill this process and all that it has started."""
    os.read(0, 1)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    collect_garbage_seldom()
    del sys.argv[0]
    try:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    except (EOFError, ConnectionError):
        # A parent's death may show on another of its pipes first, and is no error to print.
        if select.select([0], [], [], _SECONDS_TO_DIE)[0]:
            _exit_with_parent()
        raise
