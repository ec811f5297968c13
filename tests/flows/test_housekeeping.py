"""`tessera gc`, on copies of the storage that real runs have filled."""

import os
import shutil
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest

from infra import storage
from infra.devices.compute import ComputeConfig
from infra.storage import leases
from infra.storage.manifest import Manifest, store
from tasks.artifacts.lineage import describe
from tasks.jobs.job import Job
from tasks.maintenance.garbage import collect
from tests.flows.support import ran
from tests.support import tessera_here, tessera_json

pytestmark = pytest.mark.slow

UNREGISTERED, ELSEWHERE, ABANDONED = (letter * 24 for letter in "abc")


@pytest.fixture
def root(nights, tmp_path):
    """With a model that was never registered, one that is registered elsewhere, and a stranger."""
    root = shutil.copytree(storage.home() / "storage", tmp_path / "root")
    dalle = Manifest.load(moved(nights.better, "train_dalle", root))
    bundle = Manifest.load(moved(nights.better, "register", root))
    for key in (UNREGISTERED, ELSEWHERE):
        replace(dalle, uri=f"{root}/dalle/{key}").commit()
    sources = {"sources": {"dalle": f"dalle/{ELSEWHERE}"}}
    replace(bundle, uri=f"{root}/bundles/{ELSEWHERE}", details=sources).commit()
    for name in (f"bundles/{ELSEWHERE}/run-{'0' * 32}", f"vae/{ABANDONED}/half", "vae/mine/notes"):
        storage.write_bytes(f"{root}/{name}", b"x")
    return str(root)


def moved(result, stage, root):
    return result["stages"][stage]["uri"].replace(str(storage.home() / "storage"), str(root))


def files(root):
    return {path for path in Path(root).rglob("*") if path.is_file()}


def test_it_shows_first_and_then_removes_only_what_nothing_needs(root, nights):
    shown = tessera_here("gc", root, "--keep-days", 0).stdout
    assert f"dalle/{UNREGISTERED}" in shown
    assert collect(root, 1, True)["garbage"].keys().isdisjoint([f"dalle/{UNREGISTERED}"])
    before = files(root)
    sizes = {path: path.stat().st_size for path in files(root)}
    result = tessera_json("gc", root, "--keep-days", 0, "--remove")
    assert result["bytes"] == sum(sizes[path] for path in before - files(root))
    assert {f"dalle/{UNREGISTERED}", f"vae/{ABANDONED}"} <= result["garbage"].keys()
    assert not Path(
        root, "jobs", f"dalle-{Path(moved(nights.better, 'train_dalle', root)).name}"
    ).exists()
    assert Path(root, "vae/mine/notes").exists()
    assert Manifest.find(f"{root}/dalle/{ELSEWHERE}")
    for path in Path(root).rglob("manifest.json"):
        for file in Manifest.load(str(path.parent)).files.values():
            file.read()
    for night in (nights.start, nights.better, nights.worse):
        assert all(describe(moved(night, "register", root))["outputs"].values())
    again = nights.night(f"storage={root}")
    assert (ran(again), again["model"]) == ([], "models:/nightly/2")


def test_a_dry_run_changes_nothing_and_a_live_run_keeps_every_output(root, monkeypatch):
    before = files(root)
    assert collect(root, 0, False)["bytes"] > 0
    assert files(root) == before
    with leases.running(root, "birds", print):
        result = collect(root, 0, True)
        assert {path.partition("/")[0] for path in result["garbage"]} == {"jobs"}
        assert result["notes"][-1].endswith("birds.")
        monkeypatch.setattr(leases, "LAPSE_SECONDS", 0)  # As if it had been killed.
        assert f"dalle/{UNREGISTERED}" in collect(root, 0, True)["garbage"]


def test_a_stopped_job_keeps_the_files_that_it_stored_when_it_began(tmp_path):
    job = Job(str(tmp_path), "dalle", ABANDONED, {}, {}, {}, {}, ComputeConfig())
    description = store(job.output, "transformer.json", b"{}")
    os.utime(description.url, (1, 1))
    job.write()
    assert collect(job.root, 7, True)["garbage"] == {}
    os.utime(job.url("job.json"), (1, 1))
    collect(job.root, 7, True)
    assert files(tmp_path) == set()


def test_a_run_waits_until_nothing_is_being_deleted(tmp_path):
    said = []
    root = str(tmp_path)

    def run():
        with leases.running(root, "birds", said.append):
            said.append("running")

    with leases.holding(root, "collector"):
        (thread := threading.Thread(target=run)).start()
        while not said:
            time.sleep(0.01)
        assert [each.name for each in leases.live(root, "run")] == ["birds"]
        said.append("collected")
    thread.join()
    assert said[1:] == ["collected", "running"]
    assert files(root) == set()
