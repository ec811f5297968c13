"""Prefect for the length of one command: at `PREFECT_API_URL`, from `tessera up`, or embedded."""

import atexit
import contextlib
import functools
import importlib.util
import os
import socket
import subprocess
import threading
import urllib.request
from collections.abc import Callable, Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import tenacity
from filelock import FileLock, Timeout

from infra import storage
from infra.errors import InterruptedRunError, UserError
from infra.progress import console
from infra.runtime import processes, telemetry
from infra.services import login_links, secret

PREFECT_PORT = 4200
MLFLOW_PORT = 5000
"""Where `tessera up` serves the pages by default."""
_START_SECONDS = 300
_STOP_SECONDS = 10
_SLOW_IMPORTS = ("prefect.flow_engine", "mlflow.store.tracking.sqlalchemy_store")
_starting = threading.Lock()


def running() -> dict[str, str]:
    """The addresses of the "prefect" and "mlflow" servers, while `tessera up` runs."""
    if not addresses_file().exists():
        return {}
    try:
        with up_lock():  # So the file is what a killed one has left.
            addresses_file().unlink(missing_ok=True)
            return {}
    except Timeout:
        return storage.read_json(str(addresses_file()))


def own_address(service: str, url: str) -> str | None:
    """Return the address of that server of `tessera up`, if `url` leads to it.

    The password goes to no other server, even on this machine.
    """
    address = running().get(service)
    parts = urlsplit(url)
    origin = f"{parts.scheme}://{parts.netloc}"
    return address if origin.replace("//localhost:", "//127.0.0.1:") == address else None


def bypass_proxies() -> None:
    """Keep requests to our servers, and the password in them, away from `HTTP_PROXY`."""
    proxies = urllib.request.getproxies_environment()
    direct = proxies.pop("no", "")
    if proxies and direct != "*" and "127.0.0.1" not in direct.split(","):
        for name in ("no_proxy", "NO_PROXY"):
            os.environ[name] = f"{direct},127.0.0.1".lstrip(",")


def pages(service: str) -> str:
    """Where a service's pages are, or else where a plain `tessera up` will have them."""
    port = {"prefect": PREFECT_PORT, "mlflow": MLFLOW_PORT}[service]
    return running().get(service, f"http://127.0.0.1:{port}")


def _prefect_ui(address: str) -> str:
    """Return the root for links to a server's runs.

    While Prefect ships two UIs, a plain link opens the old one, which has no working way to its
    login page.
    """
    spec = importlib.util.find_spec("prefect")
    assert spec is not None and spec.origin is not None
    server = Path(spec.origin).with_name("server")
    has_both = (server / "ui").exists() and (server / "ui-v2").exists()
    return f"{address}/v2" if has_both else address


def addresses_file() -> Path:
    return storage.home() / "services.json"


def up_lock() -> FileLock:
    return FileLock(storage.home() / "services.lock", timeout=0)


def configure() -> None:
    """Call before importing Prefect."""
    telemetry.switch_off()
    # Prefect's log still reaches its UI. The terminal gets our progress and one clear error.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    if not os.environ.get("PREFECT_API_URL"):
        os.environ.setdefault("PREFECT_HOME", str(storage.home() / "prefect"))


@contextlib.contextmanager
def prefect_api() -> Iterator[None]:
    """Flows called inside this block are recorded. Enter it before importing Prefect."""
    configure()
    url = os.environ.get("PREFECT_API_URL")
    standing = own_address("prefect", url) if url else running().get("prefect")
    if url and not standing:
        _check_server(url)
        _check_password("PREFECT_API_AUTH_STRING or PREFECT_API_KEY")
        yield
        return
    with contextlib.ExitStack() as stack:
        address = standing or stack.enter_context(prefect_server())
        stack.enter_context(using_prefect(address, pages("prefect")))
        if standing:
            _check_our_password()
        yield


@contextlib.contextmanager
def prefect_api_for_python() -> Iterator[None]:
    """Give a flow that a program calls the server that a command would use.

    Left to itself, Prefect would start a temporary server that has no password.
    """
    from prefect.settings import get_current_settings

    api = get_current_settings().api
    standing = own_address("prefect", api.url) if api.url else running().get("prefect")
    if api.url and (api.auth_string or not standing):
        yield
        return
    with _starting:
        address = standing or _server_until_exit(storage.home(), _login())
    with _logged_in(address, pages("prefect")):
        if standing:
            _check_our_password()
        yield


@functools.cache
def _server_until_exit(home: Path, login: str) -> str:
    """Start a server that later calls share. The arguments only tell those that cannot."""
    telemetry.switch_off()
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(prefect_server())


@contextlib.contextmanager
def using_prefect(address: str, ui: str | None = None) -> Iterator[None]:
    """Point this process and its children at a server of ours. `ui` is for one without pages."""
    with _logged_in(address, ui or address) as values, processes.environment(values):
        yield


@contextlib.contextmanager
def _logged_in(address: str, ui: str) -> Iterator[dict[str, str]]:
    """Point this thread's Prefect clients at a server of ours, and yield the settings that do."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker
    from prefect.settings import PREFECT_API_KEY, temporary_settings

    bypass_proxies()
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


def _check_password(source: str, advice: str = "") -> None:
    from prefect.client.orchestration import get_client
    from prefect.exceptions import PrefectHTTPStatusError

    with get_client(sync_client=True) as client:
        try:
            client.api_version()
        except PrefectHTTPStatusError as error:
            if error.response.status_code == HTTPStatus.UNAUTHORIZED:
                raise UserError(
                    f"The Prefect server at {client.api_url} wants a password, and {source} "
                    f"does not hold it.{advice}"
                ) from None


def _check_server(url: str) -> None:
    from prefect.client.orchestration import get_client

    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise UserError(
                f"No Prefect server answers at PREFECT_API_URL={url} ({error}). Start it, or "
                "unset PREFECT_API_URL to use an embedded one."
            )


@contextlib.contextmanager
def prefect_server(
    port: int | None = None,
    token: str = "",
    watch: Callable[[Path, subprocess.Popen[bytes]], None] | None = None,
) -> Iterator[str]:
    """Run a server over `TESSERA_HOME`. Without a port it is the API alone, for one command.

    `token` is that of its login link. `watch` is given its log and its process.
    """
    login = _login()
    folder = storage.home() / "prefect"
    folder.mkdir(parents=True, exist_ok=True)
    database = folder / "prefect.db"
    created = folder / "created"
    theirs = os.environ.get("PREFECT_SERVER_DATABASE_CONNECTION_URL")
    log = folder / ("up.log" if port else "server.log")
    with contextlib.ExitStack() as stack:
        with (
            FileLock(folder / "start.lock"),
            socket.create_server(("127.0.0.1", port or 0)) as listener,
        ):
            address = f"http://127.0.0.1:{listener.getsockname()[1]}"
            environment = os.environ | {
                "PREFECT_HOME": str(folder),
                "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "WARNING",  # Its console is the log.
                "PREFECT_SERVER_DATABASE_CONNECTION_URL": theirs
                or f"sqlite+aiosqlite:///{database}",
                "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": str(bool(port)),
                "PREFECT_SERVER_UI_ENABLED": str(bool(port)),
                "PREFECT_SERVER_UI_API_URL": "/api",  # Under whatever name the browser reaches it.
                "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(folder / "ui"),
                "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
                "PREFECT_SERVER_API_AUTH_STRING": login,
                # For the links in notifications. A user may have set it to the name of a proxy.
                "PREFECT_UI_URL": os.environ.get("PREFECT_UI_URL")
                or _prefect_ui(address if port else pages("prefect")),
                login_links.TOKEN_VARIABLE: token,
            }
            first = not (theirs or created.exists())
            if first:  # A database whose creation was cut short can never be migrated.
                for file in folder.glob(f"{database.name}*"):
                    file.unlink()
            console.print("Starting Prefect" + " (slow only the first time)" * first, style="dim")
            server = processes.child(
                "infra.services.prefect_server",
                str(listener.fileno()),
                "whole" if port else "api",
                grace_seconds=_STOP_SECONDS,
                pass_fds=[listener.fileno()],
                env=environment,
                stdout=stack.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
            )
            process = stack.enter_context(server)
            listener.close()
            if watch:
                watch(log, process)
            for module in _SLOW_IMPORTS:  # While the server is busy with its own.
                importlib.import_module(module)
            wait_until_healthy(f"{address}/api/health", process, log)
            if not theirs:
                created.touch()
        yield address


def is_healthy(url: str) -> bool:
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError), without_proxy.open(url, timeout=5):
        return True
    return False


def wait_until_healthy(url: str, process: subprocess.Popen[bytes], log: Path) -> None:
    polling = tenacity.Retrying(
        retry=tenacity.retry_if_result(lambda healthy: not healthy and process.poll() is None),
        wait=tenacity.wait_fixed(0.1),
        stop=tenacity.stop_after_delay(_START_SECONDS),
        retry_error_callback=lambda _: False,
    )
    if not polling(is_healthy, url):
        last = log.read_text().strip().splitlines()[-4:]
        raise InterruptedRunError("\n".join([f"A server did not start. {log} ends with:", *last]))
