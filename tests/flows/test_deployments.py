"""A real Prefect server and worker, and an MLflow server, as `tessera up` starts them."""

import base64
import contextlib
import functools
import json
import os
import re
import socket
import sqlite3
import subprocess
import sys
import threading
import uuid

import psutil
import pytest
import requests
from playwright.sync_api import expect
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.devices.support import free_port
from tests.flows.support import assert_refuses_foreign_pages, chromium
from tests.flows.up import (
    aliases,
    api,
    artifacts,
    end_of,
    follow,
    logged_in,
    logs,
    settings,
    start,
    submit_form,
    until,
)
from tests.support import tessera, tessera_json


def test_runs_from_form_and_api_register_versions_and_a_worse_one_is_held_back(up, first, told):
    common = {"config": "smoke", "data": str(first.data), "name": "asked"}
    with logged_in(up) as page:
        run = submit_form(up, page, "pipeline/default", **common, overrides=settings(first))
    assert end_of(up, run)["type"] == "COMPLETED"
    shown = artifacts(up, run)
    assert "**is now the champion**" in shown["report"]
    assert {"data-report", "samples"} <= shown.keys()
    assert f"({up.mlflow}/#/experiments/" in shown["mlflow"]
    assert "?workflowType=machine_learning)" in shown["mlflow"]

    named = api(up, f"flow_runs/{run}")
    assert (named["name"], set(named["tags"])) == ("asked v1 promoted", {"asked", "v1", "promoted"})
    tracked = re.search("/runs/([0-9a-f]+)", shown["mlflow"])[1]
    tracked = up.http.get(f"{up.mlflow}/api/2.0/mlflow/runs/get", params={"run_id": tracked})
    assert tracked.json()["run"]["info"]["run_name"] == named["name"]
    assert f"{up.prefect}/v2/runs/flow-run/{run}" in tracked.text
    assert "Starting train_dalle." in logs(up, run, "Finished")

    worse = ["dalle.train.steps=1", "promote.min_samples=5", "evaluate.samples_per_prompt=1"]
    run = start(up, "pipeline/default", **common, overrides=settings(first) + worse)
    assert end_of(up, run)["type"] == "COMPLETED"
    assert "it is worse" in artifacts(up, run)["report"]
    assert aliases(up, "asked") == {"champion": 1, "challenger": 2}
    assert len(told("models:/asked/1 is the champion. It is the first")) == 1
    assert told("models:/asked/2 was held back")[0].endswith("it is worse.")

    run = start(
        up, "pipeline/default", **common, overrides=[*settings(first), "data.max_samples=9"]
    )
    assert end_of(up, run)["type"] == "FAILED"
    assert "The number of images fell from 54 to 9" in told("The data differ too much")[0]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"config": "small\n"}, 'No data were given. Fill in "data"'),
        ({"config": "smoke", "overrides": ["dalle.trian.steps=1"]}, "Did you mean dalle.train"),
    ],
)
def test_a_mistake_in_the_form_is_a_sentence_in_its_terms(up, parameters, message):
    state = end_of(up, run := start(up, "pipeline/default", **parameters))
    assert state["type"] == "FAILED" and message in state["message"]
    assert "Traceback" not in logs(up, run, "Finished in state")
    assert api(up, f"flow_runs/{run}")["name"] == f"{parameters['config'].strip()} failed"


def test_a_batch_takes_a_typed_prompt_and_shows_its_images_and_their_place(up, first, tmp_path):
    model = first.result["stages"]["register"]["uri"]
    run = start(up, "batch/default", model=model, prompts="a red circle\n", out=str(tmp_path))
    assert end_of(up, run)["type"] == "COMPLETED"
    shown = artifacts(up, run)
    assert str(tmp_path) in shown["answers"] and "`a red circle`" in shown["answers"]
    assert shown["images"].startswith("data:image/png")


@contextlib.contextmanager
def another_writer(up):
    """Prefect's database is locked for the first two seconds of this block."""
    file = up.home / "prefect" / "prefect.db"
    with contextlib.closing(sqlite3.connect(file, 60, check_same_thread=False)) as database:
        database.execute("BEGIN IMMEDIATE")
        (release := threading.Timer(2, database.rollback)).start()
        try:
            yield
        finally:
            release.join()


def test_a_click_counts_once_though_the_database_is_locked(up):
    deployment = api(up, "deployments/name/housekeeping/default")["id"]
    later = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2999-01-01T00:00:00Z"}}
    named = {"flow_runs": {"name": {"any_": ["patient"]}}}
    with another_writer(up):
        api(up, f"deployments/{deployment}/create_flow_run", {"name": "patient", "state": later})
    (run,) = api(up, "flow_runs/filter", named)
    with another_writer(up):
        api(up, f"flow_runs/{run['id']}", method="DELETE")
    assert api(up, "flow_runs/filter", named) == []


def test_the_servers_errors_reach_its_log(up):
    orphan = {"flow_id": str(uuid.uuid4())}
    assert up.http.post(f"{up.prefect}/api/flow_runs/", json=orphan).status_code == 409
    assert "FOREIGN KEY constraint failed" in (up.home / "prefect" / "up.log").read_text()


def test_cron_starts_a_run_and_another_is_skipped_while_it_goes(up, first, tmp_path):
    from flows.config import load_config

    (tmp_path / "photos").symlink_to(first.data)
    config = load_config("smoke", "photos", "timed", [*settings(first), "tensorboard=board"])
    (tmp_path / "timed.yaml").write_text(json.dumps(config.model_dump(mode="json")))
    schedule = ["--nightly", "timed.yaml", "--cron", "* * * * *", "--timezone", "Asia/Tokyo"]
    found = tessera_json("deploy", *schedule, env=up.env, cwd=tmp_path)
    assert "pipeline/nightly-timed" in found["deployments"]
    deployment = api(up, "deployments/name/pipeline/nightly-timed")
    assert deployment["schedules"][0]["schedule"]["timezone"] == "Asia/Tokyo"
    begun = {
        "deployment_id": {"any_": [deployment["id"]]},
        "state": {"type": {"any_": ["RUNNING"]}},
    }
    (run,) = until(lambda: api(up, "flow_runs/filter", {"flow_runs": begun}))
    assert end_of(up, start(up, "pipeline/nightly-timed"))["type"] == "CANCELLED"
    api(up, f"deployments/{deployment['id']}/pause_deployment", {})
    assert (run["auto_scheduled"], end_of(up, run["id"])["type"]) == (True, "COMPLETED")
    assert aliases(up, "timed") == {"champion": 1}
    assert list((tmp_path / "board").rglob("events.*"))  # Not lost with the worker's own folder.


def test_commands_use_the_server_while_it_is_up_and_a_second_is_refused(up, tmp_path, told):
    failed = {"flow_runs": {"state": {"type": {"any_": ["FAILED"]}}}}
    before = api(up, "flow_runs/count", failed)
    said = tessera("run", "smoke", "--data", tmp_path, env=up.env, status=2).stderr
    assert "Starting Prefect" not in said
    assert api(up, "flow_runs/count", failed) == before + 1
    assert told(": Failed. ")[0].startswith("pipeline/")
    assert "already running" in tessera("up", env=up.env, status=2).stderr


def test_foreign_pages_reach_neither_server(up):
    assert_refuses_foreign_pages(f"{up.prefect}/api/admin/version", auth=up.http.auth)
    assert_refuses_foreign_pages(f"{up.mlflow}/", auth=up.http.auth)
    events = f"ws{up.prefect.removeprefix('http')}/api/events/out"
    listen = functools.partial(connect, events, subprotocols=["prefect"], proxy=None)
    with listen(origin=up.prefect) as stream:
        assert stream.subprotocol == "prefect"
    with pytest.raises(InvalidStatus, match="403"), listen(origin="https://example.com"):
        pass


def test_without_the_password_neither_server_answers(up):
    assert up.home.stat().st_mode & 0o777 == 0o700
    assert (up.home / "password").stat().st_mode & 0o777 == 0o600
    assert requests.post(f"{up.prefect}/api/deployments/filter").status_code == 401
    assert requests.get(f"{up.mlflow}/api/2.0/mlflow/registered-models/search").status_code == 401
    events = f"ws{up.prefect.removeprefix('http')}/api/events/out"
    with connect(events, subprotocols=["prefect"], proxy=None) as stream:
        stream.send(json.dumps({"type": "auth", "token": None}))
        with pytest.raises(ConnectionClosed):
            while True:
                assert json.loads(stream.recv())["type"] == "auth_failure"
    # Every local port is sent the cookie, so it must not be enough to run commands.
    with requests.Session() as browser:
        assert browser.get(up.links[1]).ok
        assert browser.post(f"{up.prefect}/api/deployments/filter").status_code == 401


def test_each_printed_link_logs_a_new_browser_in(up):
    name = {"name": "made in a browser"}
    with chromium() as page:
        follow(page, up.links[1])
        page.goto(f"{up.mlflow}/#/experiments")
        page.get_by_test_id("create-experiment-button").click()
        page.get_by_placeholder("Input an experiment name").fill(name["name"])
        with page.expect_response("**/experiments/create") as created:
            page.get_by_role("dialog").get_by_role("button", name="Create").click()
        assert created.value.ok
    with chromium() as page:
        follow(page, up.links[0])
        page.get_by_role("link", name="Deployments").first.click()
        expect(page.get_by_text("housekeeping").first).to_be_visible()
        page.goto(f"{up.mlflow}/#/experiments")  # Where a run's links lead.
        expect(page.get_by_role("link", **name).first).to_be_visible()


def test_a_files_name_stays_text_in_a_notification_whose_link_opens_the_run(up, told, tmp_path):
    missing = tmp_path / "<!channel> @everyone [click](here) ![](leak.png)"
    run = start(up, "pipeline/default", config="smoke", data=str(missing))
    (message,) = told("!channel")
    assert not set(message) & set("<>@[]")
    assert message.endswith(f"\n{up.prefect}/v2/runs/flow-run/{run}")
    assert str(missing) in end_of(up, run)["message"]
    assert "Traceback" not in logs(up, run, "Finished in state")
    with chromium() as page:
        page.goto(message.split()[-1])  # It holds no secret, so a new browser has to log in.
        page.locator("input[type=password]").fill(":".join(up.http.auth))
        page.keyboard.press("Enter")
        expect(page.get_by_text(missing.name).first).to_be_visible()
        assert page.get_by_role("link", name="click", exact=True).count() == 0


def test_commands_and_programs_find_the_password_when_variables_name_the_servers(up, tmp_path):
    named = {
        "PREFECT_API_URL": f"{up.prefect}/api".replace("127.0.0.1", "localhost"),
        "MLFLOW_TRACKING_URI": up.mlflow,
        "PREFECT_API_AUTH_STRING": "",
        "http_proxy": f"http://127.0.0.1:{free_port()}",  # Which must not be sent the password.
        "no_proxy": "",
    }
    env = up.env | named
    assert tessera_json("deploy", env=env)["pool"] == "tessera"
    tessera("models", "list", env=env)
    program = f"from flows.housekeeping import housekeeping; housekeeping({str(tmp_path)!r})"
    called = {"flow_runs": {"deployment_id": {"is_null_": True}}}
    for variables in (env, up.env):
        before = api(up, "flow_runs/count", called)
        subprocess.run([sys.executable, "-c", program], env=os.environ | variables, check=True)
        assert api(up, "flow_runs/count", called) == before + 1


def test_the_password_is_in_no_other_file_and_on_no_command_line(up):
    """By now the home holds the logs, artifacts and databases of this module's runs."""
    password = up.http.auth[1]
    token = up.links[0].partition("token=")[2]
    secrets = [password.encode(), base64.b64encode(f"tessera:{password}".encode()), token.encode()]
    assert password not in str(up.links)
    for file in up.home.rglob("*"):
        if file.is_file() and file.name != "password":
            content = file.read_bytes()
            assert not any(each in content for each in secrets), file
    for process in psutil.process_iter(["cmdline"]):
        assert not any(each.decode() in str(process.info["cmdline"]) for each in secrets)


@pytest.mark.slow
def test_mistakes_are_named_before_anything_starts(tmp_path):
    from flows.deploy.deployments import declare
    from infra.errors import UserError

    env = {"TESSERA_HOME": tmp_path, "PREFECT_API_URL": ""}
    assert "no server to deploy to" in tessera("deploy", env=env, status=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as busy:
        ports = ["--prefect-port", free_port(), "--mlflow-port", busy.getsockname()[1]]
        assert "another with --mlflow-port" in tessera("up", *ports, env=env, status=2).stderr
    for arguments, message in [
        ((["small"], "0 2 * * *", "UTC"), "has no data.source"),
        ((["smoke"], "nightly", "UTC"), "not a cron line"),
        ((["smoke"], "0 2 * * *", "Paris"), "no time zone"),
    ]:
        with pytest.raises(UserError, match=message):
            declare(*arguments, None)
    assert declare([], "0 2 * * *", "UTC", "my-project")[-1].full_name == "reaper/default"


def test_a_nightly_run_that_rents_tpus_gets_a_reaper_unasked(tmp_path):
    from flows.deploy.deployments import declare

    compute = {"target": "tpu", "tpu": {"project": "birds", "zone": "us-west4-a", "type": "v5e-8"}}
    config = tmp_path / "nightly.yaml"
    values = {"name": "rented", "storage": "gs://bucket", "data": {"source": str(tmp_path)}}
    config.write_text(json.dumps(values | {"compute": compute}))

    def reapers(project):
        declared = declare([str(config)], "0 2 * * *", "UTC", project)
        return {each.name: each.parameters for each in declared if each.flow_name == "reaper"}

    assert reapers(None) == {"project-birds": {"project": "birds"}}
    assert reapers("birds") == {"default": {"project": "birds"}}
    assert reapers("fish").keys() == {"default", "project-birds"}
