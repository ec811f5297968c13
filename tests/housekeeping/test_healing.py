"""A rerun notices damage, remakes just what is damaged, and goes on."""

import shutil

import pytest

from infra import storage
from infra.errors import InterruptedRunError
from infra.storage import integrity
from infra.storage.manifest import DamagedError, Manifest, store
from infra.tracking import registry
from tasks import load_bundle
from tasks.maintenance.repair import healing
from tests.housekeeping.support import delete, flip, ran, read_whole

pytestmark = pytest.mark.slow

harms = pytest.mark.parametrize("harm", [delete, flip])
LONGER = "dalle.train.steps=3"


def a_tar(workspace):
    url = Manifest.load(str(workspace.output("shard"))).files["train/00000.tar"].url
    return workspace.root / url


@harms
def test_only_the_images_of_a_damaged_tar_are_decoded_again(workspace, harm):
    content = (tar := a_tar(workspace)).read_bytes()
    harm(tar)
    result = workspace.run()
    assert ran(result) == ["shard"]
    assert 0 < result["stages"]["shard"]["metrics"]["decoded"] <= 8
    assert tar.read_bytes() == content  # The tokens look their images up there.
    assert ran(workspace.run(LONGER, until="evaluate")) == ["train_dalle", "evaluate"]


def test_tokens_follow_the_shards_when_lost_tars_cannot_be_made_as_they_were(workspace):
    for part in sorted(workspace.root.glob("shards/parts/*")):
        max(part.glob("*.tar"), key=lambda path: path.stat().st_size).unlink()
    result = workspace.run(LONGER, until="evaluate")
    tokens = Manifest.load(result["stages"]["encode"]["uri"])
    assert read_whole(workspace.root / tokens.details["sources"]["shards"])
    assert "train_vae" not in ran(result)


@harms
def test_only_damaged_codes_are_encoded_again(workspace, harm):
    before = read_whole(workspace.output("encode"))
    harm(workspace.file("codes/*/*.npy"))
    result = workspace.run()
    assert ran(result) == ["encode"]
    assert 0 < result["stages"]["encode"]["metrics"]["encoded"] <= 8
    assert read_whole(workspace.output("encode")) == before
    assert ran(workspace.run()) == []


@harms
@pytest.mark.parametrize("stage", ["train_vae", "train_dalle"])
def test_weights_come_back_from_the_registry_without_training(workspace, harm, stage):
    before = read_whole(workspace.output(stage))
    for folder in ("jobs", "imported"):
        shutil.rmtree(workspace.root / folder)
    harm(workspace.file("*.safetensors", workspace.output(stage)))
    assert (ran(workspace.run()), workspace.runner.jobs) == ([stage], [])
    assert read_whole(workspace.output(stage)) == before


def test_weights_with_no_copy_are_trained_again_but_curves_are_not_worth_that(workspace):
    dalle = (
        workspace.root / workspace.run(LONGER, until="train_dalle")["stages"]["train_dalle"]["uri"]
    )
    shutil.rmtree(workspace.root / "jobs")
    delete(workspace.file("curves-*", dalle))
    workspace.run(LONGER, until="train_dalle")
    assert len(workspace.runner.jobs) == 1
    delete(workspace.file("*.safetensors", dalle))
    assert ran(workspace.run(LONGER, until="train_dalle")) == ["train_dalle"]
    assert len(workspace.runner.jobs) == 2
    assert read_whole(dalle)


def test_every_damaged_manifest_is_made_again(workspace):
    for path in workspace.root.rglob("manifest.json"):
        if "checkpoints" not in path.parts:
            path.write_text('{"format": 1}')
    result = workspace.run()
    assert result["model"] == "models:/kept/1"
    assert all(read_whole(stage["uri"]) for stage in result["stages"].values())
    assert ran(workspace.run()) == []


def test_damage_that_only_reading_shows_is_healed_in_the_same_run(workspace, monkeypatch):
    """As a failing disk causes it, with no change to the file's times."""
    stat = integrity._stat
    monkeypatch.setattr(integrity, "_stat", lambda url: (s := stat(url)) and s._replace(stamp="1"))
    workspace.run()
    for path in workspace.root.glob("codes/*/*.npy"):
        flip(path)
    assert workspace.run(LONGER)["model"] == "models:/kept/4"
    assert read_whole(workspace.output("encode"))


@pytest.mark.parametrize("pattern", ["data/bundle/transformer-*", "data/bundle/bundle.json", "."])
def test_a_rerun_restores_the_registered_copy(workspace, pattern):
    folder = registry.download(registry.Version("kept", 1))
    shutil.rmtree(folder) if pattern == "." else delete(workspace.file(pattern, folder))
    with pytest.raises(DamagedError, match="tessera verify"):
        load_bundle("models:/kept/1", "cpu")
    assert ran(workspace.run()) == ["register"]
    assert load_bundle("models:/kept/1", "cpu").generate("a red circle")
    assert (folder / "MLmodel").exists()


def test_a_damaged_parent_in_the_registry_is_restored_before_it_is_tuned(workspace):
    flip(
        workspace.file("data/bundle/transformer-*", registry.download(registry.Version("kept", 3)))
    )
    assert "train_dalle" in ran(workspace.run("dalle.init=models:/kept/3", until="train_dalle"))


def test_what_cannot_be_mended_is_not_tried_for_ever(workspace):
    file = Manifest.load(str(workspace.output("train_vae"))).files["reconstructions.png"]
    for path in workspace.root.rglob("reconstructions-*"):
        path.unlink()
    calls = []
    with pytest.raises(DamagedError, match="is missing"):
        healing(lambda: calls.append(None) or file.read())()
    assert len(calls) == 2


def test_an_error_that_only_quotes_a_damaged_file_starts_no_repair(workspace):
    path = workspace.file("codes/*/*.npy")
    flip(path)
    calls = []

    def work():
        calls.append(None)
        raise ValueError(str(DamagedError(str(path), "is missing")))

    with pytest.raises(ValueError, match="is missing"):
        healing(work)()
    assert len(calls) == 1


def test_a_damaged_record_of_what_was_checked_stops_one_run_only(workspace):
    (workspace.home / "cache" / "checked.db").write_bytes(b"not a database" * 100)
    with pytest.raises(InterruptedRunError, match="Run the same again"):
        workspace.run()
    assert ran(workspace.run()) == []


def test_a_check_of_a_bucket_lists_it_and_downloads_only_what_changed(bucket, monkeypatch):
    files = [store(f"{bucket}/codes/{n:024}", "codes.npy", b"%9d" % n) for n in range(40)]
    integrity.trust(files[:2])  # These are asked for singly, and must get the listing's stamps.
    asked = []
    stat = integrity._stat
    sha256 = integrity._sha256
    monkeypatch.setattr(integrity, "_stat", lambda url: asked.append(url) or stat(url))
    monkeypatch.setattr(integrity, "_sha256", lambda url: asked.append(url) or sha256(url))
    assert (integrity.damaged(files), asked) == ({}, [])
    storage.write_bytes(files[5].url, b"different")
    storage.remove(files[6].url)
    for _ in range(2):
        found = integrity.damaged(files)
        assert found == {files[5]: "does not match its checksum", files[6]: "is missing"}
    assert asked == [files[5].url]
