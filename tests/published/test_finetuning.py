"""LoRA and full fine-tuning through the pipeline, and what is stored and exported of them."""

import base64
import io
import json
import shutil
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image

from benchmarks.published import references, stand_ins
from flows.config import load_config
from flows.planning.plan import Plan
from infra.errors import UserError
from infra.storage.manifest import Manifest
from models.errors import ModelError
from tasks import load_bundle
from tasks.artifacts.lineage import describe
from tasks.artifacts.stored_models import find_model
from tasks.inference.playground.model_cache import ModelCache
from tasks.inference.publishing.export import export_model
from tasks.stages.train_dalle import objective
from tests.in_process import InProcess
from tests.interruptions import Lost, lose_at
from tests.stored.make_home import write_images
from tests.support import tessera_here, tessera_json_here

PROMPT = "a red circle"
BRIEF = [
    "data.eval_fraction=0.3",
    "data.image_ids=resized",  # What eight steps gain depends on which images are held out.
    "dalle.train={steps: 8, batch_size: 4, lr: 0.02, checkpoint_every: 2, patience: null}",
    "dalle.train.precision=fp32",
    "evaluate={samples_per_prompt: 1, prompts: [a red circle], task_samples: 2}",
    "promote={min_samples: 4, min_caption_gain: null, allow_junk: true}",
]
TINY_OWN = ["data.image_size=16", "vae.train.steps=2", "vae.min_code_usage=0"]


def draw(model):
    return np.stack(load_bundle(model, "cpu").generate(PROMPT, 2))


def output(result, stage="train_dalle"):
    return Manifest.load(result["stages"][stage]["uri"])


@pytest.fixture(scope="module")
def tuned(janus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    write_images(folder / "images")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TESSERA_HOME", str(folder / "home"))
        pipeline = InProcess(patch)

        def run(*changes, name=""):
            changes = [*BRIEF, f"dalle.init=hf:{janus}", *changes]
            return pipeline.run("finetune", folder / "images", name, changes)

        yield run(), run


def test_the_playground_offers_the_untuned_base(tuned, janus):
    cache = ModelCache([tuned[0]["model"]], "cpu")
    base = cache.open(cache.open(tuned[0]["model"]).describe()["base"])
    assert (base.uri, base.base_uri) == (f"hf:{janus}", None)


def test_a_version_holds_adapters_and_names_its_base(tuned, janus):
    result, run = tuned
    stored = find_model(result["model"])
    assert [name for name in stored.files if name.endswith(".safetensors")] == [
        "transformer-lora-00000.safetensors"
    ]
    assert stored.spec.base["name"] == str(janus)
    assert stored.policy.size == 16  # The recipe leaves that to the model.
    contents = Path(stored.files["vae.json"].url).with_name("bundle.json").read_text()
    assert json.loads(contents)["format"] == 3
    metrics = result["stages"]["evaluate"]["metrics"]
    assert metrics["image_loss"] < metrics["base_image_loss"] - 0.01
    # Training measured the adapters as they were, and evaluation merged them.
    assert output(result).metrics["image_loss"] == pytest.approx(metrics["image_loss"], abs=1e-4)
    assert "base.png" in output(result, "evaluate").files
    assert describe(result["model"])["parents"] == [f"hf:{janus}"]
    assert (draw(result["model"]) != draw(f"hf:{janus}")).any()
    assert {stage["status"] for stage in run()["stages"].values()} == {"cached"}


def test_the_export_loads_in_peft_is_served_and_carries_the_licence(tuned, janus, tmp_path):
    import peft

    model = tuned[0]["model"]
    export_model(model, adapter := tmp_path / "adapter")
    tessera_json_here("models", "export", model, merged := tmp_path / "merged", "--merge")
    whole = transformers.JanusForConditionalGeneration.from_pretrained
    processor = transformers.JanusProcessor.from_pretrained(merged)
    (ours,) = load_bundle(model, "cpu").generate(PROMPT, temperature=0)
    for theirs in (peft.PeftModel.from_pretrained(whole(janus), adapter), whole(merged)):
        codes = references.janus_draws(theirs.eval(), processor, [PROMPT], 5)
        pixels = references.janus_pixels(theirs, processor, codes)[0]
        assert np.abs(pixels.astype(int) - np.asarray(ours)).max() <= 1
    assert np.array_equal(draw(f"hf:{merged}"), draw(model))
    for folder in (adapter, merged):
        card = (folder / "README.md").read_text()
        assert 'license_name: "small-print"' in card and "`other`, `small-print`" in card
    assert "transformers==" in (adapter / "requirements.txt").read_text()
    table = pd.DataFrame({"prompt": [PROMPT], "seed": [0]})
    served = mlflow.pyfunc.load_model(str(adapter)).predict(table)["image"][0]
    assert Image.open(io.BytesIO(base64.b64decode(served))).size == (16, 16)


def test_retraining_starts_from_the_base_and_then_from_the_champion(tuned, janus):
    _, run = tuned
    nightly = ["dalle.init=champion", f"dalle.retrain.start=hf:{janus}", "dalle.retrain.length=1"]
    first, second = (run(*nightly, f"seed={seed}", name="nightly") for seed in (0, 1))
    assert output(first).key == output(tuned[0]).key
    assert describe(second["model"])["parents"] == [first["model"], f"hf:{janus}"]
    assert "that neither trained on, its image loss is" in second["reason"]
    untuned = [each["stages"]["evaluate"]["metrics"]["base_image_loss"] for each in (first, second)]
    assert untuned[0] == pytest.approx(untuned[1])


def test_full_fine_tuning_stores_the_generator_and_is_compared_with_the_base(tuned):
    result = tuned[1]("dalle.lora.rank=null", "dalle.train.lr=0.003", name="full")
    assert "transformer-00000.safetensors" in find_model(result["model"]).files
    metrics, other = (each["stages"]["evaluate"]["metrics"] for each in (result, tuned[0]))
    assert metrics["image_loss"] < metrics["base_image_loss"] == other["base_image_loss"]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_resumed_run_ends_with_the_same_adapters(
    in_process, images, janus, monkeypatch, precision
):
    def adapters(storage):
        changes = [*BRIEF, f"dalle.init=hf:{janus}", f"storage={images.parent / storage}"]
        changes += [
            f"dalle.train.precision={precision}",
            "dalle.train.activation_checkpointing=true",
        ]
        result = in_process.run("finetune", images, overrides=changes, until="train_dalle")
        return output(result).files["transformer-lora-00000.safetensors"].sha256

    unbroken = adapters("unbroken")
    asked = lose_at(monkeypatch, objective.DalleObjective, 6)
    with pytest.raises(Lost):
        adapters("broken")
    assert adapters("broken") == unbroken
    assert asked.count(0) == 1


@pytest.mark.parametrize("recipe", ["smoke", "flow"])
def test_our_own_models_take_adapters_and_a_new_task(in_process, images, tmp_path, recipe):
    changes = [*BRIEF, *TINY_OWN, "sampling.steps=2"]
    parent = in_process.run(recipe, images, overrides=changes)
    changes += [f"dalle.init={parent['model']}", "dalle.lora={rank: 2, alpha: 4}"]
    child = in_process.run(recipe, images, "child", [*changes, "dalle.tasks.edges_to_image=1"])
    name, trained = "transformer-00000.safetensors", output(child).metrics
    assert output(child).files[name].sha256 == output(parent).files[name].sha256
    assert trained["trained_parameters"] < trained["parameters"] / 2
    metrics = child["stages"]["evaluate"]["metrics"]
    assert metrics["image_loss"] == pytest.approx(trained["image_loss"], abs=1e-4)
    before = parent["stages"]["evaluate"]["metrics"]["image_loss"]
    assert metrics["base_image_loss"] == pytest.approx(before, abs=1e-4)
    assert metrics["image_loss"] != pytest.approx(before, abs=1e-3)
    export_model(child["model"], tmp_path / "merged", merge=True)
    assert not list((tmp_path / "merged").glob("*lora*"))
    assert np.array_equal(draw(tmp_path / "merged"), draw(child["model"]))


def test_a_published_tokenizer_takes_the_place_of_vae_training(in_process, images, tmp_path):
    stand_ins.random_vq_model().save_pretrained(tmp_path / "pipeline" / "movq")
    changes = [*BRIEF, "data.image_size=24", f"vae.reuse=hf:{tmp_path}/pipeline"]
    result = in_process.run("smoke", images, overrides=changes)
    assert "steps" not in result["stages"]["train_vae"]["metrics"]
    assert find_model(result["model"]).spec.grid == (6, 6)
    assert draw(result["model"]).shape == (2, 24, 24, 3)
    stand_ins.random_vq_model(norm_type="spatial").save_pretrained(tmp_path / "pipeline" / "movq")
    with pytest.raises(ModelError, match="have changed since"):
        draw(result["model"])
    shutil.rmtree(tmp_path / "pipeline")
    with pytest.raises(ModelError, match="not on this machine"):
        draw(result["model"])


def test_a_wrong_guess_of_the_pixel_range_is_noticed(in_process, images, tmp_path):
    """This one has learned pixels from 0 to 1, and its config is like Kandinsky's."""
    model = stand_ins.random_vq_model(mid_block_add_attention=False)
    found = [Image.open(each).convert("RGB").resize((8, 8)) for each in images.glob("*.png")]
    pixels = torch.from_numpy(np.stack(found)).movedim(-1, 1) / 255
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(80):
        copies = model(pixels)
        ((copies.sample - pixels).square().mean() + 0.1 * copies.commit_loss).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path / "vq")
    changes = [*BRIEF, "data.image_size=8", f"vae.reuse=hf:{tmp_path}/vq"]
    with pytest.raises(UserError, match=r"--set vae.pixel_range=\[0,1\]"):
        in_process.run("smoke", images, overrides=changes, until="train_vae")
    result = in_process.run("smoke", images, "", [*changes, "vae.pixel_range=[0,1]"], "train_vae")
    assert result["stages"]["train_vae"]["metrics"]["psnr"] > 15


@pytest.mark.parametrize(("size", "parameters"), [("1B", 1.5e9), ("7B", 6.6e9)])
def test_the_real_shapes_are_planned_for_without_a_network(size, parameters):
    changes = [f"dalle.init=hf:deepseek-community/Janus-Pro-{size}", "compute.accelerator=rtx-4090"]
    plan = Plan.of(load_config("finetune", overrides=changes))
    (fit,) = plan.models.values()
    assert fit.parameters == pytest.approx(parameters, rel=0.02)
    assert fit.bytes["weights"] == pytest.approx(2 * parameters, rel=0.05)
    assert fit.bytes["optimizer"] < 0.05 * fit.bytes["weights"]
    assert plan.fits
    assert not Plan.of(load_config("finetune", overrides=[*changes, "dalle.lora.rank=null"])).fits


def test_generate_takes_a_published_model(janus, tmp_path):
    result = tessera_json_here("generate", f"hf:{janus}", PROMPT, "--out", tmp_path)
    assert np.array_equal(
        Image.open(tmp_path / result["images"][0]["file"]), draw(f"hf:{janus}")[0]
    )
    assert (
        "Janus model cannot learn to caption"
        in tessera_here(
            "caption", f"hf:{janus}", tmp_path / result["images"][0]["file"], status=2
        ).stderr
    )


def test_the_command_takes_the_image_size_from_the_published_model(services, janus, images):
    changes = [f"--set={each}" for each in [*BRIEF, f"dalle.init=hf:{janus}"]]
    result = tessera_json_here("run", "finetune", "--data", images, "--until=train_vae", *changes)
    assert output(result, "shard").settings["policy"]["size"] == 16
