"""Running one module many times, each in a new process, with its slow imports made only once.

A run has several jobs, and each would otherwise spend seconds importing torch. Run as a module,
this file is the server: it makes the imports, and forks for each request. A fork is in the server's
process group, so it ends when the server's parent does.
"""

import contextlib
import importlib
import os
import runpy
import signal
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection

from infra.runtime import processes

IS_SAFE = sys.platform == "linux"
"""On macOS, the system's libraries that torch loads do not survive a fork."""


class ForkServer:
    """The parent's side of the server, which runs one process at a time."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def start(self, argument: str) -> None:
        """Have the server fork, and run its module with this one argument."""
        with contextlib.suppress(ConnectionError):  # `status` then says that it was killed.
            self._connection.send(argument)

    def status(self, seconds: float) -> int | None:
        """Return the exit status of the last process, or None if it is still running after
        `seconds`.
        """
        try:
            return self._connection.recv() if self._connection.poll(seconds) else None
        except (EOFError, ConnectionError):
            return -signal.SIGKILL


@contextlib.contextmanager
def fork_server(
    module: str, imports: Sequence[str], grace_seconds: float, env: Mapping[str, str]
) -> Iterator[ForkServer]:
    """Start a server for `python -m module`, which first imports `imports`.

    On leaving, a process that still runs gets SIGTERM and then, after the grace, SIGKILL.
    """
    with processes.connected_child(
        __name__, module, *imports, grace_seconds=grace_seconds, env=env
    ) as connection:
        yield ForkServer(connection)


def _serve(connection: Connection) -> str:
    """Fork for each request. This returns only in a fork, with that request's argument."""
    while True:
        argument = connection.recv()
        # From here on, SIGTERM is the fork's to answer, and this process ends after it.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        # Python warns of the thread that watches the parent, which holds no lock.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            pid = os.fork()
        if not pid:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
            connection.close()
            return argument
        connection.send(_wait_for(pid))


def _wait_for(pid: int) -> int:
    """Wait for a fork and return its exit status. SIGTERM is passed on to it, and then ends us."""

    def pass_on(*_: object) -> None:
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            os.kill(pid, signal.SIGTERM)
            os.waitpid(pid, 0)
        os._exit(0)

    signal.signal(signal.SIGTERM, pass_on)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    status = os.waitpid(pid, 0)[1]
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return os.waitstatus_to_exitcode(status)


if __name__ == "__main__":
    parent = processes.connection_to_parent()
    for name in sys.argv[2:]:
        importlib.import_module(name)
    sys.argv = [sys.argv[1], _serve(parent)]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
