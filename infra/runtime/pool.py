"""Worker processes on this machine, which start far sooner than Ray does.

Run as a module, this file is a worker.
"""

import contextlib
import os
import pickle
import queue
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from infra.errors import InterruptedRunError
from infra.runtime import Item, MakeWorker, Result, processes
from infra.runtime.memory import keep_freed_memory
from infra.storage.fetch import concurrently

_ATTEMPTS = 4


def map_on_processes(
    make_worker: MakeWorker[Item, Result],
    items: Iterable[Item],
    environments: list[dict[str, str]],
) -> Iterator[Result]:
    """Yield the result for each item, in order, from one process for each of `environments`.

    A process starts only if it gets work, with those variables added to ours.
    """
    workers = [_Worker(make_worker, each) for each in environments]
    idle: queue.LifoQueue[_Worker] = queue.LifoQueue()
    for worker in reversed(workers):
        idle.put(worker)

    def call(item: Item) -> Result:
        worker = idle.get()
        try:
            return worker.call(item)
        finally:
            idle.put(worker)

    try:
        yield from concurrently(call, items, len(workers))
    finally:
        for worker in workers:
            worker.retire()


class _Worker:
    """One process, which is replaced if it dies."""

    def __init__(self, make_worker: Callable[[], Any], environment: dict[str, str]) -> None:
        self._make_worker = make_worker
        self._environment = environment
        self._running = contextlib.ExitStack()
        self._lock = threading.Lock()
        self._connection: Connection | None = None
        self._is_retired = False

    def call(self, item: Any) -> Any:
        """Return the result for one item, or raise the error that the process met."""
        for _ in range(_ATTEMPTS):
            with self._lock:
                if self._is_retired:
                    return None
                make_worker = None  # A process is sent it only once, with its first item.
                if self._connection is None:
                    self._connection = self._start()
                    make_worker = self._make_worker
                connection = self._connection
            try:
                connection.send_bytes(cloudpickle.dumps((make_worker, item)))
                result, trace = pickle.loads(connection.recv_bytes())
            except (EOFError, OSError):  # It has died, or another thread has retired it.
                last_words = self._stop()
                continue
            if trace:
                raise result from RuntimeError(f"In a worker:\n{trace}")
            return result
        raise InterruptedRunError(
            f"A worker process died {_ATTEMPTS} times at the same work, perhaps for lack of "
            f"memory. {last_words}".strip()
        )

    def retire(self) -> None:
        """End the process for good, even if another thread is waiting for it."""
        self._is_retired = True
        self._stop()

    def _start(self) -> Connection:
        self._log = self._running.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        options = {"env": os.environ | self._environment, "stdout": self._log, "stderr": self._log}
        child = processes.connected_child(__name__, grace_seconds=0, **options)
        return self._running.enter_context(child)

    def _stop(self) -> str:
        """End the process, and return the last line that it wrote."""
        with self._lock, self._running:
            if self._connection is None:
                return ""
            self._connection = None
            self._log.seek(0)
            return self._log.read().decode(errors="replace").strip().rpartition("\n")[2]


def _serve(connection: Connection) -> None:
    """Answer each (make_worker, item) with (result, "") or with (error, traceback)."""
    keep_freed_memory()
    make_worker: Any = None
    worker = None
    while True:
        message = connection.recv_bytes()
        try:
            given, item = pickle.loads(message)
            make_worker = given or make_worker
            worker = worker or make_worker()
            answer = cloudpickle.dumps((worker(item), ""))
        except Exception as error:
            answer = cloudpickle.dumps((_portable(error), traceback.format_exc()))
        connection.send_bytes(answer)


def _portable(error: Exception) -> Exception:
    """Return the error, or a stand-in with its text if it would not survive being pickled."""
    try:
        return pickle.loads(cloudpickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    _serve(processes.connection_to_parent())
