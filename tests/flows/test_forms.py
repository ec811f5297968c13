"""The deployments' forms in Prefect's pages, filled in by a browser."""

import datetime
import re

from playwright.sync_api import expect

from tests.flows.up import (
    api,
    artifacts,
    end_of,
    leave_garbage,
    logged_in,
    logs,
    register,
    settings,
    submit,
    submit_form,
    until,
)


def test_the_sweeps_form_compares_its_runs_and_a_typed_name_stays(up, first, tmp_path):
    form = {"config": "smoke", "vary": ["sampling.guidance=1,3"], "data": first.data}
    form |= {"overrides": [*settings(first), "evaluate.samples_per_prompt=1"], "out": tmp_path}
    with logged_in(up) as page:
        run = submit_form(up, page, "sweep/default", "by-hand", **form)
        assert end_of(up, run)["type"] == "COMPLETED"
        page.goto(f"{up.prefect}/v2/runs/flow-run/{run}")
        expect(page.get_by_text("Completed").first).to_be_visible()
        expect(page.get_by_text("Beginning flow run 'by-hand'")).to_be_visible()
    assert api(up, f"flow_runs/{run}")["name"] == "by-hand"
    assert {"1", "3"} == set(re.findall(r"guidance=(\d)", artifacts(up, run)["report"]))
    assert list(tmp_path.glob("*.png"))


def test_the_older_form_evaluates_a_model_and_its_random_name_is_replaced(up, first):
    deployment = api(up, "deployments/name/evaluation/default")["id"]
    model = first.result["stages"]["register"]["uri"]
    with logged_in(up) as page:
        page.goto(f"{up.prefect}/deployments/deployment/{deployment}/run")
        page.locator("form textarea").first.fill(model)
        run = submit(page)
    assert end_of(up, run)["type"] == "COMPLETED"
    assert api(up, f"flow_runs/{run}")["name"].endswith(" evaluation done")
    assert "samples" in artifacts(up, run)


def test_a_comparisons_name_and_a_missing_versions_error_give_versions(up, monkeypatch, tmp_path):
    for name, value in up.env.items():
        monkeypatch.setenv(name, value)
    register("lone", tmp_path, is_promoted=True)
    models = ["models:/lone/8", "models:/lone/1"]
    with logged_in(up) as page:
        run = submit_form(up, page, "comparison/default", models=models)
        assert end_of(up, run)["type"] == "FAILED"
        logs(up, run, "Finished in state")
        page.goto(f"{up.prefect}/v2/runs/flow-run/{run}")
        expect(page.get_by_text("lone v8 compared with v1 failed").first).to_be_visible()
        expect(page.get_by_text("The versions of lone are: 1 @champion.").first).to_be_visible()


def test_housekeepings_form_lists_and_removes_nothing_unless_told_to(up, tmp_path):
    left = leave_garbage(tmp_path)
    with logged_in(up) as page:
        run = submit_form(up, page, "housekeeping/default", storage=tmp_path, keep_days=0)
    assert end_of(up, run)["type"] == "COMPLETED"
    assert "Would remove 1 byte" in artifacts(up, run)["garbage"]
    assert left.exists()


def test_a_schedule_that_is_due_seconds_after_it_is_saved_fires(up, tmp_path):
    leave_garbage(tmp_path)
    deployment = api(up, "deployments/name/housekeeping/default")["id"]
    with logged_in(up) as page:
        page.goto(f"{up.prefect}/v2/deployments/deployment/{deployment}")
        page.get_by_role("button", name="Schedule", exact=True).click()
        page.get_by_role("tab", name="Cron").click()
        page.get_by_role("dialog").get_by_role("textbox").first.fill("* * * * *")
        page.get_by_role("dialog").locator("textarea").first.fill(str(tmp_path))
        with page.expect_response("**/schedules") as saved:
            page.get_by_role("button", name="Save").click()
        (schedule,) = saved.value.json()
    scheduled = {"flow_runs": {"created_by": {"id_": [schedule["id"]]}}}
    scheduled["sort"] = "EXPECTED_START_TIME_ASC"
    run = until(lambda: api(up, "flow_runs/filter", scheduled))[0]
    ending = end_of(up, run["id"])
    api(up, f"deployments/{deployment}/schedules/{schedule['id']}", method="DELETE")
    assert ending["type"] == "COMPLETED"
    when = datetime.datetime.fromisoformat
    assert (when(run["expected_start_time"]) - when(schedule["created"])).total_seconds() < 65
