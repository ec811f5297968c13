"""Registering the deployments again, as each start of `tessera up` does, and refusals of it."""

import http.server
import json
import os
import threading
import uuid

import pytest
import requests

from flows.deploy.deployments import declare, register
from infra.errors import UserError
from infra.services import secret
from tests.flows.support import assert_refuses_foreign_pages
from tests.support import tessera

TWO = "0 2 * * *"
FOUR = "0 4 * * *"


def api(method, path, body=None):
    url = f"{os.environ['PREFECT_API_URL']}/{path}"
    response = requests.request(method, url, json=body, auth=(secret.USER, secret.password()))
    assert response.ok, response.text
    return response.json() if response.content else None


class Nightly:
    """A nightly deployment of a test's own, which the test edits as Prefect's UI does."""

    def __init__(self, folder):
        self.name = f"m{uuid.uuid4().hex[:8]}"
        self.folder = folder
        self.path = f"deployments/{self.deploy()['id']}"

    def deploy(self, cron=TWO, file="a.yaml", pool="tessera"):
        config = self.folder / file
        config.write_text(json.dumps({"name": self.name, "data": {"source": "images"}}))
        register(declare([str(config)], cron, "UTC", None, pool)[-1:], pool)
        return self.read()

    def read(self):
        return api("GET", f"deployments/name/pipeline/nightly-{self.name}")

    def edit_schedule(self, **changes):
        api("PATCH", f"{self.path}/schedules/{self.read()['schedules'][0]['id']}", changes)


@pytest.fixture
def nightly(services, tmp_path):
    return Nightly(tmp_path)


def crons(deployment):
    return sorted((each["schedule"]["cron"], each["active"]) for each in deployment["schedules"])


@pytest.mark.parametrize("has_record", [True, False], ids=["with a record", "without a record"])
def test_all_that_a_person_set_is_kept(nightly, has_record, capsys):
    env = nightly.read()["job_variables"]["env"] if has_record else {}
    edits = {
        "parameters": {"config": "small", "overrides": ["seed=3"], "until": "evaluate"},
        "description": "Ours",
        "tags": ["birds"],
        "concurrency_limit": 2,
        "concurrency_options": {"collision_strategy": "ENQUEUE"},
        "job_variables": {"env": env | {"TESSERA_CACHE_GB": "5"}, "stream_output": False},
        "work_pool_name": "tessera",
        "work_queue_name": "urgent",
        "paused": True,
    }
    api("PATCH", nightly.path, edits)
    nightly.edit_schedule(schedule={"cron": "30 3 * * *"}, active=False)
    hourly = {"schedule": {"interval": 3600}, "parameters": {"until": "shard"}}
    api("POST", f"{nightly.path}/schedules", [hourly])
    before = nightly.read()
    nightly.deploy()
    after = nightly.deploy()
    assert after["job_variables"]["env"]["TESSERA_CACHE_GB"] == "5"
    for each in (before, after):
        del each["updated"], each["job_variables"]["env"]
    assert after == before
    assert "keeps its schedule" in capsys.readouterr().err


def test_a_deleted_schedule_stays_deleted(nightly):
    api("DELETE", f"{nightly.path}/schedules/{nightly.read()['schedules'][0]['id']}")
    assert crons(nightly.deploy()) == []
    assert crons(nightly.deploy(FOUR)) == [(FOUR, True)]


def test_a_changed_option_takes_effect_and_changes_nothing_else(nightly, tmp_path, monkeypatch):
    nightly.edit_schedule(active=False)
    api("POST", f"{nightly.path}/schedules", [{"schedule": {"cron": "0 9 * * *"}}])
    api("PATCH", nightly.path, {"parameters": nightly.read()["parameters"] | {"overrides": []}})
    monkeypatch.chdir(tmp_path)
    after = nightly.deploy(FOUR, "b.yaml", pool=nightly.name)
    assert crons(after) == [(FOUR, False), ("0 9 * * *", True)]
    assert after["parameters"] == {"config": str(tmp_path / "b.yaml"), "overrides": []}
    assert after["work_pool_name"] == nightly.name
    assert after["job_variables"]["env"]["TESSERA_WORKING_FOLDER"] == str(tmp_path)


def test_a_server_that_is_not_ours_is_never_sent_the_password():
    logins = []

    class Stranger(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            logins.append(self.headers["Authorization"])
            self.send_response(200 if self.path.endswith("/health") else 401)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Stranger) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {
            "PREFECT_API_URL": f"http://127.0.0.1:{server.server_port}/api",
            "PREFECT_API_AUTH_STRING": "",
            "TESSERA_PASSWORD": "sesame",
        }
        try:
            assert "PREFECT_API_AUTH_STRING" in tessera("deploy", env=env, status=2).stderr
        finally:
            server.shutdown()
    assert set(logins) == {None}


def test_the_embedded_server_refuses_strangers_and_foreign_pages(services):
    assert requests.post(f"{os.environ['PREFECT_API_URL']}/flow_runs/filter").status_code == 401
    assert_refuses_foreign_pages(f"{os.environ['PREFECT_API_URL']}/health")


def test_prefect_clouds_refusal_of_a_process_pool_is_explained():
    class FreePlan(http.server.BaseHTTPRequestHandler):
        def answer(self, status, detail):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps({"detail": detail}).encode())

        def do_GET(self):
            self.answer(404, "Not Found")

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.answer(403, "Your plan does not support hybrid or push work pools.")

    from prefect.settings import temporary_settings

    with http.server.HTTPServer(("127.0.0.1", 0), FreePlan) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {
            "PREFECT_API_URL": f"http://127.0.0.1:{server.server_port}/api",
            "PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED": False,
        }
        try:
            with (
                temporary_settings(settings),
                pytest.raises(UserError, match=r"does not support hybrid.*free plan.*tessera up"),
            ):
                register([])
        finally:
            server.shutdown()
