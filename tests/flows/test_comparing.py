"""`models list`, `models compare` and `sweep`."""

import re

import pytest
from PIL import Image

from flows.comparison import comparison
from flows.config.variants import variants
from flows.reporting.tables import comparison_report, comparison_text
from flows.sweep import sweep
from infra.errors import UserError
from infra.tracking import registry
from tests.flows.support import BRIEF
from tests.support import hub_model, tessera_here, tessera_json_here

ONE, TWO = "models:/pair/1", "models:/pair/2"
FEW = ["evaluate={prompts: [a red circle], samples_per_prompt: 2, task_samples: 2}"]


def test_the_list_has_dates_figures_and_decisions(pair):
    second, first = tessera_json_here("models", "list", "pair")["models"]
    assert (second["model"], second["aliases"], second["decision"]) == (
        TWO,
        ["champion"],
        "promoted",
    )
    assert first["metrics"]["image_loss"] == pair[0]["stages"]["evaluate"]["metrics"]["image_loss"]
    text = tessera_here("models", "list", "pair").stdout
    assert "Image loss" in text and first["created"][:4] in text and second["reason"] in text
    assert "Its models are: " in tessera_here("models", "list", "pear", status=2).stderr


def test_a_comparison_has_figures_on_the_same_images_the_differences_and_a_sheet(
    pair, in_process, tmp_path, monkeypatch
):
    titles = []
    monkeypatch.setattr("flows.execution.runs._show", titles.append)
    result = comparison([ONE, "models:/pair@champion"], "", FEW, str(tmp_path))
    assert str(titles[-1]) == "pair v1 compared with v2 done"
    for found, own in zip(result["models"], pair, strict=True):
        for name in ("image_loss", "caption_gain", "psnr", "psnr_error"):
            wanted = own["stages"]["evaluate"]["metrics"][name]
            assert found["metrics"][name] == pytest.approx(wanted, abs=1e-4), name
    assert result["settings"]["sampling.guidance"] == [3, 2]
    assert {key.rpartition(".")[0] for key in result["settings"]} == {"dalle.tasks", "sampling"}
    assert result["best"] is None
    assert "(sampling.guidance is 3 against 2), which no loss can judge" in result["findings"][0]
    assert Image.open(result["sheet"]).width > 4 * 96
    assert result["sheet"] in comparison_text(result)
    assert "| sampling.guidance | 3 | 2 |" in comparison_report(result)


def test_images_that_a_model_trained_on_are_left_out(pair, images, in_process, tmp_path):
    result = comparison([ONE, TWO], str(images), FEW, str(tmp_path))
    counts = pair[0]["stages"]["shard"]["metrics"]
    assert result["data"]["images"] == counts["num_eval"]
    assert f"{counts['num_train']} more images are left out" in result["notes"][0]


def test_a_model_is_not_compared_with_itself(pair):
    said = tessera_here("models", "compare", TWO, "models:/pair@champion", status=2).stderr
    assert "needs two different models" in said


def test_a_sweep_shares_stages_outlives_a_failure_and_registers_nothing(
    images, in_process, tmp_path
):
    vary = ["dalle.train.lr=1e-3,1e-2,1e30"]
    changes = [*BRIEF, *FEW, "dalle.train.max_skipped_steps=0"]
    result = sweep("smoke", vary, str(images), "swept", changes, str(tmp_path))
    assert [each["label"] for each in result["models"]] == ["lr=1e-3", "lr=1e-2"]
    _, second, failed = result["runs"]
    assert [name for name, each in second["stages"].items() if each["status"] == "ran"] == [
        "train_dalle",
        "evaluate",
    ]
    assert "finite" in failed["error"] and "lr=1e30 failed." in comparison_text(result)
    assert result["best"] == "lr=1e-2"
    assert re.match("lr=1e-2 is the best. On .* its image loss .* is better", result["findings"][0])
    assert result["settings"] == {"dalle.train.lr": [0.001, 0.01]}
    assert not [version for version in registry.versions() if version.name.startswith("swept")]


@pytest.mark.slow
def test_the_commands_run_as_flows(pair, images, services, tmp_path):
    options = ["--out", tmp_path, *(f"--set={each}" for each in FEW)]
    assert Image.open(tessera_json_here("models", "compare", ONE, TWO, *options)["sheet"])
    options += [f"--set={each}" for each in BRIEF] + ["--data", images, "--name", "guided"]
    text = tessera_here("sweep", "smoke", "--vary", "sampling.guidance=1,4", *options).stdout
    assert "which no loss can judge" in text and "no run is recommended" in text
    text = tessera_here("sweep", "smoke", "--vary", "dalle.train.lr=1e-3,1e-2", *options).stdout
    assert text.rstrip().endswith("--set dalle.train.lr=1e-2")


@pytest.mark.slow
def test_a_sweep_over_vaes_is_decided_by_samples_and_never_by_losses(images, in_process, tmp_path):
    def swept(*changes):
        changes = [*BRIEF, *FEW, "dalle.train.steps=60", "data.eval_fraction=0.4", *changes]
        vary = ["vae.train.steps=1,200"]
        return sweep("smoke", vary, str(images), "vaes", changes, str(tmp_path))

    result = swept()
    # A VAE that has learned nothing gives codes that are easy to predict.
    poor, sound = (each["metrics"] for each in result["models"])
    assert poor["image_loss"] < sound["image_loss"] and poor["psnr"] < sound["psnr"]
    assert result["best"] is None
    assert "They have different VAEs" in result["findings"][0]
    features = hub_model("facebook/dinov2-small")
    result = swept(f"evaluate.features={features}", "evaluate.feature_size=28")
    assert result["best"] == "steps=200"
    assert "its kernel distance" in result["findings"][0]


def test_a_sweep_recommends_no_junk(images, in_process, tmp_path):
    changes = [*BRIEF, *FEW, "promote.allow_junk=false"]
    vary = ["dalle.train.lr=1e-3,1e-2"]
    result = sweep("smoke", vary, str(images), "junk", changes, str(tmp_path))
    assert result["best"] is None
    assert "would be held back. Its samples are probably junk" in result["findings"][-1]


def test_a_value_may_be_a_list():
    found = variants("smoke", "", "", [], ["vae.model.levels=[5, 5],[8, 8, 8]", "seed=1,2"])
    assert [(each.run.vae.model.levels, each.run.seed) for each in found] == [
        (levels, seed) for levels in [(5, 5), (8, 8, 8)] for seed in (1, 2)
    ]


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        (["seed"], "should be KEY=A,B"),
        (["seed=1"], "2 to 64 runs"),
        (["seed=1,2", "seed=3,4"], "varied twice"),
        (["name=a,b"], "the same in every run"),
        (["dalle.train.lr=1e-3,-1"], "dalle.train.lr"),
    ],
)
def test_a_mistake_in_a_sweep_shows_before_any_training(vary, message):
    with pytest.raises(UserError, match=message):
        variants("smoke", "", "", [], vary)
