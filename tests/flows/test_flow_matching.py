"""Flow models through the pipeline, the command line and the registered model."""

import base64
import io
import json
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from flows.config import load_config
from flows.planning.plan import Plan
from infra.errors import UserError
from infra.storage.manifest import Manifest
from tasks import load_bundle
from tasks.stages.train_dalle import objective
from tests.interruptions import Lost, lose_at
from tests.stored.make_home import write_images
from tests.support import hub_model, tessera_here, tessera_json_here

BRIEF = [
    "data={image_size: 16, eval_fraction: 0.3}",
    "dalle.train={steps: 6, batch_size: 4, checkpoint_every: 2}",
    "evaluate={samples_per_prompt: 1, prompts: [a red circle], task_samples: 2}",
    "sampling.steps=2",
]
PROMPT = "a red circle"


@pytest.fixture
def images(monkeypatch, tmp_path):
    monkeypatch.setenv("TESSERA_HOME", str(tmp_path / "home"))
    write_images(tmp_path / "images")
    return tmp_path / "images"


def test_a_model_of_pixels_has_no_vae_to_plan_for_warn_of_or_report_on(in_process, images, capsys):
    in_process.run("flow", images, overrides=BRIEF, until="train_vae")
    said = capsys.readouterr().err
    assert "train_vae   skipped\n" in said and "memorise" not in said
    assert list(Plan.of(load_config("flow")).models) == ["dalle"]


def test_the_recipe_makes_a_model_that_edits_alike_wherever_it_is_used(in_process, images):
    result = in_process.run("flow", images, overrides=[*BRIEF, "dalle.tasks.super_resolution=1"])
    metrics = result["stages"]["evaluate"]["metrics"]
    assert metrics["psnr"] == 100 and "upscale_psnr" in metrics
    assert not {"frequency_loss", "caption_gain_per_image"} & metrics.keys()  # These are in nats.

    files = {"image": images / "0.png", "mask": images.parent / "mask.png"}
    Image.linear_gradient("L").save(files["mask"])
    options = {"negative_prompt": "a blue square", "strength": 0.8, "steps": 3}
    bundle = load_bundle(result["model"])
    (wanted,) = np.stack(bundle.generate(PROMPT, **files, **options))
    for name in options:
        assert (wanted != bundle.generate(PROMPT, **files, **options | {name: None})[0]).any()

    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (files | options).items()]
    command = ["generate", result["model"], PROMPT, "--out", images.parent / "out"]
    drawn = tessera_json_here(*command, *flags)
    assert np.array_equal(Image.open(Path(drawn["out"], drawn["images"][0]["file"])), wanted)
    assert (
        "absent.png: There is no" in tessera_here(*command, "--image=absent.png", status=2).stderr
    )

    (saved,) = (e for e in images.parent.glob("home/**/MLmodel") if "init_image" in e.read_text())
    image, mask = (base64.b64encode(each.read_bytes()).decode() for each in files.values())
    row = {"prompt": PROMPT, "negative_prompt": options.pop("negative_prompt")}
    table = pd.DataFrame([row | {"init_image": image, "mask_image": mask}])
    (served,) = mlflow.pyfunc.load_model(str(saved.parent)).predict(table, options)["image"]
    assert np.array_equal(Image.open(io.BytesIO(base64.b64decode(served))), wanted)


def test_a_resumed_run_ends_with_the_same_weights(in_process, images, monkeypatch):
    def weights(storage):
        changes = [*BRIEF, f"storage={images.parent / storage}", "data.channels=1"]
        result = in_process.run("flow", images, overrides=changes, until="train_dalle")
        files = Manifest.load(result["stages"]["train_dalle"]["uri"]).files
        return files["transformer-00000.safetensors"].sha256

    unbroken = weights("unbroken")
    asked = lose_at(monkeypatch, objective.DalleObjective, 4)
    with pytest.raises(Lost):
        weights("broken")
    assert weights("broken") == unbroken
    assert asked.count(0) == 1


@pytest.mark.slow
def test_families_that_share_a_vae_are_compared_by_their_images(in_process, images):
    def run(*changes):
        shared = ["vae.train.steps=2", "vae.min_code_usage=0", "promote.min_samples=4"]
        return in_process.run("smoke", images, overrides=[*BRIEF, *shared, *changes])

    assert run()["promoted"]
    unjudged = run("dalle.model.type=flow")
    assert unjudged["stages"]["encode"]["status"] == "cached"
    assert not unjudged["promoted"] and "different kinds of generator" in unjudged["reason"]
    features = {"features": str(hub_model("facebook/dinov2-small")), "feature_size": 28}
    judged = run("dalle.model.type=flow", f"evaluate={json.dumps(features)}")
    assert "its kernel distance is" in judged["reason"]


@pytest.mark.parametrize(
    ("recipe", "change", "message"),
    [
        ("flow", "dalle.tasks.image_to_text=1", "cannot learn to caption"),
        ("flow", "data.image_size=36", "divide the side by 8, but it has 36 pixels"),
        ("flow", "vae.model={type: vae, quantizer: gumbel}", "needs vae.model.quantizer=fsq"),
        ("flow", "dalle.model.type=transformer", "It needs dalle.model.type=flow"),
        ("smoke", "dalle.model.patch_size=2", "has no setting dalle.model.patch_size"),
    ],
)
def test_settings_that_do_not_go_together_are_refused_before_any_work(recipe, change, message):
    with pytest.raises(UserError, match=message):
        load_config(recipe, overrides=[change])
