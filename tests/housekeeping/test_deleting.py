"""Storing weights once, `tessera models delete`, and what a version deleted in MLflow leaves."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest
from mlflow import MlflowClient

from flows.deploy.deployments import declare
from flows.housekeeping import housekeeping
from infra import storage, tracking
from infra.errors import InterruptedRunError
from infra.storage import leases
from infra.storage.manifest import Manifest
from infra.tracking import logged_models, registry
from infra.tracking.registry import Version
from tasks import load_bundle
from tasks.artifacts.lineage import describe
from tasks.maintenance.garbage import collect, delete_versions
from tasks.maintenance.retention import Retention
from tasks.maintenance.verification import verify
from tests.housekeeping.support import disk_bytes, flip, ran
from tests.support import tessera_here, tessera_json_here

pytestmark = pytest.mark.slow


def numbers(name="kept"):
    return [version.number for version in registry.versions(name)]


def weights_of(workspace, number):
    return workspace.file("*.safetensors", workspace.output("train_dalle", number))


def copies(content, workspace):
    """The files with this content, but for checkpoints, which `gc` takes in its own time."""
    files = (each for each in workspace.home.rglob("*.safetensors") if "jobs" not in each.parts)
    return [each for each in files if each.read_bytes() == content]


def files(workspace):
    folders = (workspace.root, workspace.home / "artifacts")
    return {path for folder in folders for path in folder.rglob("*") if path.is_file()}


def draw(number):
    return load_bundle(f"models:/kept/{number}", "cpu").generate("a red circle")[0].tobytes()


def test_weights_that_are_trained_registered_and_tuned_are_stored_once(original):
    vae = original.file("*.safetensors", original.output("train_vae"))
    for weights in (vae, *(weights_of(original, number) for number in (1, 2, 3))):
        found = copies(weights.read_bytes(), original)
        assert len(found) > 1
        assert {each.stat().st_ino for each in found} == {weights.stat().st_ino}


def test_a_version_is_whole_without_its_storage_and_an_export_shares_nothing(workspace, tmp_path):
    number = registry.resolve(workspace.run("dalle.train.steps=3")["model"]).number
    before = draw(number)
    tessera_here("models", "export", f"models:/kept/{number}", tmp_path / "out")
    assert {each.stat().st_nlink for each in (tmp_path / "out").glob("*.safetensors")} == {1}
    shutil.rmtree(workspace.root)
    assert draw(number) == before


def test_damage_to_weights_that_are_stored_once_is_mended_under_both_names(workspace):
    result = workspace.run("dalle.train.steps=3")
    shutil.rmtree(workspace.root / "jobs")
    flip(workspace.file("*.safetensors", Path(result["stages"]["train_dalle"]["uri"])))
    assert len(verify(str(workspace.root))["damaged"]) == 2
    assert ran(workspace.run("dalle.train.steps=3")) == ["train_dalle", "register"]
    assert verify(str(workspace.root))["damaged"] == []


def test_a_file_system_without_links_gets_copies(workspace, monkeypatch):
    def refuse(*_):
        raise OSError(18, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", refuse)
    workspace.run("dalle.train.steps=3")
    assert verify(str(workspace.root))["damaged"] == []


def test_deleting_frees_what_it_says_and_nothing_that_is_not_the_versions_own(workspace):
    stopped = workspace.run("dalle.train.steps=4", until="train_dalle")["stages"]["train_dalle"]
    before = files(workspace)
    result = workspace.run("dalle.init=champion", "dalle.train.steps=3", "promote.when=never")
    weights = workspace.file("*.safetensors", Path(result["stages"]["train_dalle"]["uri"]))
    content = weights.read_bytes()
    refusal = tessera_here("models", "delete", "models:/kept/1", result["model"], status=2)
    assert "is @challenger, so nothing was deleted" in refusal.stderr
    assert numbers() == [4, 3, 2, 1]

    size = disk_bytes(files(workspace))
    deleted = tessera_json_here("models", "delete", result["model"], "--force")
    assert (deleted["deleted"], deleted["notes"]) == (["models:/kept/4"], [])
    assert deleted["bytes"] == pytest.approx(size - disk_bytes(files(workspace)), rel=0.1)
    assert copies(content, workspace) == []
    assert before <= files(workspace)
    assert Manifest.find(stopped["uri"])
    assert disk_bytes(files(workspace) - before) < 0.02 * deleted["bytes"]


def test_the_others_work_on_and_say_where_a_version_is_gone(workspace):
    before = draw(3)
    first = weights_of(workspace, 1).read_bytes()
    shown = tessera_here("models", "delete", "models:/kept/1", "models:/kept/2").stdout
    assert "models:/kept/2 was where `models rollback` would have returned to" in shown
    assert "The weights of models:/kept/2 stay" in shown  # The champion was trained from them.
    assert copies(first, workspace) == []
    assert draw(3) == before
    assert verify(str(workspace.root))["damaged"] == []

    lineage = describe("models:/kept/3")
    assert (len(lineage["parents"]), lineage["deleted"]) == (2, ["models:/kept/2"])
    assert all(lineage["outputs"].values())
    assert describe("models:/kept-vae/1")["outputs"]["vae"]
    assert "kept/2, which has been deleted" in (
        tessera_here("models", "rollback", "kept", status=2).stderr
    )
    assert "It has been deleted. The versions of kept are: 3 @champion." in (
        tessera_here("models", "lineage", "models:/kept/2", status=2).stderr
    )
    assert workspace.run("dalle.init=champion")["promoted"]


def test_adapters_keep_the_tensors_that_they_inherit_from_deleted_versions(workspace):
    for steps in (2, 3):
        workspace.run("dalle.init=champion", "dalle.lora.rank=2", f"dalle.train.steps={steps}")
    before = draw(5)
    delete_versions([f"models:/kept/{number}" for number in (1, 2, 3, 4)])
    collect(str(workspace.root), 0, True)
    assert verify(str(workspace.root))["damaged"] == []
    stored = load_bundle(registry.tags(Version("kept", 5))[registry.BUNDLE_TAG], "cpu")
    assert stored.generate("a red circle")[0].tobytes() == draw(5) == before


def test_in_a_bucket_a_parent_is_not_copied_and_deleting_frees_both_places(workspace, s3):
    places = [f"storage={s3}/root", f"artifacts={s3}/mlflow", "name=far", "seed=1"]
    workspace.run(*places)
    before = storage.find(s3)
    workspace.run(*places, "dalle.init=models:/far/1")
    assert not [path for path in storage.find(f"{s3}/root/imported") if "safetensors" in path]
    download = registry.download(Version("far", 2))
    assert delete_versions(["models:/far/2"], force=True)["notes"] == []
    left = storage.find(s3).keys() - before.keys()
    assert {path.rpartition("/")[2] for path in left} <= {"config.yaml"}
    assert not download.exists()
    assert verify(f"{s3}/root")["damaged"] == []


def test_gc_frees_what_a_version_left_that_was_deleted_in_mlflow(workspace):
    client = tracking.client()
    content = weights_of(workspace, 1).read_bytes()
    folders = [registry.download(Version("kept", number)) for number in (1, 2)]
    client.copy_model_version("models:/kept/2", "theirs")
    run = client.get_run(registry.record_of(Version("kept", 1)).run_id).info
    own = client.create_logged_model(run.experiment_id, "mine", run.run_id)
    for number in "12":
        client.delete_model_version("kept", number)

    shown = tessera_here("gc").stdout
    assert "of MLflow's files for deleted versions" in shown and "Add --remove" in shown
    assert folders[0].exists()
    result = collect(str(workspace.root), 0, True)
    assert (len(result["mlflow_models"]), result["versions"]) == (1, [])
    assert [each.exists() for each in folders] == [False, True]
    assert client.get_logged_model(own.model_id)
    client.delete_registered_model("theirs")
    collect(str(workspace.root), 0, True)
    assert not folders[1].exists()
    assert copies(content, workspace) == []
    assert "deleted" in describe("models:/kept/3")
    assert verify(str(workspace.root))["damaged"] == []
    assert collect(str(workspace.root), 0, False)["mlflow_models"] == []


def test_gc_leaves_a_model_that_a_run_is_registering(workspace):
    with tracking.open_run("kept", "another", {}) as run:
        experiment = tracking.client().get_run(run.id).info.experiment_id
        model = tracking.client().create_logged_model(experiment, "kept", run.id)
        assert collect(str(workspace.root), 0, False)["mlflow_models"] == []
    assert collect(str(workspace.root), 0, False)["mlflow_models"] == [model.model_id]


def test_gc_leaves_a_model_whose_run_registers_it_and_ends_meanwhile(workspace, monkeypatch):
    client = tracking.client()
    experiment = client.get_experiment_by_name("kept").experiment_id
    run = client.create_run(experiment, tags={tracking.KEY_TAG: "another"}).info.run_id
    model = client.create_logged_model(experiment, "kept", run)
    all_versions = logged_models.all_versions

    def then_register(*arguments):
        found = list(all_versions(*arguments))
        client.create_model_version("kept", model.artifact_location, run)
        client.set_terminated(run)
        return found

    monkeypatch.setattr(logged_models, "all_versions", then_register)
    assert collect(str(workspace.root), 0, False)["mlflow_models"] == []


def test_gc_leaves_what_the_same_runs_have_in_another_registry(workspace, tmp_path):
    @contextlib.contextmanager
    def registry_apart():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MLFLOW_REGISTRY_URI", f"sqlite:///{tmp_path}/team.db")
            patch.setattr(tracking, "_client", tracking._connect)  # It remembers its registry.
            yield

    tracking.client()  # The database's paths now lead into this copy of the home.
    shutil.copyfile(workspace.home / "mlflow.db", tmp_path / "team.db")  # To spare making tables.
    with registry_apart():
        tracking.client().delete_registered_model("kept")
        collect(str(workspace.root), 0, True)
        theirs = workspace.run("dalle.train.steps=3")
    collect(str(workspace.root), 0, True)
    assert all(draw(number) and weights_of(workspace, number) for number in (1, 2, 3))
    assert Manifest.find(theirs["stages"]["train_dalle"]["uri"])
    with registry_apart():
        assert draw(1)
        tracking.client().delete_registered_model("kept")
        assert len(collect(str(workspace.root), 0, True)["mlflow_models"]) == 1
    assert not Manifest.find(theirs["stages"]["train_dalle"]["uri"])


def test_a_vae_that_is_still_registered_is_not_trained_again(workspace):
    delete_versions([f"models:/kept/{number}" for number in (1, 2, 3)], force=True)
    collect(str(workspace.root), 0, True)
    assert not list(workspace.root.glob("dalle/*/*.safetensors"))
    assert verify(str(workspace.root))["damaged"] == []
    assert ran(workspace.run(until="train_vae")) == []
    delete_versions(["models:/kept-vae/1"])
    collect(str(workspace.root), 0, True)
    assert not list(workspace.home.rglob("*.safetensors"))


def test_the_rule_deletes_nothing_if_a_run_begins_while_it_is_looking(workspace, monkeypatch):
    with contextlib.ExitStack() as stack:

        def begin_a_run(*_):
            stack.enter_context(leases.running(str(workspace.root), "kept", print))
            return []

        monkeypatch.setattr(logged_models, "unused", begin_a_run)
        with pytest.raises(InterruptedRunError, match="A run has just begun"):
            collect(str(workspace.root), 0, True, Retention(1))
    assert numbers() == [3, 2, 1]


class Killed(BaseException):
    """No `except Exception` on the way catches it."""


@pytest.mark.parametrize(
    ("owner", "name", "num_calls"),
    [
        (MlflowClient, "delete_model_version", 1),
        (storage, "remove", 9),
        (MlflowClient, "delete_logged_model", 0),
    ],
)
def test_a_kill_while_deleting_loses_nothing_else(workspace, owner, name, num_calls):
    first = weights_of(workspace, 1).read_bytes()
    calls = iter(range(num_calls))
    function = getattr(owner, name)

    def dying(*arguments, **options):
        if next(calls, None) is None:
            raise Killed
        return function(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(owner, name, dying)
        delete_versions(["models:/kept/1", "models:/kept/2"])
    shutil.rmtree(workspace.root / "leases")  # As when they have lapsed.
    assert verify(str(workspace.root))["damaged"] == []
    for number in numbers():
        lineage = describe(f"models:/kept/{number}")
        assert all(lineage["outputs"].values()) and len(lineage["parents"]) == number - 1

    if left := [f"models:/kept/{number}" for number in numbers() if number < 3]:
        delete_versions(left)
    collect(str(workspace.root), 0, True)
    assert copies(first, workspace) == []
    assert len(list(workspace.home.rglob("MLmodel"))) == 2
    assert verify(str(workspace.root))["damaged"] == []


def test_the_rule_deletes_only_when_asked_and_only_what_nothing_speaks_for(workspace, tmp_path):
    def expired(*arguments, root=workspace.root):
        return tessera_json_here("gc", root, *arguments)["versions"]

    rule = ["--keep-days", 0, "--keep-versions", 1]
    assert expired("--keep-days", 0, "--remove") == []
    assert expired("--keep-versions", 1, "--remove") == []  # They are all of this week.
    assert expired(*rule, "--remove", root=shutil.copytree(workspace.root, tmp_path / "copy")) == []
    with leases.running(str(workspace.root), "kept", print):
        assert expired(*rule, "--remove") == []
    with aliased(Version("kept", 1), "paper"):
        assert expired(*rule, "--remove") == []
    assert "has no model kpet" in tessera_here("gc", *rule, "--model", "kpet", status=2).stderr
    before = files(workspace)
    shown = tessera_json_here("gc", *rule)
    assert shown["versions"] == ["models:/kept/1"]  # A rollback would return to version 2.
    assert (numbers(), files(workspace)) == ([3, 2, 1], before)
    done = tessera_json_here("gc", *rule, "--model", "kept", "--remove")
    assert (done["garbage"], done["mlflow_bytes"]) == (shown["garbage"], shown["mlflow_bytes"])
    assert (numbers(), numbers("kept-vae")) == ([3, 2], [1])


@contextlib.contextmanager
def aliased(version, alias):
    registry.set_alias(version, alias)
    yield
    tracking.client().delete_registered_model_alias(version.name, alias)


def test_a_nightly_config_schedules_its_rule_and_is_read_again_each_time(workspace, tmp_path):
    config = tmp_path / "nightly.yaml"

    def deployments(rule):
        config.write_text(workspace.config.read_text()[:-1] + f', "housekeeping": {rule}}}')
        return {each.full_name: each for each in declare([str(config)], "0 2 * * *", "UTC", None)}

    rule = '{"keep_versions": 1, "keep_days": 0, "cron": "0 9 * * 0"}'
    scheduled = deployments(rule)["housekeeping/nightly-kept"]
    assert scheduled.schedules[0].schedule.cron == "0 9 * * 0"
    assert "housekeeping/nightly-kept" not in deployments("{}")
    assert not housekeeping(**scheduled.parameters)["removed"]
    deployments(rule)
    assert housekeeping(**scheduled.parameters)["versions"] == ["models:/kept/1"]
    assert numbers() == [3, 2]
