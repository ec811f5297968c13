"""What format 1 promised. The values here were recorded with it, and never change.

A key that changes makes every user train again, and a name that goes breaks their programs.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from flows.config import load_config
from infra import tracking
from infra.tracking import registry
from tasks import load_bundle
from tests.stored.make_home import PROMPT
from tests.stored.surface import surface

PINS = json.loads(Path(__file__).with_name("format-1-pins.json").read_text())
PUBLIC = json.loads(Path(__file__).with_name("format-1-public.json").read_text())
STAGES = ["shard", "train_vae", "encode", "train_dalle", "evaluate", "register"]


def curve(result, stage):
    (file,) = Path(result["stages"][stage]["uri"]).glob("curves-*.json")
    return [point["loss"] for point in json.loads(file.read_text())]


def test_a_rerun_is_cached_throughout_and_draws_the_same_pixels(released, in_process):
    result = in_process.run(released / "kept.yaml")
    assert {name: stage["status"] for name, stage in result["stages"].items()} == dict.fromkeys(
        STAGES, "cached"
    )
    assert (result["model"], in_process.jobs) == ("models:/kept/1", [])
    drawn = np.stack(load_bundle("models:/kept@champion", "cpu").generate(PROMPT, 4)).astype(int)
    assert np.abs(drawn - np.load(released / "drawn.npy")).max() <= 1  # Another CPU's rounding.


@pytest.mark.parametrize("change", PINS["keys"])
def test_the_first_job_after_a_change_has_the_key_that_it_had(released, in_process, change):
    job = in_process.first_job(released / "kept.yaml", overrides=change.split("; "))
    assert f"{job.kind}/{job.key}" == PINS["keys"][change]


@pytest.mark.parametrize("parent", PINS["parents"])
def test_fine_tuning_has_the_key_that_it_had(released, in_process, parent):
    changes = [f"dalle.init={parent}", "seed=2"]
    in_process.run(released / "kept.yaml", overrides=changes, until="encode")
    job = in_process.first_job(released / "kept.yaml", overrides=changes)
    assert f"{job.kind}/{job.key}" == PINS["parents"][parent]


@pytest.mark.parametrize("recipe", PINS["recipes"])
def test_a_recipe_asks_for_the_jobs_that_it_did(released, in_process, recipe, monkeypatch):
    """As it was released: a recipe may since have been improved, but its settings mean the same.

    Its transformer is put on the stored VAE, since a new one's weights depend on the CPU.
    """
    monkeypatch.setattr("flows.config._RECIPES", Path(__file__).with_name("recipes"))
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:9")  # This machine's memory may be too small.
    changes = ["compute={target: ray, mesh: {model: 1}}", "data.eval_fraction=0.2"]
    vae = in_process.first_job(recipe, released / "images", overrides=changes, until="train_vae")
    section = json.dumps(load_config(recipe).model_dump(mode="json")["dalle"])
    changes = [f"dalle={section}", "compute={target: ray}"]
    dalle = in_process.first_job(released / "kept.yaml", overrides=changes, until="train_dalle")
    assert [vae.key, dalle.key] == PINS["recipes"][recipe]


@pytest.mark.parametrize("change", PINS["curves"])
def test_training_follows_the_stored_loss_curve(released, in_process, change):
    stage = f"train_{change.partition('.')[0]}"
    result = in_process.run(released / "kept.yaml", overrides=change.split("; "), until=stage)
    assert curve(result, stage) == pytest.approx(PINS["curves"][change], rel=1e-4)


@pytest.fixture(scope="module")
def public():
    return surface()


@pytest.mark.parametrize("name", PUBLIC["callables"])
def test_a_public_function_takes_what_it_took(public, name):
    before, now = PUBLIC["callables"][name], public["callables"][name]
    assert set(before) <= set(now)
    by_place = [each for each in before if " positional" in each]
    assert now[: len(by_place)] == by_place
    assert not [each for each in set(now) - set(before) if each.endswith(" required")]


def test_every_command_takes_what_it_took(public):
    for name, before in PUBLIC["commands"].items():
        added = set(public["commands"][name]) - set(before)
        gone = set(before) - set(public["commands"][name])
        # What was required may have become optional.
        assert {each.replace(" required", " optional") for each in gone} <= added, name
        assert not [each for each in added if each.endswith(" required")], name


def test_every_setting_takes_its_old_default(public):
    assert PUBLIC["settings"].keys() <= public["settings"].keys()
    overrides = [
        f"{key}={value if isinstance(value, str) else json.dumps(value)}"
        for key, value in PUBLIC["settings"].items()
    ]
    assert load_config("smoke", overrides=overrides).dalle.model.width == 512


def test_the_registered_model_takes_the_columns_and_parameters_that_it_took(released, in_process):
    from mlflow.models import Model

    result = in_process.run(released / "kept.yaml", name="anew")
    assert result["model"] == "models:/anew/1"
    saved = [Model.load(str(path.parent)) for path in released.rglob("MLmodel")]
    for kind in ("", "-vae"):
        old, new = sorted(
            (each for each in saved if (each.signature.params is None) == bool(kind)),
            key=lambda each: each.utc_time_created,
        )
        for part in ("inputs", "outputs", "params"):
            before, now = (getattr(each.signature, part) for each in (old, new))
            assert before is None or all(each in now.to_dict() for each in before.to_dict())


def test_a_rerun_without_judges_leaves_a_versions_scores(released, in_process):
    version = registry.Version("kept", 1)
    run = tracking.client().get_model_version("kept", "1").run_id
    tracking.Run(run).metrics("evaluation", {"frechet_distance": 4.0})
    in_process.run(released / "kept.yaml")
    assert registry.evaluation(version)[0]["frechet_distance"] == 4
