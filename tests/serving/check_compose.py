"""`make check-compose`: the Compose file's own commands and health checks, as plain processes.

Its host names become loopback, its ports free ones, and its mounts temporary folders. PostgreSQL
is this machine's, set up as its image would do it. Nothing here builds or runs a container.
"""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import openai
import psycopg
import pytest
import requests

from tests.flows.support import BRIEF
from tests.ports import free_port
from tests.serving.compose_file import FOLDER, map_text, read_compose
from tests.serving.support import opened
from tests.stored.make_home import write_images

PASSWORD = "a/password@with:marks"
LOGIN = ("tessera", PASSWORD)
_INHERITED = ("PYTHONPATH", "TESSERA_TEST_CONNECTIONS", "OMP_NUM_THREADS")


def until(condition):
    deadline = time.monotonic() + 900
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(2)
    return found


@contextlib.contextmanager
def postgres(service, port, script):
    """Do what the image's entry point does with these variables, and with its first script."""
    initdb = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=""
    )
    assert initdb, "Install PostgreSQL, and put its initdb on PATH."
    programs = Path(initdb).resolve().parent
    variables = service["environment"]
    login = {"user": variables["POSTGRES_USER"], "password": variables["POSTGRES_PASSWORD"]}
    user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:

        def call(program, *arguments):
            line = [programs / program, "-D", f"{folder}/data", *arguments]
            subprocess.run(line, user=user, cwd=folder, check=True)

        Path(folder, "password").write_text(login["password"])
        if user:
            shutil.chown(folder, user)
        access = ["--username", login["user"], "--pwfile", "password", "--auth", "scram-sha-256"]
        call("initdb", *access, "--encoding", "UTF8")
        call("pg_ctl", "start", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {folder}")
        try:
            address = f"postgresql://127.0.0.1:{port}/postgres"
            with psycopg.connect(address, autocommit=True, **login) as server:
                server.execute(f"CREATE DATABASE {variables['POSTGRES_DB']}")
                server.execute(script)
            yield programs
        finally:
            call("pg_ctl", "stop", "-m", "fast")


class Stack:
    def __init__(self, folder, exits):
        self._folder = folder
        self._exits = exits
        self.ports = {each: str(free_port()) for each in ("4200", "5000", "5432", "8000", "8080")}
        self.processes = {}
        write_images(folder / "data" / "images")
        (folder / "data" / "models.py").write_text("raise SystemExit('the wrong module')")
        variables = {"TESSERA_PASSWORD": PASSWORD, "POSTGRES_PASSWORD": "p@ss/w:rd"}
        variables |= {"TESSERA_DATA": "/data", "TESSERA_MODEL": "birds"}
        compose = map_text(read_compose(variables), self._on_this_machine)
        self._services = compose["services"]
        script = compose["configs"]["databases"]["content"]
        database = postgres(self._services["postgres"], self.ports["5432"], script)
        programs = exits.enter_context(database)

        # A service has the image's variables and its own, and none of ours that could help it.
        (in_image,) = re.findall(r"^ENV (.*)", (FOLDER / "Dockerfile").read_text(), re.MULTILINE)
        pairs = (each.split("=") for each in in_image.split())
        self._variables = {name: self._on_this_machine(value) for name, value in pairs}
        self._variables |= {name: os.environ[name] for name in _INHERITED if name in os.environ}
        self._variables["HOME"] = str(folder)
        path = [str(Path(sys.executable).parent), str(programs), os.defpath]
        self._variables["PATH"] = os.pathsep.join(path)

    def up(self):
        """Start each service once its conditions hold, and wait until all are healthy."""
        for name, service in self._services.items():
            for other, how in service.get("depends_on", {}).items():
                if how["condition"] == "service_healthy":
                    self._wait_until_healthy(other)
                else:
                    assert self.processes[other].wait() == 0, self.log(other)
            if name != "postgres":
                self._start(name, service)
        for name, service in self._services.items():
            if "healthcheck" in service:
                self._wait_until_healthy(name)

    def down(self):
        """Stop the services in the opposite order, and return their exit statuses."""
        statuses = {}
        for name, process in reversed(self.processes.items()):
            process.terminate()
            statuses[name] = process.wait(300)
        return statuses

    def url(self, port):
        return f"http://127.0.0.1:{self.ports[str(port)]}"

    def log(self, name):
        return (self._folder / f"{name}.log").read_text()

    def _on_this_machine(self, text):
        text = re.sub(r"\b(4200|5000|5432|8000|8080)\b", lambda port: self.ports[port[0]], text)
        text = re.sub(r"(?<=[/@])(postgres|prefect)(?=:\d)|0\.0\.0\.0", "127.0.0.1", text)
        return re.sub(r"^/(data|tessera)\b", lambda path: f"{self._folder}{path[0]}", text)

    def _start(self, name, service):
        with (self._folder / f"{name}.log").open("w") as log:
            self.processes[name] = subprocess.Popen(
                shlex.split(service["command"]),
                env=self._variables | service["environment"],
                cwd=service["working_dir"],
                stdout=log,
                stderr=log,
            )
        self._exits.enter_context(self.processes[name])
        self._exits.callback(self.processes[name].kill)

    def _wait_until_healthy(self, name):
        def is_healthy():
            assert name == "postgres" or self.processes[name].poll() is None, self.log(name)
            _, *command = self._services[name]["healthcheck"]["test"]
            return not subprocess.run(command, env=self._variables, capture_output=True).returncode

        until(is_healthy)


@pytest.fixture
def stack(tmp_path):
    with contextlib.ExitStack() as exits:
        yield Stack(tmp_path, exits)


def test_a_deployments_run_ends_as_a_served_image(stack):
    stack.up()
    prefect, mlflow, server = (stack.url(port) for port in (4200, 5000, 8000))
    deployment = f"{prefect}/api/deployments/name/pipeline/default"
    model = f"{mlflow}/api/2.0/mlflow/registered-models/get?name=birds"
    for url in (deployment, model, f"{server}/v1/models"):
        assert requests.get(url).status_code == 401
    for name in ("prefect", "mlflow"):
        link = re.search(r"http\S+token=\w+", stack.log(name))[0]
        assert requests.get(link, allow_redirects=False).cookies
    assert requests.get(f"{server}/health").json() == {"status": "waiting"}

    # The other containers reach Prefect under the name of its service.
    found = requests.get(deployment, auth=LOGIN, headers={"Host": "prefect:4200"}).json()
    overrides = [*BRIEF, "data.image_size=16", "data.eval_fraction=0.3"]
    parameters = {"config": "smoke", "data": "images", "name": "birds", "overrides": overrides}
    start = f"{prefect}/api/deployments/{found['id']}/create_flow_run"
    run = requests.post(start, json={"parameters": parameters}, auth=LOGIN).json()["id"]

    def ending():
        state = requests.get(f"{prefect}/api/flow_runs/{run}", auth=LOGIN).json()["state"]
        return state["type"] in ("COMPLETED", "FAILED", "CRASHED") and state

    state = until(ending)
    assert state["type"] == "COMPLETED", state["message"]
    aliases = requests.get(model, auth=LOGIN).json()["registered_model"]["aliases"]
    assert aliases == [{"alias": "champion", "version": "1"}]
    until(lambda: requests.get(f"{server}/health").ok)
    client = openai.OpenAI(base_url=f"{server}/v1", api_key=PASSWORD, max_retries=0)
    reply = client.images.generate(model="birds", prompt="a red circle")
    assert (reply.model, opened(reply.data[0].b64_json).size) == ("models:/birds/1", (16, 16))

    assert stack.down() == dict.fromkeys(stack.processes, 0)
    for name in stack.processes:
        assert "Traceback" not in stack.log(name) and PASSWORD not in stack.log(name), name
