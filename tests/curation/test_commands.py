"""Curation from the command line, and in a whole run."""

import json
from pathlib import Path

import pytest

from benchmarks.planted import blank
from flows.evaluation import evaluation
from infra import tracking
from tasks.artifacts.lineage import describe
from tasks.artifacts.stored_models import find_model
from tasks.inference.publishing.card import model_card
from tasks.maintenance.garbage import collect
from tasks.maintenance.verification import verify
from tasks.stages.curate import curation_models
from tasks.stages.curate.results import CurationModel
from tests.curation.support import curate, echo, save, scene, scenes
from tests.flows.support import BRIEF, chromium, ran
from tests.support import tessera_here, tessera_json, tessera_json_here

ASKED = ["--set", "curate.blank=true", "--set", "curate.near_duplicates=true"]
MARKUP = "<img src=x onerror=\"document.title='run'\"> & {{ 7 * 7 }}"


@pytest.fixture
def source(tmp_path):
    faults = {"copy.jpg": scene(1, (60, 50)), "white.png": blank(2)}
    return save(tmp_path / "data", scenes(20) | faults)


def test_curate_lists_what_it_drops_and_by_default_drops_nothing(source, tmp_path):
    found = tessera_json("curate", source, *ASKED, env={"TESSERA_HOME": tmp_path})
    assert (found["read"], found["kept"], found["rejected"]) == (22, 20, 0)
    assert [(each["image"], each["where"], each["reason"]) for each in found["dropped"]] == [
        ("copy.jpg", "captions.jsonl:21", "near duplicate"),
        ("white.png", "captions.jsonl:22", "blank"),
    ]
    plain = tessera_here("curate", source, "--set", f"storage={tmp_path}/other")
    assert "Kept      22" in plain.stdout and "No curation was asked for" in plain.stderr


def test_check_takes_two_sources_and_names_copies_and_junk(source, tmp_path):
    art = {f"rings/{n}.png": scene(50 + n) for n in range(12)} | {"rings/dot.png": blank(1)}
    art |= {f"kind-{n}/a.png": scene(n + 19, (120, 100)) for n in range(10)}
    other = save(tmp_path / "art", art, dict.fromkeys(art, ()))
    found = tessera_json_here("check", source, other, "--set", "data.caption_template=a {folder}")
    assert [(each["read"], each["kept"]) for each in found["by_source"]] == [(22, 22), (23, 23)]
    assert found["duplicate_groups"] == [
        ["art/kind-0/a.png", "data/19.png"],
        ["data/1.png", "data/copy.jpg"],
    ]
    warnings = "\n".join(found["warnings"])
    assert "Blank images: 2" in warnings and "on a side: 1, such as art/rings/dot.png" in warnings
    alone = tessera_here("check", other).stdout
    assert "Warning: 57% of the images are in rings, one of 11 folders" in alone


def test_export_writes_the_curated_set(source, tmp_path):
    found = tessera_json_here("export", source, tmp_path / "out", "--format", "folder", *ASKED)
    assert (found["samples"], found["kept"], found["dropped"]) == (20, 20, 2)
    rows = map(json.loads, (tmp_path / "out/captions.jsonl").read_text().splitlines())
    expected = [f"picture {name}" for name in scenes(20)]
    expected[1] = ["picture 1.png", "picture copy.jpg"]
    assert sorted((row["caption"] for row in rows), key=str) == sorted(expected, key=str)
    assert "white.png" in (tmp_path / "out/curation.html").read_text()


def test_a_run_trains_on_the_curated_set_and_records_it(source, tmp_path, in_process, monkeypatch):
    model = CurationModel(
        "captioning", "echo", lambda: echo, 4, {"name": "org/echo", "revision": "1"}
    )
    monkeypatch.setattr(curation_models, "captioner", lambda _: model)
    scene(40).save(tmp_path / "data/bare.png")
    root, keep = tmp_path / "storage", tmp_path / "keep.txt"
    keep.write_text("3.png")
    settings = [*BRIEF, f"storage={root}", f"data.source=[{{path: {source}, name: own}}]"]
    settings += [*ASKED[1::2], "curate.captioner=org/echo", f"curate.keep={keep}"]
    result = in_process.run("smoke", "", "curated", settings)
    assert ran(result)[:3] == ["shard", "curate", "train_vae"]
    assert result["stages"]["encode"]["metrics"]["samples"] == 21
    card = model_card(find_model(result["model"]))
    assert "1 are model-labelled, by `org/echo`" in card and "1 blank, 1 near duplicate" in card
    lineage = describe(result["model"])
    assert lineage["curation"]["models"] == {"captioning": model.published}
    assert lineage["outputs"]["shards"]["uri"] == result["stages"]["shard"]["uri"]
    experiment = tracking.client().get_experiment_by_name("curated-curation").experiment_id
    (run,) = tracking.client().search_runs([experiment])
    assert tracking.Run(run.info.run_id).file_names("") == {"report.html"}

    collect(str(root), 0, remove=True)
    assert not ran(in_process.run("smoke", "", "curated", settings))
    changed = in_process.run("smoke", "", "curated", [*settings, "curate.min_side=2"], "train_vae")
    assert ran(changed) == ["curate"] and not changed["stages"]["curate"]["metrics"]["captioned"]

    keep.unlink()
    for copy in root.glob("curated/*/dropped*"):
        copy.write_bytes(b"damaged")
    assert verify(str(root), repair=True)["intact"]
    measured = evaluation(result["model"])["stages"]
    assert measured["curate"]["uri"] == result["stages"]["curate"]["uri"]


@pytest.mark.slow
def test_the_report_is_whole_in_a_browser_and_its_captions_stay_text(tmp_path):
    faults = {"<b>copy.jpg": scene(1, (60, 50)), "a/white.png": blank(2)}
    source = save(tmp_path / "data", scenes(6) | faults, {"1.png": [MARKUP], "2.png": []})
    found = curate(source, tmp_path, captioner="echo", blank=True, near_duplicates=True)
    with chromium() as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.set_viewport_size({"width": 375, "height": 700})
        page.goto(Path(found.files["report.html"].url).as_uri())
        text = page.inner_text("body")
        assert page.title() == "Curation report" and MARKUP in text and "<b>copy.jpg" in text
        assert "model-labelled" in text and "Dropped: blank" in text and "2 images" in text
        assert page.evaluate("[...document.images].every(each => each.naturalWidth)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        assert [url[:5] for url in requests if not url.startswith("data:")] == ["file:"]
