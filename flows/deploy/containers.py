"""`python -m flows.deploy.containers SERVICE HOST PORT` runs one part of `tessera up` by itself.

The service is prefect, mlflow or worker, of which the last listens only for its health check.
`infra/containers/compose.yaml` gives each of them a container.
"""

import contextlib
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

from infra import tracking
from infra.errors import InterruptedRunError, UserError
from infra.services import embedded, login_links, secret
from infra.services.long_running_servers import WatchedProcesses


def _run_prefect(host: str, port: int) -> None:
    token = login_links.new_token()
    watched: dict[Path, subprocess.Popen[bytes]] = {}
    with embedded.prefect_server(port, token, watched, host) as address:
        print(f"Prefect: {login_links.link(address, token)}", flush=True)
        ((log, process),) = watched.items()
        process.wait()
        raise InterruptedRunError(f"Prefect's server has ended. See {log}.")


def _run_mlflow(host: str, port: int) -> None:
    tracking.client()  # This creates its tables.
    token = login_links.new_token()
    os.environ[secret.TOKEN_VARIABLE] = token
    print(f"MLflow: {login_links.link(f'http://127.0.0.1:{port}', token)}", flush=True)
    sys.argv[1:] = [str(port), host]
    runpy.run_module("infra.services.mlflow_server", run_name="__main__")


def _run_worker(host: str, port: int) -> None:
    """Supervise it as `tessera up` does, so that a container which stops leaves no run behind."""
    os.environ["PREFECT_WORKER_WEBSERVER_HOST"] = host
    os.environ["PREFECT_WORKER_WEBSERVER_PORT"] = str(port)
    from flows.deploy.deployments import POOL
    from flows.deploy.supervision import running_worker, supervise

    processes = WatchedProcesses()
    with embedded.prefect_api(), running_worker(processes, POOL, "--with-healthcheck"):
        supervise(processes)


def main() -> None:
    service, host, port = sys.argv[1:]
    run = {"prefect": _run_prefect, "mlflow": _run_mlflow, "worker": _run_worker}[service]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    embedded.configure()
    try:
        with contextlib.suppress(KeyboardInterrupt):
            run(host, int(port))
    except (UserError, InterruptedRunError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
