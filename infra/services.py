"""Prefect for the length of one command: embedded on loopback, or at `PREFECT_API_URL`."""

import contextlib
import importlib
import os
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from infra import processes, storage, telemetry
from infra.errors import UserError
from infra.progress import console

_START_SECONDS = 300
_STOP_SECONDS = 10
_SLOW_IMPORTS = ("prefect.flow_engine", "mlflow.store.tracking.sqlalchemy_store")


@contextlib.contextmanager
def prefect_api() -> Iterator[None]:
    """Flows called inside this block are recorded. Enter it before importing Prefect."""
    telemetry.switch_off()
    # Prefect's log still reaches its UI. The terminal gets our progress and one clear error.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    if url := os.environ.get("PREFECT_API_URL"):
        _check_server(url)
        yield
        return
    folder = storage.home() / "prefect"
    os.environ.setdefault("PREFECT_HOME", str(folder))
    with _embedded_server(folder) as url:
        from prefect.events.worker import EventsWorker
        from prefect.logging.handlers import APILogWorker
        from prefect.settings import PREFECT_API_KEY, PREFECT_API_URL, temporary_settings

        with temporary_settings({PREFECT_API_URL: url}, restore_defaults=[PREFECT_API_KEY]):
            os.environ["PREFECT_API_URL"] = url
            try:
                yield
            finally:
                del os.environ["PREFECT_API_URL"]
                APILogWorker.drain_all(_STOP_SECONDS)
                EventsWorker.drain_all(_STOP_SECONDS)


def _check_server(url: str) -> None:
    from prefect.client.orchestration import get_client

    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise UserError(
                f"No Prefect server answers at PREFECT_API_URL={url} ({error}). Start it, or "
                "unset PREFECT_API_URL to use an embedded one."
            )


@contextlib.contextmanager
def _embedded_server(folder: Path) -> Iterator[str]:
    folder.mkdir(parents=True, exist_ok=True)
    database, created, log = folder / "prefect.db", folder / "created", folder / "server.log"
    environment = os.environ | {
        "PREFECT_HOME": str(folder),
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{database}",
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
        "PREFECT_SERVER_UI_ENABLED": "false",
    }
    with contextlib.ExitStack() as running:
        with FileLock(folder / "start.lock"), socket.create_server(("127.0.0.1", 0)) as listener:
            first = not created.exists()
            if first:  # A database whose creation was cut short can never be migrated.
                for file in folder.glob(f"{database.name}*"):
                    file.unlink()
            console.print("Starting Prefect" + " (slow only the first time)" * first, style="dim")
            server = processes.child(
                "infra.prefect_server",
                str(listener.fileno()),
                grace_seconds=_STOP_SECONDS,
                pass_fds=[listener.fileno()],
                env=environment,
                stdout=running.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
            )
            process = running.enter_context(server)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
            listener.close()
            for module in _SLOW_IMPORTS:  # While the server is busy with its own.
                importlib.import_module(module)
            _wait_until_healthy(url, process, log)
            created.touch()
        yield url


def _wait_until_healthy(url: str, process: subprocess.Popen[bytes], log: Path) -> None:
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), without_proxy.open(f"{url}/health", timeout=5):
            return
        time.sleep(0.1)
    raise RuntimeError(f"The embedded Prefect server did not start:\n{log.read_text()[-3000:]}")
