"""Prefect's server and worker and MLflow's server, for as long as `tessera up` runs."""

import contextlib
import os
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path

from filelock import Timeout

from infra import storage, tracking
from infra.errors import InterruptedRunError, UserError
from infra.progress import console
from infra.runtime import processes
from infra.services import addresses, embedded, login_links, secret

_STOP_SECONDS = 15


class WatchedProcesses:
    """Starts processes that are meant to keep running, and notices when one of them ends."""

    def __init__(self) -> None:
        self._processes: dict[Path, subprocess.Popen[bytes]] = {}  # By the paths of their logs.

    @contextlib.contextmanager
    def worker(self, pool: str, name: str, *options: str) -> Iterator[subprocess.Popen[bytes]]:
        """Run a worker for this block. Any run that it still has at the end is killed."""
        command = ["prefect", "worker", "start", "--pool", pool, "--name", name]
        command += ["--type", "process", "--install-policy", "never", *options]
        variables = {"PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "INFO"}
        with contextlib.ExitStack() as stack:
            yield self._processes[self._start(stack, "prefect-worker", command, variables)]

    def check(self) -> None:
        """Raise if one of the processes has ended, so that they can all be started again."""
        for log, process in self._processes.items():
            if process.poll() is not None:
                raise InterruptedRunError(f"A service has ended. See {log}.")

    def _start(
        self, stack: contextlib.ExitStack, name: str, command: list[str], variables: dict[str, str]
    ) -> Path:
        """Run `python -m COMMAND`, and return the path of its log."""
        log = storage.home() / f"{name}.log"
        child = processes.child(
            *command,
            grace_seconds=_STOP_SECONDS,
            env=os.environ | variables,
            cwd=storage.home(),
            stdout=stack.enter_context(log.open("w")),
            stderr=subprocess.STDOUT,
        )
        self._processes[log] = stack.enter_context(child)
        return log


class Services(WatchedProcesses):
    """Starts the two servers, which run until `stack` is closed."""

    def __init__(self, stack: contextlib.ExitStack, prefect_port: int, mlflow_port: int) -> None:
        super().__init__()
        token = login_links.new_token()

        # Commands keep writing to MLflow's database directly, and its server shows the same one.
        tracking.client()  # This creates it.
        console.print("Starting MLflow", style="dim")
        command = ["infra.services.mlflow_server", str(mlflow_port)]
        log = self._start(stack, "mlflow-server", command, {secret.TOKEN_VARIABLE: token})
        mlflow = f"http://127.0.0.1:{mlflow_port}"

        # If it ended unnoticed, the worker would send the password to whoever took its port.
        prefect = stack.enter_context(embedded.prefect_server(prefect_port, token, self._processes))
        stack.enter_context(embedded.using_prefect(prefect))
        embedded.wait_until_healthy(f"{mlflow}/health", self._processes[log], log)

        storage.write_json(str(addresses.file()), {"prefect": prefect, "mlflow": mlflow})
        stack.callback(addresses.file().unlink, missing_ok=True)
        self.prefect_link = login_links.link(prefect, token)
        self.mlflow_link = login_links.link(mlflow, token)


@contextlib.contextmanager
def running_services(prefect_port: int, mlflow_port: int) -> Iterator[Services]:
    """Check that the servers can be started, and keep them running for this block."""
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
            stack.enter_context(addresses.up_lock())
        except Timeout:
            raise UserError(f"`tessera up` is already running over {storage.home()}.") from None
        addresses.file().unlink(missing_ok=True)
        _check_free({"--prefect-port": prefect_port, "--mlflow-port": mlflow_port})
        yield Services(stack, prefect_port, mlflow_port)


def _check_free(ports: dict[str, int]) -> None:
    """Bind all the ports at once, which also refuses one port given for both servers."""
    with contextlib.ExitStack() as held:
        for flag, port in ports.items():
            try:
                held.enter_context(socket.create_server(("127.0.0.1", port)))
            except OSError as error:
                raise UserError(
                    f"Port {port} cannot be used ({os.strerror(error.errno or 0)}). Stop what is "
                    f"using it, or choose another with {flag}."
                ) from None
