"""Writing and judging captions, and computing each result once."""

import pytest
from PIL import Image
from skimage import data

from infra.errors import UserError
from tasks.data.config import SourceConfig
from tasks.stages.curate import curation_models
from tests.curation.support import curate, echo, save, scene, scenes
from tests.precompute.support import save_tiny_clip
from tests.support import hub_model


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("fill", {"own": False}),
        ("add", {"own": False, "see 0 96": True}),
        ("replace", {"see 0 96": True}),
    ],
)
def test_a_captioner_fills_in_adds_or_replaces(mode, expected, tmp_path):
    images = scenes(3) | {"road_signs/no-entry.png": scene(5, (1024, 900))}
    source = save(tmp_path / "data", images, {"0.png": ["own"], "road_signs/no-entry.png": []})
    settings = {"captioner": "echo", "caption_mode": mode, "caption_prompt": "see {name}"}
    found = curate(source, tmp_path, **settings)
    row = found.kept["0.png"]
    assert dict(zip(row["captions"], row["model_labelled"], strict=True)) == expected
    assert found.inputs["pixels"] == found.shards.pixels_digest
    assert found.inputs["captions"] != found.shards.captions_digest
    found = curate(source, tmp_path, **settings | {"caption_prompt": "{folder}: {name}"})
    assert found.kept["road_signs/no-entry.png"]["captions"] == ["road signs: no entry 512"]


def test_bare_folders_get_no_made_up_caption_unless_their_source_keeps_its_own(tmp_path):
    def bare(name, start):
        images = {f"unsorted/{name}": image for name, image in scenes(3, start).items()}
        return save(tmp_path / name, images, dict.fromkeys(images, ()))

    sources = (
        SourceConfig(bare("a", 0), caption_prompt="mine"),
        SourceConfig(bare("b", 3), caption_mode="keep"),
    )
    found = curate(sources, tmp_path, captioner="echo")
    assert {(row["source"], *row["captions"]) for row in found.rows} == {
        ("a", "mine 96"),
        ("b", "a photo of a unsorted"),
    }


def test_an_image_that_gets_no_caption_is_dropped_and_one_that_had_one_keeps_it(tmp_path):
    source = save(tmp_path / "data", scenes(4), {"0.png": []})
    settings = {"captioner": "echo", "caption_mode": "replace"}
    found = curate(source, tmp_path, answer=lambda requests: [b""] * len(requests), **settings)
    assert found.reasons == {"0.png": "no caption"}
    assert found.kept["1.png"]["captions"] == ["picture 1.png"]


def test_a_stopped_run_resumes_and_added_images_are_all_that_is_computed(tmp_path):
    source, asked = save(tmp_path / "data", scenes(30)), []
    settings = {"captioner": "echo", "caption_mode": "add", "data": {"shard_size": 12}}

    def stopping(requests):
        if len(asked) >= 16:
            raise KeyboardInterrupt
        asked.extend(requests)
        return echo(requests)

    with pytest.raises(KeyboardInterrupt):
        curate(source, tmp_path, answer=stopping, **settings)
    resumed = curate(source, tmp_path, **settings)
    assert (resumed.metrics["captioned"], resumed.metrics["fingerprinted"]) == (30 - len(asked), 0)
    assert resumed.inputs == curate(source, tmp_path / "unbroken", **settings).inputs
    assert not curate(source, tmp_path, **settings).ran
    save(tmp_path / "data", scenes(2, 30))
    grown = curate(source, tmp_path, **settings).metrics
    assert (grown["captioned"], grown["fingerprinted"], grown["model_labelled"]) == (2, 2, 32)
    for part in (tmp_path / "curation-parts").glob("*/*.parquet"):
        part.write_bytes(b"damaged")
    assert curate(source, tmp_path, blank=True, **settings).metrics["captioned"] == 32


def test_a_changed_threshold_loads_no_model_and_a_new_caption_costs_no_image(tmp_path, monkeypatch):
    source = save(tmp_path / "data", scenes(20))
    model = {"similarity_model": save_tiny_clip(tmp_path / "clip")}
    first = curate(source, tmp_path, drop_least_similar=0.1, min_side=8, **model)
    assert [*first.reasons.values()] == ["caption mismatch"] * 2 and first.metrics["embedded"] == 20
    with monkeypatch.context() as patch:
        patch.setattr(curation_models._Embedder, "__init__", None)
        worst = min(first.reasons)
        more = curate(source, tmp_path, drop_least_similar=0.25, keep=(worst,), **model)
    assert len(more.reasons) == 4 and first.reasons.keys() - more.reasons.keys() == {worst}
    with (tmp_path / "data/captions.jsonl").open("a") as file:
        file.write('{"image_path": "0.png", "caption": "another"}\n')
    assert curate(source, tmp_path, drop_least_similar=0.1, **model).metrics["embedded"] == 0


def test_a_model_of_the_wrong_kind_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"is a clip model\. Name a vision-language model"):
        curate("data", tmp_path, captioner=save_tiny_clip(tmp_path / "clip"))


@pytest.mark.slow
def test_real_models_in_workers_describe_a_cat_and_find_the_wrong_caption(tmp_path):
    files = "*.json", "*.txt", "*.jinja", "model.safetensors"
    photos = {"cat.jpg": data.chelsea(), "cup.jpg": data.coffee(), "rocket.jpg": data.rocket()}
    photos["pilot.jpg"] = data.astronaut()
    captions = {"cat.jpg": [], "cup.jpg": ["a cup of coffee", "a snowy mountain"]}
    captions |= {"rocket.jpg": ["a bowl of fruit"], "pilot.jpg": ["an astronaut"]}
    source = save(tmp_path / "data", {n: Image.fromarray(p) for n, p in photos.items()}, captions)
    found = curate(
        source,
        tmp_path,
        captioner=str(hub_model("HuggingFaceTB/SmolVLM-256M-Instruct", files)),
        similarity_model=str(hub_model("google/siglip-base-patch16-224")),
        drop_least_similar=0.4,
    )
    assert found.reasons == {"rocket.jpg": "caption mismatch"}
    assert found.kept["cup.jpg"]["captions"] == ["a cup of coffee"]
    assert "cat" in found.kept["cat.jpg"]["captions"][0].lower()
    assert found.kept["cat.jpg"]["model_labelled"] == [True]
