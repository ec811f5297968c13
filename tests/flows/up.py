"""The servers and the worker of `tessera up`, which all the tests of its pages share."""

import contextlib
import http.server
import json
import os
import re
import signal
import subprocess
import threading
import time
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests
from playwright.sync_api import expect

from tests.devices.support import free_port
from tests.flows.support import SETTINGS, survivors
from tests.support import TESSERA, tessera


def settings(first):
    """Those of the first run, so that only what a test changes is trained."""
    return [*SETTINGS, f"storage={Path(first.result['stages']['train_vae']['uri']).parents[1]}"]


@pytest.fixture(scope="session")
def databases():
    """Variables that name other databases than SQLite's."""
    return {}


@pytest.fixture(scope="session")
def up(tmp_path_factory, databases):
    home = tmp_path_factory.mktemp("up")
    mark = f"MARK_{uuid.uuid4().hex}"
    env = {"TESSERA_HOME": str(home), "PREFECT_HOME": str(home / "prefect"), "PREFECT_API_URL": ""}
    env |= databases
    home.chmod(0o755)  # As earlier releases left it.
    quick = {
        "PREFECT_WORKER_QUERY_SECONDS": "1",
        "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "2",
    }
    ports = ["--prefect-port", str(free_port()), "--mlflow-port", str(free_port())]
    command = [TESSERA, "up", *ports]
    up = SimpleNamespace(env=env, home=home, mark=mark, http=requests.Session())
    up.http.headers["Connection"] = "close"  # A server may drop one that has been idle.

    @contextlib.contextmanager
    def running():
        options = {"env": os.environ | env | quick | {mark: "1"}, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, cwd=home, text=True, **options) as process:
            try:
                up.links = [process.stdout.readline().split()[1] for _ in range(2)]
                up.prefect, up.mlflow = (link.partition("/?")[0] for link in up.links)
                password = env.get("TESSERA_PASSWORD") or (home / "password").read_text().strip()
                up.http.auth = ("tessera", password)
                yield
            finally:
                process.send_signal(signal.SIGINT)
                process.communicate()
        assert (process.returncode, survivors(mark)) == (0, [])
        assert not (home / "services.json").exists()

    def restart_with(password):
        stack.close()
        env["TESSERA_PASSWORD"] = password
        stack.enter_context(running())

    up.restart_with = restart_with
    with contextlib.ExitStack() as stack:
        stack.enter_context(running())
        yield up


def api(up, path, body=None, method=None):
    """Like Prefect's UI, this asks only once."""
    method, url = method or ("GET" if body is None else "POST"), f"{up.prefect}/api/{path}"
    response = up.http.request(method, url, json=body)
    assert response.ok, response.text
    return response.json() if response.content else None


def start(up, deployment, **parameters):
    found = api(up, f"deployments/name/{deployment}")
    return api(up, f"deployments/{found['id']}/create_flow_run", {"parameters": parameters})["id"]


def until(condition):
    deadline = time.monotonic() + 400
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.5)
    return found


def end_of(up, run):
    until(
        lambda: (
            api(up, f"flow_runs/{run}")["state_type"]
            in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")
        )
    )
    return api(up, f"flow_runs/{run}")["state"]


def aliases(up, name):
    found = up.http.get(f"{up.mlflow}/api/2.0/mlflow/registered-models/get", {"name": name}).json()
    return {each["alias"]: int(each["version"]) for each in found["registered_model"]["aliases"]}


def artifacts(up, run):
    found = api(up, "artifacts/filter", {"artifacts": {"flow_run_id": {"any_": [run]}}})
    return {each["key"]: each["data"] for each in found}


def logs(up, run, last):
    """All its lines, once the one with `last` in it has arrived."""

    def read():
        found = api(up, "logs/filter", {"logs": {"flow_run_id": {"any_": [run]}}})
        text = "\n".join(each["message"] for each in found)
        return text if last in text else None

    return until(read)


@pytest.fixture(scope="session")
def told(up):
    """What a notification block has been sent."""
    messages = []

    class Webhook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            messages.append(
                json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"]
            )
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Webhook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        kind = api(up, "block_types/slug/custom-webhook")["id"]
        schemas = api(
            up, "block_schemas/filter", {"block_schemas": {"block_type_id": {"any_": [kind]}}}
        )
        url = f"http://127.0.0.1:{server.server_port}"
        block = {"name": "team", "block_type_id": kind, "block_schema_id": schemas[0]["id"]}
        block["data"] = {"name": "team", "url": url, "json_data": {"text": "{{body}}"}}
        api(up, "block_documents/", block)
        blocks = ["--notify", "custom-webhook/team"] * 2 + ["--notify", "slack-webhook/none"]
        assert (
            "no notification block slack" in tessera("deploy", *blocks, env=up.env, status=2).stderr
        )
        assert len(api(up, "automations/filter", {})) == 3
        yield lambda words: until(lambda: [each for each in messages if words in each])
        server.shutdown()


def follow(page, link):
    """Prefect's page forgets the login if it is left while it is still checking that."""
    page.goto(link)
    expect(
        page.get_by_role("link", name=re.compile("Deployments|Experiments")).first
    ).to_be_visible()
