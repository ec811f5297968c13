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

import psutil
import pytest
import requests
from playwright.sync_api import expect

from infra import tracking
from infra.tracking import registry
from tasks.evaluation.promotion import decisions
from tests.devices.support import free_port
from tests.flows.support import SETTINGS, chromium, survivors
from tests.support import TESSERA, tessera_here


def settings(first):
    """Those of the first run, so that only what a test changes is trained."""
    return [*SETTINGS, f"storage={Path(first.result['stages']['train_vae']['uri']).parents[1]}"]


@pytest.fixture(scope="session")
def databases():
    """Variables that name other databases than SQLite's."""
    return {}


class Up:
    """A `tessera up` in a process group of its own, which a test may stop and start again."""

    def __init__(self, home, databases):
        self.home = home
        self.mark = f"MARK_{uuid.uuid4().hex}"
        self.env = {"TESSERA_HOME": str(home), "PREFECT_HOME": str(home / "prefect")}
        self.env |= {"PREFECT_API_URL": "", "PREFECT_UI_URL": "", **databases}
        self.http = requests.Session()
        self.http.headers["Connection"] = "close"  # A server may drop one that has been idle.
        self._ports = ["--prefect-port", str(free_port()), "--mlflow-port", str(free_port())]

    def start(self):
        timing = {
            "PREFECT_WORKER_QUERY_SECONDS": "1",
            # So that no schedule fires by the luck of falling just after the scheduler's round.
            "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "3600",
        }
        self.process = subprocess.Popen(
            [TESSERA, "up", *self._ports],
            cwd=self.home,
            env=os.environ | self.env | timing | {self.mark: "1"},
            stdout=subprocess.PIPE,
            text=True,
            process_group=0,
        )
        self.links = [self.process.stdout.readline().split()[1] for _ in range(2)]
        self.prefect, self.mlflow = (link.partition("/?")[0] for link in self.links)
        made = (self.home / "password").read_text().strip()
        self.http.auth = ("tessera", self.env.get("TESSERA_PASSWORD", made))

    def stop(self, number):
        """Signal its whole group, as a terminal does, and check that it leaves nothing."""
        os.killpg(self.process.pid, number)
        self.process.communicate()
        assert (self.process.returncode, survivors(self.mark)) == (0, [])
        assert not (self.home / "services.json").exists()

    def lose_power(self):
        """Freeze all that it has started, so that none hears of another's end, and kill it."""
        command = psutil.Process(self.process.pid)
        started = [command, *command.children(recursive=True)]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in started:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
        self.process.communicate()
        assert survivors(self.mark) == []


@pytest.fixture(scope="session")
def up(tmp_path_factory, databases):
    home = tmp_path_factory.mktemp("up")
    home.chmod(0o755)  # As earlier releases left it.
    up = Up(home, databases)
    try:
        up.start()
        yield up
    finally:
        up.stop(signal.SIGTERM)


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


def leave_garbage(root):
    """Put in a storage root one byte that nothing needs, and return its folder."""
    left = root / "vae" / ("a" * 24)
    left.mkdir(parents=True)
    (left / "half").write_bytes(b"x")
    return left


def register(name, folder, is_promoted):
    """Add a version with no files, and decide on it as a run does."""
    client = tracking.client()
    if name not in registry.aliases():
        client.create_registered_model(name)
    version = registry.Version.of(client.create_model_version(name, str(folder)))
    decisions.decide(version, is_promoted, "So its run found.", "", f"# {name}")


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
        said = tessera_here("deploy", *blocks, env=up.env, status=2).stderr
        assert "no notification block slack" in said
        assert len(api(up, "automations/filter", {})) == 3
        yield lambda words: until(lambda: [each for each in messages if words in each])
        server.shutdown()


@contextlib.contextmanager
def logged_in(up):
    """A browser that has followed the link which `tessera up` printed."""
    with chromium() as page:
        page.set_default_timeout(120_000)
        # Without a GPU, a run's animated timeline would take a whole core.
        page.add_init_script("HTMLCanvasElement.prototype.getContext = () => null")
        follow(page, up.links[0])
        yield page


def submit_form(up, page, deployment, run_name=None, **fields):
    """Fill in a deployment's form, submit it, and return the run's ID."""
    found = api(up, f"deployments/name/{deployment}")
    page.goto(f"{up.prefect}/v2/deployments/deployment/{found['id']}/run")
    if run_name:
        page.get_by_role("textbox", name="Run Name").fill(run_name)
    form = page.get_by_role("tabpanel", name="Form")
    for field, value in fields.items():
        label = form.get_by_text(re.compile(rf"^{field}\s*(\(Optional\))?$"))
        if isinstance(value, list):
            add = label.locator("xpath=following::button[normalize-space()='Add item'][1]")
            for item in value:
                add.click()
                add.locator("xpath=preceding::*[self::textarea or self::input][1]").fill(item)
        else:
            label.locator("xpath=following::*[self::textarea or self::input][1]").fill(str(value))
    return submit(page)


def submit(page):
    with page.expect_response("**/create_flow_run") as submitted:
        page.get_by_role("button", name="Submit").click()
    assert submitted.value.status == 201
    return submitted.value.json()["id"]


def follow(page, link):
    """Prefect's page forgets the login if it is left while it is still checking that."""
    page.goto(link)
    expect(
        page.get_by_role("link", name=re.compile("Deployments|Experiments")).first
    ).to_be_visible()
