"""`tessera check` shares its work with runs, and changes nothing that they make."""

import shutil
from types import SimpleNamespace

import pytest
from PIL import Image

from flows.config import RunConfig
from infra.runtime.mapping import map_here
from tasks.data.check import image_settings, survey
from tasks.data.check.inspection import check_dataset
from tasks.data.config import DataConfig
from tasks.data.ingest import scans
from tasks.data.ingest.sharding import shard_dataset
from tasks.maintenance.garbage import collect
from tasks.maintenance.verification import verify
from tests.curation.support import save, scene, scenes
from tests.data.formats.support import png
from tests.data.support import WRITERS, jsonl, write
from tests.data.test_changes import facts
from tests.data.test_sharding import COUNT, Dataset, shard

AS_SHARDED = {"image_size": 8, "shard_size": 8, "eval_fraction": 0.2}


def check(source, root, **settings):
    with check_dataset(DataConfig(str(source), **settings), str(root), settings) as found:
        summary = found.inspection.summary
        return SimpleNamespace(
            decoded=found.num_decoded,
            kept=summary.counts["kept"],
            num_eval=summary.counts["num_eval"],
            fitted_to=summary.details["fitted_to"],
            notes=" ".join(summary.details["notes"]),
            enlarged=summary.details["fitting"]["enlarged"],
            groups=list(found.survey.duplicate_groups()),
            warnings=" ".join(found.survey.warnings()),
            sheet=found.survey.sheet().tobytes(),
        )


@pytest.mark.parametrize("layout", ["jsonl", "webdataset"])
def test_a_run_after_a_check_decodes_nothing_and_makes_the_same_shards(tmp_path, layout):
    source = tmp_path / "data"
    WRITERS[layout](source)
    first = check(source, tmp_path / "root", **AS_SHARDED)
    again = check(source, tmp_path / "root", **AS_SHARDED)
    assert (first.decoded, again.decoded, again.sheet) == (6, 0, first.sheet)
    shards, _ = shard(source, tmp_path / "root", mapper=None)
    assert shards.manifest.key == shard(source, tmp_path / "other")[0].manifest.key
    assert not list((tmp_path / "root/checked").iterdir())

    after = check(source, tmp_path / "root")
    assert (after.decoded, after.sheet) == (0, first.sheet)
    assert "as an earlier run had them: 8 px" in after.notes


@pytest.mark.parametrize("large", [1, 10**6])
def test_only_what_changed_since_a_check_or_a_run_is_decoded(tmp_path, monkeypatch, large):
    monkeypatch.setattr(scans, "_LARGE", large)
    data = Dataset(tmp_path)

    def change(number):
        write(
            data.folder, {f"{number}.png": png(100 + number), f"new{number}.png": png(200 + number)}
        )
        data.rows.append({"image_path": f"new{number}.png", "caption": "new"})
        del data.rows[30]
        data.save()

    assert check(data.folder, data.root, image_size=8).decoded == COUNT
    for night in range(2):
        change(2 * night)
        assert check(data.folder, data.root, image_size=8).decoded == 2
        change(2 * night + 1)
        shards, _ = data.shard()
        assert shards.manifest.metrics["decoded"] == 2
        assert facts(shards) == facts(shard(data.folder, tmp_path / f"{night}")[0])


def test_a_check_does_not_count_as_training_when_more_images_are_held_out(tmp_path):
    data = Dataset(tmp_path)
    check(data.folder, data.root, image_size=8)
    shards, _ = data.shard(eval_fraction=0.02, eval_images=9)
    assert (shards.manifest.metrics["num_eval"], shards.manifest.metrics["decoded"]) == (9, 0)


def test_a_check_holds_out_as_many_as_a_run_with_the_same_settings(tmp_path):
    data = Dataset(tmp_path)
    for settings in ({"image_size": 8}, {"image_size": 8, "eval_fraction": 0.02}):
        run = RunConfig.of({"data": settings}, str(data.folder))
        root = str(tmp_path / f"root-{len(settings)}")
        found = check(data.folder, root, **settings)
        shards, _ = shard_dataset(run.data, root, mapper=map_here)
        assert found.num_eval == shards.metrics["num_eval"]
        assert (found.num_eval == round(0.15 * COUNT)) == ("eval_fraction" not in settings)


def test_gc_and_verify_know_what_a_check_leaves_and_damage_is_decoded_again(tmp_path):
    data = Dataset(tmp_path)
    check(data.folder, data.root, **AS_SHARDED)
    assert not verify(data.root, repair=False)["damaged"]
    min((tmp_path / "storage").rglob("*.tar")).write_bytes(b"damaged")
    assert 0 < check(data.folder, data.root, **AS_SHARDED).decoded <= 8
    assert collect(data.root, keep_days=1, remove=False)["bytes"] == 0
    collected = collect(data.root, keep_days=0, remove=True)
    assert (collected["bytes_kept"], collected["notes"]) == (0, [])
    assert data.shard()[0].manifest.metrics["decoded"] == COUNT


def test_a_pipe_is_run_and_a_missing_url_asked_for_on_every_check(tmp_path, web):
    WRITERS["webdataset"](tmp_path / "tars")
    first, second, _ = sorted((tmp_path / "tars").glob("*.tar"))
    pipe = f"pipe:cat {first}"
    before = check(pipe, tmp_path / "root", image_size=8)
    shutil.copy(second, first)
    assert check(pipe, tmp_path / "root", image_size=8).sheet != before.sheet

    rows = [{"url": f"{web.url}/{n}.png", "caption": "a cat"} for n in range(2)]
    write(tmp_path, {"c.jsonl": jsonl(rows), "www/0.png": png(0)})
    assert check(tmp_path / "c.jsonl", tmp_path / "root", image_size=8).kept == 1
    write(web.folder, {"1.png": png(1)})
    assert check(tmp_path / "c.jsonl", tmp_path / "root", image_size=8).kept == 2
    assert web.requests["/0.png"] == 1


@pytest.mark.parametrize(("most_aligned", "size"), [(5, 32), (12, 64)])
def test_a_large_dataset_is_kept_small_and_still_reported_at_its_size(
    tmp_path, monkeypatch, most_aligned, size
):
    monkeypatch.setattr(image_settings, "MOST_ALIGNED", most_aligned)
    monkeypatch.setattr(image_settings, "_BYTES_FOR_A_GUESS", 10**6)
    source = save(tmp_path / "data", scenes(12))
    found = check(source, tmp_path / "root")
    assert (found.enlarged, f"decoded at {size} px" in found.notes) == (12, True)
    assert found.fitted_to == "256 by 256 px, data.fit=crop"
    assert ("misses copies that were cropped" in found.notes) == (size == 32)
    config = DataConfig(source, image_size=size, shard_size=256)
    assert shard_dataset(config, str(tmp_path / "root"), mapper=map_here)[0].metrics["decoded"] == 0
    assert "decoded at" not in check(source, tmp_path / "root", image_size=256).notes


@pytest.mark.parametrize("most_aligned", [0, 500])
def test_either_search_finds_copies_and_blank_images(tmp_path, monkeypatch, most_aligned):
    monkeypatch.setattr(survey, "MOST_ALIGNED", most_aligned)
    images = scenes(6) | {"small.jpg": scene(1, (72, 60)), "same.png": scene(2)}
    images["white.png"] = Image.new("RGB", (50, 50), "white")
    found = check(save(tmp_path / "data", images), tmp_path / "root", image_size=64)
    assert found.groups == [["1.png", "small.jpg"], ["2.png", "same.png"]]
    assert "Blank images: 1, such as white.png" in found.warnings
