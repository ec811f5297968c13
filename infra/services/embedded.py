"""Giving a flow a Prefect server, and logging in to it.

The server is the user's own at `PREFECT_API_URL`, or that of `tessera up`, or else an embedded one
that lasts as long as the command.
"""

import atexit
import contextlib
import functools
import importlib.metadata
import importlib.util
import os
import socket
import subprocess
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

from infra import storage
from infra.errors import InterruptedRunError, UserError
from infra.progress import console
from infra.runtime import processes, telemetry
from infra.services import addresses, secret

_START_SECONDS = 300
_STOP_SECONDS = 10
_SLOW_IMPORTS = ("prefect.flow_engine", "mlflow.store.tracking.sqlalchemy_store")
_LEASES_IN_FILES = "prefect.server.concurrency.lease_storage.filesystem"
_starting = threading.Lock()


def configure() -> None:
    """Set the variables that Prefect reads when it is imported."""
    telemetry.switch_off()
    # Prefect's log still reaches its UI. The terminal gets our progress and one clear error.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    if not os.environ.get("PREFECT_API_URL"):
        os.environ.setdefault("PREFECT_HOME", str(storage.home() / "prefect"))


def _nothing() -> None:
    pass


@contextlib.contextmanager
def prefect_api(checks: Callable[[], object] = _nothing) -> Iterator[None]:
    """Record the flows that a command calls in this block. Enter it before importing Prefect.

    `checks` is called before any wait for a server, so that a mistake is reported at once.
    """
    configure()
    url = os.environ.get("PREFECT_API_URL")
    shared = _server_of_up(url)
    if url or shared:
        checks()
    with contextlib.ExitStack() as stack:
        if url and not shared:
            _check_their_server(url)
        else:
            address = shared or stack.enter_context(prefect_server(checks=checks))
            stack.enter_context(using_prefect(address, addresses.pages("prefect")))
        if shared:
            _check_our_password()
        yield


@contextlib.contextmanager
def prefect_api_for_python() -> Iterator[None]:
    """Give a flow that a program calls the server that a command would use.

    Left to itself, Prefect would start a temporary server that has no password.
    """
    from prefect.settings import get_current_settings

    api = get_current_settings().api
    shared = _server_of_up(api.url)
    if api.url and (api.auth_string or not shared):
        yield
        return
    with _starting:
        address = shared or _server_until_exit(storage.home(), _login())
    with _logged_in(address, addresses.pages("prefect")):
        if shared:
            _check_our_password()
        yield


def _server_of_up(url: str | None) -> str | None:
    """Return the address of the server of `tessera up`, unless `url` names another."""
    return addresses.own_address("prefect", url) if url else addresses.running().get("prefect")


@functools.cache
def _server_until_exit(home: Path, login: str) -> str:
    """Start a server that later calls share, as long as they have the same home and login."""
    telemetry.switch_off()
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(prefect_server())


@contextlib.contextmanager
def using_prefect(address: str, ui: str | None = None) -> Iterator[None]:
    """Point this process and its children at a server of ours.

    If that server has no pages, `ui` is the address that links to its runs lead to.
    """
    with _logged_in(address, ui or address) as values, processes.environment(values):
        yield


@contextlib.contextmanager
def _logged_in(address: str, ui: str) -> Iterator[dict[str, str]]:
    """Point this thread's Prefect clients at a server of ours, and yield the settings that do."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker
    from prefect.settings import PREFECT_API_KEY, temporary_settings

    addresses.bypass_proxies()
    values: dict[Any, str] = {
        "PREFECT_API_URL": f"{address}/api",
        "PREFECT_UI_URL": _prefect_ui(ui),
        "PREFECT_API_AUTH_STRING": _login(),
    }
    with temporary_settings(values, restore_defaults=[PREFECT_API_KEY]):
        try:
            yield values
        finally:
            APILogWorker.drain_all(_STOP_SECONDS)
            EventsWorker.drain_all(_STOP_SECONDS)


def _prefect_ui(address: str) -> str:
    """Return the root for links to a server's runs.

    While Prefect ships two UIs, a plain link opens the old one, which has no working way to its
    login page.
    """
    return f"{address}/v2" if has_two_uis() else address


def has_two_uis() -> bool:
    package: Any = importlib.util.find_spec("prefect")
    server = Path(package.origin).with_name("server")
    return (server / "ui").exists() and (server / "ui-v2").exists()


def _login() -> str:
    login = secret.credentials()
    if not login.isascii():
        raise UserError(
            f"The password in {secret.whereabouts()} may have only ASCII characters, as Prefect "
            "requires."
        )
    return login


def _check_our_password() -> None:
    advice = " Give this command the same TESSERA_PASSWORD as `tessera up`, or restart that."
    _check_password(secret.whereabouts(), advice)


def _check_their_server(url: str) -> None:
    from prefect.client.orchestration import get_client

    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise UserError(
                f"No Prefect server answers at PREFECT_API_URL={url} ({error}). Start it, or "
                "unset PREFECT_API_URL to use an embedded one."
            )
    _check_password("PREFECT_API_AUTH_STRING or PREFECT_API_KEY")


def _check_password(source: str, advice: str = "") -> None:
    """Raise if the server refuses our password. `source` says where that came from."""
    from prefect.client.orchestration import get_client
    from prefect.exceptions import PrefectHTTPStatusError

    with get_client(sync_client=True) as client:
        try:
            client.api_version()
        except PrefectHTTPStatusError as error:
            if error.response.status_code == 401:
                raise UserError(
                    f"The Prefect server at {client.api_url} wants a password, and {source} "
                    f"does not hold it.{advice}"
                ) from None


@contextlib.contextmanager
def prefect_server(
    port: int | None = None,
    token: str = "",
    watched: dict[Path, subprocess.Popen[bytes]] | None = None,
    host: str = "127.0.0.1",
    checks: Callable[[], object] = _nothing,
) -> Iterator[str]:
    """Run a server over `TESSERA_HOME`, and yield its address.

    Without a port it is the API alone, for one command. `token` is that of its login link. Its
    process is added to `watched`, under the path of its log. `checks` is called while it starts,
    or beforehand if its database may have to be migrated, which must not be cut short.
    """
    folder = storage.home() / "prefect"
    created = folder / "created"  # It holds the version of Prefect that last opened the database.
    version = importlib.metadata.version("prefect").encode()
    their_database = os.environ.get("PREFECT_SERVER_DATABASE_CONNECTION_URL")
    may_migrate = (
        their_database
        or not (folder / "prefect.db").exists()
        or storage.read_if_there(str(created)) != version
    )
    if may_migrate:
        checks()
    folder.mkdir(exist_ok=True)
    log = folder / ("up.log" if port else "server.log")
    with contextlib.ExitStack() as stack:
        with FileLock(folder / "start.lock") if may_migrate else contextlib.nullcontext():
            is_new = not (their_database or created.exists())
            # A database whose creation was cut short can never be migrated.
            for file in folder.glob("prefect.db*") if is_new else ():
                file.unlink()
            # The server inherits a bound socket, so nobody can take the port in between.
            with socket.create_server((host, port or 0)) as listener:
                address = f"http://127.0.0.1:{listener.getsockname()[1]}"
                server = processes.child(
                    "infra.services.prefect_server",
                    str(listener.fileno()),
                    "whole" if port else "api",
                    grace_seconds=_STOP_SECONDS,
                    pass_fds=[listener.fileno()],
                    env=os.environ | _server_settings(folder, address if port else None, token),
                    stdout=stack.enter_context(log.open("w")),
                    stderr=subprocess.STDOUT,
                )
                process = stack.enter_context(server)
            if watched is not None:
                watched[log] = process
            if not may_migrate:
                checks()
            remark = " (slow only the first time)" if is_new else ""
            console.print(f"Starting Prefect{remark}", style="dim")
            # The flow will need these, and has nothing else to do while the server starts.
            for module in _SLOW_IMPORTS:
                importlib.import_module(module)
            wait_until_healthy(f"{address}/api/health", process, log)
            if may_migrate and not their_database:
                created.write_bytes(version)
        yield address


def _server_settings(folder: Path, pages: str | None, token: str) -> dict[str, str]:
    """Return a server's variables. `pages` is its address, if it is to have a UI."""
    is_whole = "true" if pages else "false"
    database = os.environ.get("PREFECT_SERVER_DATABASE_CONNECTION_URL")
    ui = _prefect_ui(pages or addresses.pages("prefect"))
    return {
        "PREFECT_HOME": str(folder),
        "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "WARNING",  # Its console is the log.
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": (
            database or f"sqlite+aiosqlite:///{folder}/prefect.db"
        ),
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": is_whole,
        "PREFECT_SERVER_UI_ENABLED": is_whole,
        "PREFECT_SERVER_UI_API_URL": "/api",  # Under whatever name the browser reaches it.
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": f"{folder}/ui",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_API_AUTH_STRING": _login(),
        # In memory they would not outlast a restart, and their slots would stay taken.
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": _LEASES_IN_FILES,
        # It fails a run whose pause has expired, which `tessera up` resumes instead.
        "PREFECT_SERVER_SERVICES_PAUSE_EXPIRATIONS_ENABLED": "false",
        # For the links in notifications. A user may have set it to the name of a proxy.
        "PREFECT_UI_URL": os.environ.get("PREFECT_UI_URL") or ui,
        secret.TOKEN_VARIABLE: token,
    }


def wait_until_healthy(url: str, process: subprocess.Popen[bytes], log: Path) -> None:
    """Wait until a server answers at `url`. If it never does, raise with the end of its log."""
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), without_proxy.open(url, timeout=5):
            return
        time.sleep(0.1)
    last_lines = "\n".join(log.read_text().strip().splitlines()[-4:])
    raise InterruptedRunError(f"A server did not start. {log} ends with:\n{last_lines}")
