"""Retraining from the champion, and a registry that only gets better."""

import json
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
from PIL import Image

from flows.evaluation import evaluation
from flows.pipeline import pipeline
from infra import registry, tracking
from infra.manifest import Manifest, store
from infra.registry import Version
from tasks.config import EvaluateConfig, PromoteConfig
from tasks.lineage import Generation, ancestry
from tasks.promotion import (
    Challenger,
    beats,
    failed_gates,
    judge,
    too_few_to_compare,
    unseen_samples,
)
from tests.flows.support import SETTINGS, ran
from tests.precompute.support import save_tiny_clip
from tests.support import hub_model, tessera, tessera_here, tessera_json


def aliases():
    return {a: v.number for v, names in registry.versions("nightly").items() for a in names}


def test_the_first_version_starts_from_nothing_and_is_promoted(nights):
    assert (nights.start["model"], nights.start["promoted"]) == ("models:/nightly/1", True)
    assert nights.start["stages"]["train_dalle"]["metrics"]["steps"] == 5


def test_changed_data_cost_in_proportion_and_a_better_version_is_promoted(nights):
    metrics = {name: stage["metrics"] for name, stage in nights.better["stages"].items()}
    assert (
        metrics["shard"]["decoded"],
        metrics["shard"]["kept"],
        metrics["encode"]["encoded"],
    ) == (2, 54, 2)
    assert "steps" not in metrics["train_vae"]
    assert metrics["train_dalle"]["steps"] == 15
    assert (nights.better["model"], nights.better["promoted"]) == ("models:/nightly/2", True)
    assert nights.better["reason"].endswith("it is better.")


def test_reordered_data_register_nothing_although_the_champion_has_moved(nights):
    assert (nights.same["model"], nights.same["promoted"]) == ("models:/nightly/2", False)
    assert set(ran(nights.same)) <= {"shard"}


def test_a_worse_version_is_held_back_and_its_card_says_why(nights):
    assert (nights.worse["model"], nights.worse["promoted"]) == ("models:/nightly/3", False)
    assert aliases() == {"champion": 2, "challenger": 3}
    card = tracking.client().get_model_version("nightly", "3").description
    assert card.startswith(f"**Held back.** {nights.worse['reason']}")
    assert "it is worse" in card
    assert 'load_bundle("models:/nightly/3")' in card


def test_what_any_ancestor_trained_on_is_left_out_of_a_comparison(nights):
    tokens = Manifest.load(nights.better["stages"]["encode"]["uri"])
    line = list(ancestry("models:/nightly/3"))
    assert [each.model for each in line] == [f"models:/nightly/{n}" for n in (3, 2, 1)]
    sizes = tokens.details["shard_sizes"]["eval"]
    assert len(unseen_samples(tokens, line)) == sum(sizes)
    leaky = replace(
        tokens, uri="leaky", files={"train/00000.parquet": tokens.files["eval/00000.parquet"]}
    )
    assert len(unseen_samples(tokens, [*line, Generation("old", None, leaky)])) == sum(sizes[1:])


def test_models_that_cannot_be_compared_fairly_are_not(nights, tmp_path):
    stages, context = nights.worse["stages"], SimpleNamespace(name="nightly")
    dalle, tokens = (Manifest.load(stages[name]["uri"]) for name in ("train_dalle", "encode"))

    def reason(dalle, **evaluate):
        made = dalle, tokens, stages["evaluate"]["metrics"]
        challenger = Challenger(*made, None, EvaluateConfig(**evaluate), None)
        verdict = judge.fn(context, challenger, PromoteConfig(min_caption_gain=None))
        assert not verdict.promote
        return verdict.reason

    assert "promote.min_samples is 20" in reason(dalle)
    moved = replace(dalle, uri=str(tmp_path / "dalle" / "moved")).commit()
    assert "can no longer be found" in reason(moved)
    larger = store(moved.uri, "vae.json", b'{"image": {"size": 64}}')
    other = replace(moved, files=moved.files | {"vae.json": larger})
    assert "whose VAE is another" in reason(other)
    assert "another size" in reason(other, features="any")


def test_too_small_a_split_is_warned_of_while_it_can_still_be_raised():
    assert "With 19 pictures held out" in too_few_to_compare(19, PromoteConfig())
    assert too_few_to_compare(20, PromoteConfig()) is None
    assert too_few_to_compare(19, PromoteConfig(when="always")) is None


def test_a_model_with_another_vae_is_scored_and_compared_by_its_pictures(first, services, tmp_path):
    pipeline("smoke", str(first.data), "scored", SETTINGS)
    judges = [f"evaluate.features={hub_model('facebook/dinov2-small')}", "evaluate.feature_size=28"]
    judges += [f"evaluate.clip={save_tiny_clip(tmp_path)}", "promote.min_samples=4"]
    ruined = ["vae.train.steps=1", "vae.min_code_usage=0", "dalle.train.steps=1"]
    result = pipeline("smoke", str(first.data), "scored", [*SETTINGS, *judges, *ruined])
    metrics = result["stages"]["evaluate"]["metrics"]
    assert metrics["scored_samples"] == result["stages"]["shard"]["metrics"]["num_eval"]
    assert min(metrics["frechet_distance"], metrics["reconstruction_kernel_distance"]) > 0
    assert 0 < abs(metrics["clip_score"] - metrics["held_out_clip_score"]) < 200
    assert not result["promoted"]
    assert re.search("its kernel distance is .* it is worse", result["reason"])
    card = tracking.client().get_model_version("scored", "2").description
    assert re.search(r"`frechet_distance`.*Scored by .*dinov2-small.* at 28 px", card, re.S)


def test_a_picture_leads_back_to_its_data(nights, tmp_path):
    tessera_here("generate", "models:/nightly/2", "a red circle", "--out", tmp_path)
    row = json.loads((tmp_path / "manifest.jsonl").read_text())
    found = tessera_json("models", "lineage", tmp_path / row["file"])
    assert (found["picture"]["prompt"], found["model"]) == ("a red circle", "models:/nightly/2")
    assert (found["parents"], found["decision"], len(found["code"])) == (
        ["models:/nightly/1"],
        "promoted",
        24,
    )
    for name, stage in {"shards": "shard", "vae": "train_vae", "dalle": "train_dalle"}.items():
        assert found["outputs"][name]["uri"] == nights.better["stages"][stage]["uri"]
    assert found["rejects"].startswith(found["outputs"]["shards"]["uri"])
    Image.new("RGB", (1, 1)).save(tmp_path / "other.png")
    assert (
        "does not say which"
        in tessera_here("models", "lineage", tmp_path / "other.png", status=2).stderr
    )


def test_a_version_is_evaluated_on_its_own_data_or_on_all_of_others(nights, pictures):
    same = ["evaluate.samples_per_prompt=1", "evaluate.max_samples=128"]
    own = evaluation("models:/nightly/2", overrides=same)
    assert own["metrics"] == nights.better["stages"]["evaluate"]["metrics"]
    other = tessera_json("models", "evaluate", "models:/nightly/2", "--data", pictures)
    assert other["stages"]["shard"]["metrics"]["num_eval"] == 54
    assert other["metrics"]["image_loss"] != own["metrics"]["image_loss"]
    assert len(registry.versions("nightly")) == 3


def test_a_person_can_promote_and_roll_back(nights):
    assert "nightly/3 is now" in tessera("models", "promote", "models:/nightly@challenger").stdout
    assert aliases() == {"champion": 3}
    assert tessera_json("models", "rollback", "nightly") == {"champion": "models:/nightly/2"}
    assert registry.roll_back("nightly").number == 1
    assert "took no other" in tessera_here("models", "rollback", "nightly", status=2).stderr
    registry.promote(Version("nightly", 2))
    registry.set_alias(Version("nightly", 3), "challenger")


@pytest.mark.parametrize(
    ("changes", "failed"),
    [
        ({}, []),
        ({"caption_gain": -0.1}, ["caption_gain"]),
        ({"caption_gain": 0}, []),
        ({"psnr": 19, "image_loss": float("nan")}, ["psnr", "image_loss"]),
        ({"image_loss": 3.5}, ["image_loss"]),
        ({"frechet_distance": 90, "clip_score": 4}, ["frechet_distance", "clip_score"]),
    ],
)
def test_gates(changes, failed):
    metrics = {"caption_gain": 0.1, "psnr": 25, "image_loss": 2}
    metrics |= {"frechet_distance": 10, "clip_score": 30} | changes
    limits = {"max_image_loss": 3, "max_frechet_distance": 50, "min_clip_score": 5}
    found = failed_gates(metrics, PromoteConfig(min_psnr=20, **limits))
    assert [sentence.split()[1] for sentence in found] == failed


@pytest.mark.parametrize(("loss", "how"), [(1.7, "better"), (1.9, "no different"), (2.3, "worse")])
def test_a_gain_within_the_noise_is_none(loss, how):
    figures = {"samples": 50, "challenger_loss": loss, "champion_loss": 2, "standard_error": 0.1}
    promote, reason = beats(figures, 2, Version("m", 1), "image loss")
    assert (promote, reason.endswith(f"it is {how}.")) == (how == "better", True)
