"""The table of output kinds, and what happens to a kind that it lacks."""

import importlib
from pathlib import Path

import pytest

from infra import storage
from infra.storage.manifest import Manifest, store
from tasks.artifacts.kinds import KINDS, folder_of, kind_at, root_of, source
from tasks.maintenance.garbage import collect
from tasks.maintenance.verification import verify
from tests.housekeeping.support import flip


def test_the_table_has_every_kind_of_job_and_all_that_a_run_stores(original):
    for name, kind in KINDS.items():
        if kind.job:
            make = importlib.import_module(f"tasks.{kind.job}").make
            assert make.__annotations__["spec"].KIND == name == kind.folder
    for path in original.root.rglob("manifest.json"):
        manifest = Manifest.load(str(path.parent))
        assert kind_at(folder_of(str(path.relative_to(original.root)))) is KINDS[manifest.kind]
        assert root_of(manifest.uri) == root_of(str(path)) == str(original.root)


@pytest.fixture
def unlisted(workspace):
    """An output of a new kind, made from a model that nothing else needs."""
    result = workspace.run("dalle.train.steps=3", until="train_dalle")
    path = storage.relative(result["stages"]["train_dalle"]["uri"], str(workspace.root))
    assert path in collect(str(workspace.root), 0, False)["garbage"]
    uri = f"{workspace.root}/distilled/{'d' * 24}"
    files = {"weights": Manifest.load(str(workspace.output("train_vae"))).files["vae.json"]}
    return Manifest(uri, "distilled", "d" * 24, files=files, details={"sources": {"of": path}})


def test_gc_keeps_what_an_unlisted_kind_was_made_from(workspace, unlisted):
    unlisted.commit()
    storage.write_bytes(mine := f"{workspace.root}/mine/{'e' * 24}/manifest.json", b"{}")
    assert "kind is not known" in collect(str(workspace.root), 0, True)["notes"][0]
    assert source(Manifest.load(unlisted.uri), "of").kind == "dalle"
    assert verify(str(workspace.root), repair=True)["damaged"] == []
    assert Path(mine).exists()


def test_verify_checks_an_unlisted_kind(tmp_path):
    file = store(uri := f"{tmp_path}/distilled/{'d' * 24}", "weights.bin", b"weights")
    Manifest(uri, "distilled", "d" * 24, files={"weights.bin": file}).commit()
    flip(Path(file.url))
    assert [each["url"] for each in verify(str(tmp_path))["damaged"]] == [file.url]
