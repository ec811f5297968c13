"""Pausing, cancelling and losing a run: what the pages say is what the trainer does.

Starting a run and restarting the servers are slow, so the tests follow one night's training
through all of it, in their order. Each begins by getting it going, and so also works alone.
"""

import json
import re
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import requests
from playwright.sync_api import expect
from prefect.client.orchestration import get_client

from flows.config import load_config
from flows.execution.runs import flow
from infra.devices.compute import ComputeConfig
from infra.runtime import liveness
from infra.storage import leases
from tasks.jobs.job import Job
from tasks.jobs.stage_tasks import stage_task
from tasks.reporting import flow_run_id
from tests.flows.up import (
    api,
    artifacts,
    end_of,
    follow,
    leave_garbage,
    logged_in,
    logs,
    settings,
    start,
    until,
)
from tests.support import tessera, tessera_here

NIGHTLY = "pipeline/nightly-endless"


class Night:
    """A nightly deployment whose training never ends, and saves only when it is stopped."""

    def __init__(self, up, first, folder):
        self.up = up
        self.run = None
        self.root = Path(first.result["stages"]["train_vae"]["uri"]).parents[1]
        never = ["steps", "checkpoint_every", "eval_every"]
        changes = [*settings(first), *(f"dalle.train.{each}=1000000" for each in never)]
        config = load_config("smoke", str(first.data), "endless", changes)
        (folder / "endless.yaml").write_text(json.dumps(config.model_dump(mode="json")))
        options = ["--nightly", folder / "endless.yaml", "--cron", "0 0 29 2 *"]
        tessera_here("deploy", *options, env=up.env)

    def train(self):
        """Start a run unless one is under way, and wait until it is past its last checkpoint."""
        if not self.run or self.state() in ("Cancelled", "Crashed", "Suspended"):
            self.run = start(self.up, NIGHTLY)

        def has_advanced():
            assert self.state() not in ("Cancelled", "Crashed", "Failed")
            files = [job / "heartbeat.json" for job in self._jobs()]
            done = [json.loads(each.read_text())["done"] for each in files if each.exists()]
            return self.trainers() and done and done[0] > self.saved_step()

        until(has_advanced)

    def state(self):
        return api(self.up, f"flow_runs/{self.run}")["state_name"]

    def name(self):
        return api(self.up, f"flow_runs/{self.run}")["name"]

    def saved_step(self):
        saved = [each for job in self._jobs() for each in job.glob("checkpoints/*/manifest.json")]
        return max((int(each.parent.name.removeprefix("step-")) for each in saved), default=0)

    def trainers(self):
        return self._processes("tasks.jobs")

    def wait_until_stopped(self):
        until(lambda: not self.trainers() and not self._processes("prefect.engine"))

    def in_mlflow(self):
        url = f"{self.up.mlflow}/api/2.0/mlflow/runs/get"
        tracked = re.search("/runs/([0-9a-f]+)", artifacts(self.up, self.run)["mlflow"])[1]
        info = self.up.http.get(url, params={"run_id": tracked}).json()["run"]["info"]
        return info["run_name"], info["status"]

    def stages(self):
        found = api(self.up, "task_runs/filter", {"flow_runs": {"id": {"any_": [self.run]}}})
        return {each["state_type"] for each in found}

    def open(self, page):
        page.goto(f"{self.up.prefect}/v2/runs/flow-run/{self.run}")

    def press(self, page, action, seconds=None):
        """Choose from the menu on the run's page, and confirm."""
        if self.run not in page.url or not page.get_by_text(self.state(), exact=True).count():
            self.open(page)
        page.get_by_role("button", name="Open menu").first.click()
        page.get_by_role("menuitem", name=action).click()
        if seconds:
            page.get_by_label("Timeout (seconds)").fill(str(seconds))
        button = f"{action} Flow Run" if action in ("Pause", "Cancel") else action
        with page.expect_response(re.compile("/(set_state|resume)$")) as answer:
            page.get_by_role("button", name=button, exact=True).click()
        assert answer.value.ok

    def expect_page_to_say(self, page, state):
        self.open(page)
        expect(page.get_by_text(state, exact=True).first).to_be_visible()

    def _jobs(self):
        described = self.root.glob("jobs/dalle-*/job.json")
        return [each.parent for each in described if '"steps": 1000000' in each.read_text()]

    def _processes(self, module):
        found = psutil.process_iter(["environ", "cmdline"])
        ours = [each for each in found if self.up.mark in (each.info["environ"] or {})]
        return [each for each in ours if module in (each.info["cmdline"] or [])]


@pytest.fixture(scope="module")
def night(up, first, tmp_path_factory):
    return Night(up, first, tmp_path_factory.mktemp("night"))


@pytest.fixture(scope="module")
def page(up):
    with logged_in(up) as page:
        yield page


@pytest.fixture
def browser(page):
    return page.context.browser


def test_the_card_shows_the_time_left_whole_and_mlflow_leads_back_to_the_same_ui(night, page, up):
    night.train()
    progress = {"artifacts": {"flow_run_id": {"any_": [night.run]}, "type": {"any_": ["progress"]}}}
    until(lambda: " left" in str(api(up, "artifacts/filter", progress)))
    night.open(page)
    page.get_by_role("tab", name="Artifacts").click()
    left = page.get_by_text(re.compile(r"^\d+:\d\d:\d\d left$"))
    expect(left).to_be_visible()
    assert left.evaluate("line => line.scrollWidth <= line.clientWidth")

    page.goto(re.search(r"\((http.*)\)", artifacts(up, night.run)["mlflow"])[1])
    link = page.get_by_role("link", name="Logs in Prefect")
    assert link.get_attribute("href") == f"{up.prefect}/v2/runs/flow-run/{night.run}"
    page.goto(f"{up.prefect}/runs/flow-run/{night.run}")  # As earlier releases wrote it.
    expect(page.get_by_role("button", name="Open menu").first).to_be_visible()
    assert page.url.startswith(f"{up.prefect}/v2/runs/flow-run/{night.run}")


def test_pause_saves_and_stops_the_trainer_and_resume_goes_on_from_there(night, page, up):
    night.train()
    before = night.saved_step()
    night.press(page, "Pause")
    night.wait_until_stopped()
    night.expect_page_to_say(page, "Suspended")
    step = night.saved_step()
    assert step > before
    assert night.in_mlflow() == ("endless stopped", "KILLED")
    assert f"The checkpoint at step {step:,} is kept" in logs(up, night.run, "state Suspended")
    until(lambda: "RUNNING" not in night.stages())

    night.press(page, "Resume")
    night.train()
    logs(up, night.run, f"Resuming from the checkpoint at step {step}.")
    assert (night.state(), night.in_mlflow()) == ("Running", ("endless", "RUNNING"))


def test_ctrl_c_saves_and_the_run_is_crashed_and_can_be_retried(night, page, up):
    night.train()
    before = night.saved_step()
    up.stop(signal.SIGINT)
    step = night.saved_step()
    assert step > before
    up.start()
    night.expect_page_to_say(page, "Crashed")
    message = end_of(up, night.run)["message"]
    assert message.startswith("Its worker was shut down.") and f"step {step:,} is kept" in message
    assert (night.name(), night.in_mlflow()) == ("endless crashed", ("endless crashed", "KILLED"))
    assert "Traceback" not in logs(up, night.run, "Finished in state Crashed")

    night.press(page, "Retry")
    night.train()
    logs(up, night.run, f"Resuming from the checkpoint at step {step}.")
    assert night.name() == "endless"


def planted(up, state, token):
    """A run in this state, as the process with that token would have left it."""
    pipeline = api(up, "flows/name/pipeline")["id"]
    run = api(up, "flow_runs/", {"flow_id": pipeline, "state": {"type": state}})
    labels = {"tessera.process": token, "tessera.state": run["state_id"]}
    api(up, f"flow_runs/{run['id']}/labels", labels, "PATCH")
    return run["id"]


@pytest.fixture(scope="module")
def power_cut(night, up, page):
    """The restart that follows it also has a new password, and a schedule that was set before."""
    night.train()
    old = SimpleNamespace(link=up.links[1], password=up.http.auth[1])
    path = f"deployments/{api(up, 'deployments/name/housekeeping/default')['id']}"
    alone = {"concurrency_limit": 1, "concurrency_options": {"collision_strategy": "CANCEL_NEW"}}
    api(up, path, {"parameters": {"storage": str(up.home / "tidy")}, **alone}, "PATCH")
    leave_garbage(up.home / "tidy")
    api(up, f"{path}/pause_deployment", {})
    (schedule,) = api(up, f"{path}/schedules", [{"schedule": {"interval": 10}}])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TESSERA_HOME", str(up.home))
        with liveness.living_token() as living:
            runs = {"alive": planted(up, "RUNNING", living)}
            runs["elsewhere"] = planted(up, "RUNNING", uuid.uuid4().hex)
            with liveness.living_token() as dying:
                runs["cancelling"] = planted(up, "CANCELLING", dying)
                up.lose_power()
            up.env["TESSERA_PASSWORD"] = "sesame"
            up.start()
            states = {name: api(up, f"flow_runs/{run}")["state_name"] for name, run in runs.items()}
    follow(page, up.links[0])
    return SimpleNamespace(runs=runs, states=states, old=old, path=path, schedule=schedule["id"])


def test_after_a_power_cut_only_the_dead_runs_are_ended(power_cut, night, page, up):
    expected = {"alive": "Running", "elsewhere": "Running", "cancelling": "Cancelled"}
    assert power_cut.states == expected
    night.expect_page_to_say(page, "Crashed")
    assert (night.name(), night.in_mlflow()) == ("endless crashed", ("endless crashed", "KILLED"))
    assert "RUNNING" not in night.stages()
    page.goto(re.search(r"\((http.*)\)", artifacts(up, night.run)["mlflow"])[1])
    expect(page.get_by_text("Killed")).to_be_visible()
    assert api(up, f"flow_runs/{power_cut.runs['elsewhere']}")["state_name"] == "Running"


def test_a_run_that_dies_while_the_servers_are_up_is_ended_and_reported(up, told, monkeypatch):
    monkeypatch.setenv("TESSERA_HOME", str(up.home))
    with liveness.living_token() as token:
        run = planted(up, "RUNNING", token)
    assert end_of(up, run)["type"] == "CRASHED"
    assert "Its process was killed" in told(run)[0]


def test_a_schedule_from_the_ui_fires_after_a_restart(power_cut, up):
    path = power_cut.path
    assert api(up, path)["paused"]
    api(up, f"{path}/resume_deployment", {})
    begun = {"type": {"any_": ["PENDING", "RUNNING", "COMPLETED"]}}
    wanted = {"created_by": {"id_": [power_cut.schedule]}, "state": begun}
    run = until(lambda: api(up, "flow_runs/filter", {"flow_runs": wanted}))[0]
    api(up, f"{path}/schedules/{power_cut.schedule}", method="DELETE")
    assert end_of(up, run["id"])["type"] == "COMPLETED"
    assert str(up.home / "tidy") in artifacts(up, run["id"])["garbage"]


def test_after_a_restart_only_the_new_password_works(power_cut, up, browser):
    assert requests.get(power_cut.old.link).status_code == 401
    for url in (f"{up.prefect}/api/admin/version", f"{up.mlflow}/"):
        assert requests.get(url).status_code == 401
        assert requests.get(url, auth=("tessera", power_cut.old.password)).status_code == 401
    assert "password" in tessera("deploy", env=up.env | {"TESSERA_PASSWORD": ""}, status=2).stderr
    with browser.new_page(http_credentials={"username": "tessera", "password": "sesame"}) as page:
        page.goto(f"{up.prefect}/v2/deployments")
        page.locator("input[type=password]").fill("tessera:sesame")
        page.keyboard.press("Enter")
        expect(page.get_by_text("housekeeping").first).to_be_visible()
        page.goto(f"{up.mlflow}/#/experiments")
        expect(page.get_by_role("link", name="Default", exact=True).first).to_be_visible()


def test_the_next_night_starts_and_a_pause_ends_when_its_time_is_up(night, page, up):
    night.train()
    before = night.saved_step()
    night.press(page, "Pause", seconds=5)
    step = until(lambda: night.saved_step() > before and night.saved_step())
    logs(up, night.run, f"Resuming from the checkpoint at step {step}.")
    assert night.state() == "Running"


def test_cancel_saves_and_stops_the_trainer(night, page, up):
    night.train()
    before = night.saved_step()
    held = len(leases.live(str(night.root), "run"))  # With the one that the power cut has left.
    night.press(page, "Cancel")
    night.wait_until_stopped()
    night.expect_page_to_say(page, "Cancelled")
    assert night.saved_step() > before
    said = logs(up, night.run, "Finished in state Cancelled")
    assert "state Running" not in said and "Crash detected" not in said and "Traceback" not in said
    assert len(leases.live(str(night.root), "run")) == held - 1


def test_cancel_straight_after_pause_leaves_nothing_running(night, page):
    night.train()
    before = night.saved_step()
    night.press(page, "Pause")
    night.press(page, "Cancel")
    night.wait_until_stopped()
    night.expect_page_to_say(page, "Cancelled")
    assert night.saved_step() > before
    assert night.in_mlflow() == ("endless stopped", "KILLED")


def test_ctrl_c_in_a_command_cancels_its_run_and_reaches_the_caller(services):
    @stage_task
    def interrupted():
        runs.append(flow_run_id())
        raise KeyboardInterrupt

    runs = []
    with pytest.raises(KeyboardInterrupt):
        flow("interrupted")(lambda: interrupted())()
    with get_client(sync_client=True) as client:
        run = client.read_flow_run(runs[0])
    assert (run.state_name, run.name) == ("Cancelled", "stopped")


def test_a_job_that_has_nothing_to_save_ends_at_once(tmp_path):
    job = Job(str(tmp_path), "tokens", "key", {}, {}, {}, {}, ComputeConfig())
    with subprocess.Popen([sys.executable, "-m", "tasks.jobs", job.write()]) as process:
        while process.poll() is None and not Path(job.url("heartbeat.json")).exists():
            time.sleep(0.01)
        process.terminate()
    assert process.returncode == -signal.SIGTERM
