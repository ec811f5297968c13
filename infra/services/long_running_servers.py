"""Prefect's server and worker and MLflow's server, for as long as `tessera up` runs."""

import contextlib
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from filelock import Timeout

from infra import storage, tracking
from infra.errors import InterruptedRunError, UserError
from infra.progress import console
from infra.runtime import processes
from infra.services import embedded, login_links, secret

_STOP_SECONDS = 15


class Services:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack
        self._processes: dict[Path, subprocess.Popen[bytes]] = {}
        self._token = login_links.new_token()
        self.addresses: dict[str, str] = {}

    def link(self, service: str) -> str:
        """Return the link that logs a browser in to the "prefect" or the "mlflow" server."""
        return login_links.link(self.addresses[service], self._token)

    def start_servers(self, prefect_port: int, mlflow_port: int) -> None:
        """Commands keep writing to MLflow's database directly. Its server shows the same one."""
        tracking.client()  # This creates it.
        console.print("Starting MLflow", style="dim")
        token = {login_links.TOKEN_VARIABLE: self._token}
        module = "infra.services.mlflow_server"
        log = self._start("mlflow-server", module, str(mlflow_port), **token)
        # If it ended unnoticed, the worker would send the password to whoever took its port.
        server = embedded.prefect_server(prefect_port, self._token, self._processes.__setitem__)
        prefect = self._stack.enter_context(server)
        self._stack.enter_context(embedded.using_prefect(prefect))
        self.addresses = {"prefect": prefect, "mlflow": f"http://127.0.0.1:{mlflow_port}"}
        embedded.wait_until_healthy(f"{self.addresses['mlflow']}/health", self._processes[log], log)
        storage.write_json(str(embedded.addresses_file()), self.addresses)
        self._stack.callback(embedded.addresses_file().unlink, missing_ok=True)

    def start_worker(self, pool: str) -> None:
        options = ["--pool", pool, "--type", "process", "--install-policy", "never"]
        logging = {"PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "INFO"}
        self._start("prefect-worker", "prefect", "worker", "start", *options, **logging)

    def watch(self) -> NoReturn:
        """Wait until one of them ends, so that whatever keeps them up can start them again."""
        while True:
            for log, process in self._processes.items():
                if process.poll() is not None:
                    raise InterruptedRunError(f"A service has ended. See {log}.")
            time.sleep(1)

    def _start(self, name: str, module: str, *arguments: str, **variables: str) -> Path:
        log = storage.home() / f"{name}.log"
        child = processes.child(
            module,
            *arguments,
            grace_seconds=_STOP_SECONDS,
            env=os.environ | variables,
            cwd=storage.home(),
            stdout=self._stack.enter_context(log.open("w")),
            stderr=subprocess.STDOUT,
        )
        self._processes[log] = self._stack.enter_context(child)
        return log


@contextlib.contextmanager
def standing_services(prefect_port: int, mlflow_port: int) -> Iterator[Services]:
    for name in ("PREFECT_API_URL", "MLFLOW_TRACKING_URI"):
        if (value := os.environ.get(name)) and not tracking.is_database(value):
            raise UserError(
                f"{name} is set, and `tessera up` starts servers of its own. Unset it, or use "
                "`tessera deploy` with yours."
            )
    embedded.configure()
    secret.password()  # So that trouble with it is reported here, and not in a server's log.
    os.environ["TESSERA_HOME"] = str(storage.home())  # Runs start in other folders.
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(embedded.up_lock())
        except Timeout:
            raise UserError(f"`tessera up` is already running over {storage.home()}.") from None
        embedded.addresses_file().unlink(missing_ok=True)
        _check_free({"--prefect-port": prefect_port, "--mlflow-port": mlflow_port})
        started = Services(stack)
        started.start_servers(prefect_port, mlflow_port)
        try:
            yield started
        finally:
            console.print("Stopping", style="dim")


def _check_free(ports: dict[str, int]) -> None:
    with contextlib.ExitStack() as held:
        for flag, port in ports.items():
            try:
                held.enter_context(socket.create_server(("127.0.0.1", port)))
            except OSError as error:
                raise UserError(
                    f"Port {port} cannot be used ({os.strerror(error.errno or 0)}). Stop what is "
                    f"using it, or choose another with {flag}."
                ) from None
