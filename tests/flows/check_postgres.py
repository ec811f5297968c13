"""`make check-postgres`: the deployments' tests, with both servers on a PostgreSQL of their own."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest

from tests.devices.support import free_port
from tests.flows.test_deployments import (  # noqa: F401
    test_cron_starts_a_run_and_another_is_skipped_while_it_goes,
    test_runs_from_form_and_api_register_versions_and_a_worse_one_is_held_back,
)


@pytest.fixture(scope="session")
def databases():
    found = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=""
    )
    assert found, "Install PostgreSQL, and put its initdb on PATH."
    user, port = "nobody" if os.geteuid() == 0 else None, free_port()  # It refuses to run as root.
    address = f"tessera@127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as folder:

        def call(program, *arguments):
            line = [Path(found).with_name(program), "-D", f"{folder}/data", *arguments]
            subprocess.run(line, user=user, cwd=folder, check=True)

        if user:
            shutil.chown(folder, user)
        call("initdb", "--username", "tessera", "--auth", "trust", "--encoding", "UTF8")
        call("pg_ctl", "start", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {folder}")
        try:
            with psycopg.connect(f"postgresql://{address}/postgres", autocommit=True) as server:
                for name in ("prefect", "mlflow"):
                    server.execute(f"CREATE DATABASE {name}")
            yield {
                "PREFECT_SERVER_DATABASE_CONNECTION_URL": f"postgresql+asyncpg://{address}/prefect",
                "MLFLOW_TRACKING_URI": f"postgresql+psycopg://{address}/mlflow",
            }
            for name, table in {"prefect": "flow_run", "mlflow": "model_versions"}.items():
                with psycopg.connect(f"postgresql://{address}/{name}") as database:
                    assert database.execute(f"SELECT count(*) FROM {table}").fetchone()[0] >= 3
        finally:
            call("pg_ctl", "stop", "-m", "fast")
