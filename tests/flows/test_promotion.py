"""Retraining from the champion, and a registry that only gets better."""

import functools
import json
import re
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
from PIL import Image

from flows.evaluation import evaluation
from infra import tracking
from infra.devices.compute import ComputeConfig
from infra.storage.manifest import Manifest, store
from infra.tracking import registry
from tasks.artifacts.kinds import root_of
from tasks.artifacts.lineage import ancestry, evaluation_of
from tasks.artifacts.stored_models import find_model
from tasks.data.shards import ShardSet
from tasks.evaluation.config import EvaluateConfig
from tasks.evaluation.held_out import training_history
from tasks.evaluation.held_out.selection import unseen_images
from tasks.evaluation.held_out.training_history import TrainingHistory, history_of
from tasks.evaluation.promotion import rule
from tasks.evaluation.promotion.config import PromoteConfig
from tasks.evaluation.promotion.rule import Challenger, judge, too_few_to_compare
from tests.flows.catalogue import NUM_IMAGES, Catalogue, card
from tests.flows.support import ran
from tests.precompute.support import save_tiny_clip
from tests.support import hub_model, tessera_here, tessera_json, tessera_json_here

STAGE = "train_dalle"


def aliases():
    return {a: v.number for v, names in registry.versions("nightly").items() for a in names}


def test_the_first_version_starts_from_nothing_and_is_promoted(nights):
    assert (nights.start["model"], nights.start["promoted"]) == ("models:/nightly/1", True)
    assert nights.start["stages"]["train_dalle"]["metrics"]["steps"] == 15


def test_changed_data_cost_in_proportion_and_a_better_version_is_promoted(nights):
    metrics = {name: stage["metrics"] for name, stage in nights.better["stages"].items()}
    assert (
        metrics["shard"]["decoded"],
        metrics["shard"]["kept"],
        metrics["encode"]["encoded"],
    ) == (2, NUM_IMAGES, 2)
    assert "steps" not in metrics["train_vae"]
    assert metrics["train_dalle"]["steps"] == 30
    assert (nights.better["model"], nights.better["promoted"]) == ("models:/nightly/2", True)
    assert re.fullmatch(
        r"On \d+ images .* it is better. On \d+ of the champion's own .* it is better.",
        nights.better["reason"],
    )
    assert card("nightly", 1).startswith("**Replaced.** models:/nightly/2 took its place")


def test_reordered_data_register_nothing_although_the_champion_has_moved(nights):
    assert (nights.same["model"], nights.same["promoted"]) == ("models:/nightly/2", False)
    assert set(ran(nights.same)) <= {"shard"}
    assert nights.same["reason"] == (
        "Nothing changed: these data and settings made models:/nightly/2, which is the champion."
    )


def test_a_worse_version_is_held_back_and_its_card_says_why(nights):
    assert (nights.worse["model"], nights.worse["promoted"]) == ("models:/nightly/3", False)
    assert aliases() == {"champion": 2, "challenger": 3}
    text = card("nightly", 3)
    assert text.startswith(f"**Held back.** {nights.worse['reason']}")
    assert "it is worse" in text
    assert 'load_bundle("models:/nightly/3")' in text
    assert nights.worse["champion"] == "models:/nightly/2"


def test_what_any_ancestor_trained_on_is_left_out_of_a_comparison(nights):
    tokens = Manifest.load(nights.better["stages"]["encode"]["uri"])
    line = list(ancestry("models:/nightly/3"))
    assert [each.model for each in line] == [f"models:/nightly/{n}" for n in (3, 2, 1)]
    sizes = tokens.details["shard_sizes"]["eval"]
    found = history_of(line[0].model, root_of(tokens.uri))
    assert len(unseen_images(found.shards, [found])) == sum(sizes)
    leaky = replace(
        tokens, uri="leaky", files={"train/00000.parquet": tokens.files["eval/00000.parquet"]}
    )
    after_a_leak = functools.reduce(
        TrainingHistory.extended_with, reversed(line), TrainingHistory(leaky)
    )
    assert len(after_a_leak.removed_image_ids) == len(found.removed_image_ids) + sizes[0]
    assert len(unseen_images(found.shards, [after_a_leak])) == sum(sizes[1:])


def test_a_comparison_reads_one_record_and_not_the_whole_chain(nights, monkeypatch):
    root, read = root_of(nights.better["stages"]["encode"]["uri"]), []
    made = history_of("models:/nightly/3", root)
    monkeypatch.setattr(
        training_history, "ancestry", lambda *a: (read.append(e) or e for e in ancestry(*a))
    )
    assert (history_of("models:/nightly/3", root), len(read)) == (made, 1)


def test_models_that_cannot_be_compared_fairly_are_not(nights, tmp_path):
    stages = nights.worse["stages"]
    target = SimpleNamespace(compute=ComputeConfig())
    context = SimpleNamespace(name="nightly", root=root_of(stages["encode"]["uri"]), target=target)
    dalle = Manifest.load(stages["train_dalle"]["uri"])
    shards = ShardSet.open(stages["shard"]["uri"])

    def reason(dalle, **evaluate):
        model = replace(find_model(nights.worse["model"]), uri=dalle.uri, files=dalle.files)
        metrics = stages["evaluate"]["metrics"]
        challenger = Challenger(model, shards, metrics, None, EvaluateConfig(**evaluate))
        config = PromoteConfig(allow_junk=True, min_caption_gain=None, min_samples=999)
        verdict = judge.fn(context, challenger, config)
        assert not verdict.promote
        return verdict.reason

    assert "promote.min_samples is 999" in reason(dalle)
    moved = replace(dalle, uri=str(tmp_path / "dalle" / "moved")).commit()
    assert "can no longer be found" in reason(moved)
    other = replace(moved, files=moved.files | {"vae.safetensors": dalle.files["vae.json"]})
    assert "They have different VAEs" in reason(other)
    larger = store(moved.uri, "vae.json", b'{"model": {}, "image": {"size": 64}}')
    other = replace(moved, files=moved.files | {"vae.json": larger})
    assert "another size" in reason(other, features="any")


def test_the_gates_and_the_comparison_share_one_search_for_copies(nights, monkeypatch):
    stages = nights.worse["stages"]
    context = SimpleNamespace(name="nightly", root=root_of(stages["encode"]["uri"]))
    for function in (history_of, unseen_images):
        monkeypatch.setattr(rule, function.__name__, mock.Mock(wraps=function))
    model = find_model(stages["train_dalle"]["uri"])
    shards = ShardSet.open(stages["shard"]["uri"])
    challenger = Challenger(model, shards, stages["evaluate"]["metrics"], None, EvaluateConfig())
    config = PromoteConfig(allow_junk=True, min_caption_gain=-1e9, min_samples=999)
    assert "are new to both" in judge.fn(context, challenger, config).reason
    assert (rule.history_of.call_count, rule.unseen_images.call_count) == (2, 1)


def test_too_small_a_split_is_warned_of_while_it_can_still_be_raised():
    assert "and these data have 19." in too_few_to_compare(19, PromoteConfig())
    assert too_few_to_compare(20, PromoteConfig()) is None
    assert too_few_to_compare(19, PromoteConfig(when="always")) is None


@pytest.mark.slow
def test_a_model_with_another_vae_is_scored_and_compared_by_its_images(tmp_path):
    shop = Catalogue(tmp_path, "scored")
    sound = ["vae.train.steps=200", "dalle.train.steps=40", "sampling.guidance=1"]
    shop.night(*sound)
    extractors = [
        f"evaluate.features={hub_model('facebook/dinov2-small')}",
        "evaluate.feature_size=28",
    ]
    extractors += [
        f"evaluate.clip={save_tiny_clip(tmp_path)}",
        "dalle.init=null",
        "promote.margin=0",
    ]
    result = shop.night(*extractors, "vae.train.steps=1", "dalle.train.steps=1")
    metrics = result["stages"]["evaluate"]["metrics"]
    assert metrics["scored_samples"] == result["stages"]["shard"]["metrics"]["num_eval"]
    assert min(metrics["frechet_distance"], metrics["reconstruction_kernel_distance"]) > 0
    assert 0 < abs(metrics["clip_score"] - metrics["held_out_clip_score"]) < 200
    assert not result["promoted"]
    assert re.search("its kernel distance is .* it is worse", result["reason"])
    scored = r"Fréchet distance.*Scored by .*dinov2-small.* at 28 px"
    assert re.search(scored, card("scored", 2), re.S)

    registry.promote(registry.resolve(result["model"]))
    shop.draw("new.png", 1000)
    barely_tuned = ["dalle.init=models:/scored/1", "dalle.train={steps: 1, lr: 1.0e-6}"]
    better = shop.night(*extractors, "sampling.guidance=1", *barely_tuned)
    assert better["promoted"], better["reason"]
    assert "champion's own held-out images that neither trained on, its kernel" in better["reason"]


def test_an_image_leads_back_to_its_data(nights, tmp_path):
    tessera_here("generate", "models:/nightly/2", "a red circle", "--out", tmp_path)
    row = json.loads((tmp_path / "manifest.jsonl").read_text())
    found = tessera_json_here("models", "lineage", tmp_path / row["file"])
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


def test_a_version_is_evaluated_on_its_own_data_or_on_all_of_others(nights, images, in_process):
    same = ["evaluate.samples_per_prompt=1"]
    own = evaluation("models:/nightly/2", overrides=same)
    assert own["metrics"] == nights.better["stages"]["evaluate"]["metrics"]
    other = evaluation("models:/nightly/2", str(images), same)
    assert other["stages"]["shard"]["metrics"]["num_eval"] == 54
    assert other["metrics"]["image_loss"] != own["metrics"]["image_loss"]
    assert len(registry.versions("nightly")) == 3


@pytest.mark.slow
def test_the_commands_import_what_they_need(nights, images, services):
    assert tessera_json("models", "lineage", "models:/nightly/2")["decision"] == "promoted"
    assert tessera_json("models", "promote", "models:/nightly/2")["champion"].endswith("/2")
    quick = ["--data", images, "--set", "evaluate.samples_per_prompt=1"]
    assert tessera_json("models", "evaluate", "models:/nightly/2", *quick)["metrics"]["psnr"] > 0


def test_cards_and_tags_follow_a_person_who_promotes_and_rolls_back(tmp_path):
    shop, client = Catalogue(tmp_path, "manual"), tracking.client()
    shop.night()
    held = shop.night("dalle.init=null", "sampling.guidance=2", "promote.when=never")
    client.update_model_version("manual", "2", card("manual", 2) + "\n\nNotes of my own.")

    def standing(number):
        tags = client.get_model_version("manual", str(number)).tags
        heading = f"**{tags['tessera.decision'].capitalize()}.** {tags['tessera.reason']}\n\n"
        assert card("manual", number).startswith(f"{heading}# manual\n")
        return tags["tessera.decision"], tags["tessera.reason"].partition(" The verdict")[0]

    assert (
        "manual/2 is now" in tessera_here("models", "promote", "models:/manual@challenger").stdout
    )
    assert list(registry.versions("manual").values()) == [["champion"], []]
    assert standing(2) == (
        "promoted",
        "A person made it the champion in place of models:/manual/1.",
    )
    assert standing(1) == ("replaced", "models:/manual/2 took its place as the champion.")
    again = shop.night()
    assert (again["model"], again["champion"]) == ("models:/manual/1", "models:/manual/2")
    assert re.match("Nothing changed.* The champion is models:/manual/2", again["reason"])

    assert tessera_json_here("models", "rollback", "manual") == {"champion": "models:/manual/1"}
    assert standing(1) == ("promoted", "A person rolled back to it from models:/manual/2.")
    assert standing(2) == ("rolled back", "A person made models:/manual/1 the champion again.")
    assert card("manual", 2).count(held["reason"]) == 1
    assert card("manual", 2).endswith("Notes of my own.")
    assert "took no other" in tessera_here("models", "rollback", "manual", status=2).stderr


def test_fine_tuning_keeps_what_the_user_set_wherever_the_weights_allow(nights, capsys):
    def tuned(parent, *changes):
        result = nights.night(f"dalle.init={parent}", "dalle.train.steps=1", *changes, until=STAGE)
        output = Manifest.load(result["stages"][STAGE]["uri"])
        return output.uri, json.loads(output.files["transformer.json"].read())

    own = dict.fromkeys(["embed_dropout", "attention_dropout", "residual_dropout", "z_loss"], 0.1)
    changes = [f"dalle.model={own}", "dalle.text.max_tokens=9", "dalle.tasks.image_to_text=1"]
    child, made = tuned("models:/nightly/1", *changes, "dalle.model.width=64")
    assert made["model"].items() >= (own | {"width": 16}).items()
    assert made["max_text_tokens"] == 9
    assert "holds, so dalle.model.width is 16." in " ".join(capsys.readouterr().err.split())

    # What is not set is the parent's, and a setting holds even at its default.
    _, made = tuned(child, "dalle.model.z_loss=0", "dalle.tasks.image_to_text=0")
    assert made["model"].items() >= (own | {"z_loss": 0}).items()
    assert (made["max_text_tokens"], made["tasks"]) == (9, ["text_to_image"])


def test_the_served_model_answers_a_misspelt_parameter_with_400(nights):
    from mlflow.exceptions import MlflowException
    from mlflow.pyfunc import load_model, scoring_server

    model = load_model(str(registry.download(registry.resolve("models:/nightly/1"))))

    def ask(**params):
        body = json.dumps({"dataframe_records": [{"prompt": "a red circle"}], "params": params})
        schema = model.metadata.get_input_schema()
        return scoring_server.invocations(body, "application/json", model, schema)

    assert ask(guidance=2.0).status == 200
    with pytest.raises(MlflowException, match="Did you mean guidance") as refusal:
        ask(guidence=2.0)
    assert refusal.value.get_http_status_code() == 400


def test_a_version_keeps_its_own_figures_whatever_its_run_logs_later(nights):
    version = registry.resolve(nights.better["model"])
    own = nights.better["stages"]["evaluate"]["metrics"]
    run = tracking.client().get_model_version(version.name, str(version.number)).run_id
    tracking.Run(run).metrics("evaluation", {"caption_gain": 123.0, "frechet_distance": 4.0})
    assert registry.evaluation(version) == (own, "")


def test_an_evaluation_with_other_sampling_settings_is_not_a_models_own(nights):
    model = find_model(nights.start["model"])
    found = evaluation_of(model.uri, model.sampling)
    assert found.uri == nights.start["stages"]["evaluate"]["uri"]
    assert evaluation_of(model.uri, model.sampling | {"steps": 50}) is None
