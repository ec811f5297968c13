"""Homes and storage roots that have been moved or copied."""

import contextlib
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pytest

from infra import storage, tracking
from infra.tracking import registry
from tasks import load_bundle
from tasks.artifacts.lineage import ancestry, describe, shards_of
from tasks.maintenance.garbage import collect
from tests.housekeeping.support import delete, flip, ran
from tests.stored.conftest import released, unpacked  # noqa: F401
from tests.stored.make_home import PROMPT
from tests.support import tessera_here, tessera_json_here

pytestmark = pytest.mark.slow


def places(model, root=None):
    line = list(ancestry(model, root))
    return [Path(output.uri) for each in line for output in (each.dalle, each.tokens)]


def test_a_copied_home_knows_nothing_of_the_original(workspace, original):
    before = {path: path.stat().st_mtime_ns for path in original.home.rglob("*")}
    assert workspace.home in registry.download(registry.Version("kept", 1)).parents
    assert [each.parents[1] for each in places("models:/kept/3")] == [workspace.root] * 6
    assert ran(workspace.run()) == []
    assert workspace.run("dalle.init=champion")["model"] == "models:/kept/4"
    assert {path: path.stat().st_mtime_ns for path in original.home.rglob("*")} == before
    with sqlite3.connect(workspace.home / "mlflow.db") as database:
        rows = [row for row in database.iterdump() if str(original.home.parent) in row]
    # Parameters say what was asked for at the time, and the images lie beside the home.
    assert all(row.startswith('INSERT INTO "params"') for row in rows), rows


def test_a_home_can_be_moved_twice(workspace, monkeypatch, tmp_path):
    tracking.client()
    monkeypatch.setenv("TESSERA_HOME", str(workspace.home.rename(tmp_path / "mövéd 100%")))
    assert load_bundle("models:/kept@champion", "cpu").generate("a red circle")
    assert len(tessera_json_here("models", "lineage", "models:/kept/3")["parents"]) == 2
    assert tessera_json_here("verify")["intact"]


@pytest.fixture
def moved(workspace, tmp_path):
    tracking.client()
    return workspace.root.rename(tmp_path / "elsewhere")


def test_a_model_in_a_moved_root_has_its_parents_there(workspace, moved):
    bundle = moved / "bundles" / workspace.output("register", 3).name
    first = moved / "dalle" / workspace.output("train_dalle").name
    assert describe(str(bundle))["parents"] == ["models:/kept/2", str(first)]
    assert [each.parents[1] for each in places(str(bundle))] == [moved] * 6


@pytest.mark.parametrize("command", ["run", "verify", "gc"])
def test_the_registry_learns_where_a_root_has_moved(workspace, moved, command):
    assert f"no longer in {workspace.root}" in describe("models:/kept/3")["note"]
    if command == "run":
        assert ran(workspace.run(f"storage={moved}")) == []
    else:
        tessera_here(command, moved, "--repair" if command == "verify" else "--remove")
    found = describe("models:/kept/3")
    assert (len(found["parents"]), "note" in found) == (2, False)


def test_a_nightly_run_stays_cached_after_its_root_has_moved(workspace, tmp_path):
    model = workspace.run("dalle.init=champion")["model"]
    moved = workspace.root.rename(tmp_path / "elsewhere")
    result = workspace.run("dalle.init=champion", f"storage={moved}")
    assert (ran(result), result["model"]) == ([], model)
    assert len(describe(model)["parents"]) == 3


def test_a_run_in_a_copied_root_reads_the_copy_and_leaves_the_registry_alone(workspace, tmp_path):
    copy = shutil.copytree(workspace.root, tmp_path / "copy")
    assert ran(workspace.run(f"storage={copy}")) == []
    assert [each.parents[1] for each in places("models:/kept/3", str(copy))] == [copy] * 6
    assert [each.parents[1] for each in places("models:/kept/3")] == [workspace.root] * 6


def test_gc_of_a_moved_root_keeps_a_parent_that_was_named_by_its_path(workspace, moved):
    tracking.client().delete_model_version("kept", "1")
    tracking.client().delete_model_version("kept-vae", "1")
    garbage = collect(str(moved), 0, True)["garbage"]
    assert f"bundles/{workspace.output('register').name}" in garbage
    assert len(places("models:/kept/3")) == 6


def test_the_demos_images_move_with_the_root(workspace):
    shards = shards_of("models:/kept/1")
    shards.details["config"]["source"] = "/old/storage/datasets/shapes-1"
    shards.commit()
    storage.write_bytes(f"{workspace.root}/datasets/shapes-1/captions.jsonl", b"")
    source = shards_of("models:/kept/1").details["config"]["source"]
    assert source == f"{workspace.root}/datasets/shapes-1"


@pytest.mark.parametrize("is_moved", [True, False], ids=["moved", "copied"])
def test_a_home_of_format_1_works_elsewhere_and_heals_there(
    released,  # noqa: F811
    in_process,
    tmp_path,
    monkeypatch,
    is_moved,
):
    home = shutil.copytree(released / "home", tmp_path / "home")
    monkeypatch.setenv("TESSERA_HOME", str(home))
    with contextlib.ExitStack() as stack:
        if is_moved:
            stack.callback((released / "home").rename(tmp_path / "gone").rename, released / "home")
        assert home in registry.download(registry.Version("kept", 1)).parents
        drawn = np.stack(load_bundle("models:/kept@champion", "cpu").generate(PROMPT, 4))
        assert np.abs(drawn.astype(int) - np.load(released / "drawn.npy")).max() <= 1
        outputs = describe("models:/kept/1")["outputs"]
        assert {Path(each["uri"]).parents[1] for each in outputs.values()} == {home / "storage"}
        assert tessera_json_here("verify")["intact"]
        flip(next(home.glob("storage/codes/*/*.npy")))
        delete(next(home.glob("storage/dalle/*/*.safetensors")))
        assert ran(in_process.run(released / "kept.yaml")) == ["encode", "train_dalle"]
        assert {job.kind for job in in_process.jobs} <= {"tokens"}
        assert tessera_json_here("verify")["intact"]
