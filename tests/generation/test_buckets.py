"""Models that learned several shapes, from training to the commands, batches and a server."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from flows.batch import batch
from flows.config import load_config
from infra.errors import UserError
from infra.storage.manifest import Manifest, store
from models.errors import ModelError
from models.tasks import TASKS
from tasks import load_bundle
from tasks.artifacts.arrays import images_to_npy, load_images, to_npy
from tasks.data.shards import ShardSet, read_images
from tasks.inference.publishing.export import export_model
from tasks.stages.train_dalle.objective import DalleObjective
from tests.flows.support import BRIEF, ran
from tests.frames import LANDSCAPE, PORTRAIT, frame, write_frames
from tests.in_process import InProcess
from tests.interruptions import Lost, lose_at
from tests.support import hub_model, tessera_here, tessera_json, tessera_json_here

PROMPT = "a red circle"
BUCKETS = [*BRIEF, "data.fit=bucket", "evaluate.task_samples=4", "vae.train.steps=10"]
FLOW = ["dalle.model.type=flow", "dalle.model.stages=[[1, 8]]", "sampling.steps=2"]
SETTINGS = {
    "transformer": [f"dalle.tasks.{task}=1" for task in TASKS],
    # The buckets have 3 by 5 cells, which this model's stage cannot halve without padding.
    "flow": [*FLOW, "dalle.tasks.edges_to_image=1", "dalle.tasks.super_resolution=1"],
}


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    return write_frames(tmp_path_factory.mktemp("frames"))


@pytest.fixture(scope="module")
def runs(frames):
    with pytest.MonkeyPatch.context() as patch:
        run = InProcess(patch).run
        return {
            family: run("smoke", frames, f"buckets-{family}", [*BUCKETS, *settings])
            for family, settings in SETTINGS.items()
        }


@pytest.fixture(scope="module", params=SETTINGS)
def model(request, runs):
    return runs[request.param]["model"]


@pytest.fixture(scope="module")
def bundle(model):
    return load_bundle(model, "cpu")


def size_of(images):
    (size,) = {image.size for image in images}
    return size


def test_the_default_is_the_commonest_shape_and_one_side_is_enough(bundle):
    assert bundle.sizes == [(40, 24), (24, 40), (32, 32)]
    assert size_of(bundle.generate(PROMPT, 2)) == (bundle.width, bundle.height) == (40, 24)
    assert size_of(bundle.generate(PROMPT, width=24, height=40)) == (24, 40)
    assert size_of(bundle.generate(PROMPT, height=32)) == (32, 32)


def test_another_size_is_refused_with_the_nearest(bundle):
    with pytest.raises(ModelError, match=r"cannot draw 30 by 50 px\. .* is 24 by 40 "):
        bundle.generate(PROMPT, width=30, height=50)
    with pytest.raises(ModelError, match=r"a width of 512 px\. .* is 40 by 24 "):
        bundle.generate(PROMPT, width=512)
    with pytest.raises(ModelError, match="height must be at least 1"):
        bundle.generate(PROMPT, height=0)


def test_editing_tracing_and_upscaling_follow_the_inputs_shape(bundle):
    portrait = frame(0, (90, 160))
    mask = Image.new("L", portrait.size)
    mask.paste(255, (0, 0, 90, 70))
    (edited,) = bundle.generate(PROMPT, image=portrait, mask=mask)
    is_kept = np.asarray(edited) == bundle.reader.pixels(portrait)
    assert edited.size == (24, 40)
    assert is_kept[20:].all() and not is_kept[:16].all()
    assert size_of(bundle.generate(PROMPT, edges=portrait)) == (24, 40)
    # What the user sets beats the input's shape.
    assert size_of(bundle.generate(PROMPT, image=portrait, mask=mask, width=32)) == (32, 32)
    assert size_of(bundle.generate(PROMPT, edges=portrait, width=40)) == (40, 24)

    mixed = [portrait, frame(1, LANDSCAPE), frame(2, PORTRAIT)]
    doubled = bundle.upscale(mixed)
    assert [each.size for each in doubled] == [(48, 80), (80, 48), (48, 80)]
    assert np.abs(np.asarray(doubled[1], int) - bundle.upscale(mixed[1])[0]).max() <= 1
    sharpened = bundle.upscale(mixed, mode="low-level")
    assert [each.size for each in sharpened] == [(24, 40), (40, 24), (24, 40)]


def test_images_of_mixed_shapes_are_captioned_and_ranked_as_they_are_alone(runs):
    bundle = load_bundle(runs["transformer"]["model"], "cpu")
    mixed = [frame(number, size) for number, size in enumerate([PORTRAIT, LANDSCAPE] * 2)]
    assert bundle.caption(mixed) == [bundle.caption(each)[0] for each in mixed]
    alone = [bundle.rank(PROMPT, each)[0] for each in mixed]
    assert bundle.rank(PROMPT, mixed) == pytest.approx(alone, abs=1e-4)
    assert size_of(bundle.generate(PROMPT, best_of=2, width=24)) == (24, 40)


def test_the_command_a_batch_and_a_server_draw_the_size_asked_for(runs, in_process, tmp_path):
    import mlflow.pyfunc

    model = runs["flow"]["model"]
    (wanted,) = load_bundle(model, "cpu").generate(PROMPT, width=24, height=40)
    options = ["--device", "cpu", "--out", tmp_path]
    result = tessera_json_here("generate", model, PROMPT, "--width", 24, "--height", 40, *options)
    assert np.array_equal(Image.open(tmp_path / result["images"][0]["file"]), wanted)
    refusal = tessera_here("generate", model, PROMPT, "--height", 48, *options, status=2)
    assert "24 by 40" in " ".join(refusal.stderr.split())

    folder = Path(batch(model, PROMPT, str(tmp_path / "batch"), width=24)["uri"])
    listed = json.loads((folder / "manifest.jsonl").read_text())
    assert np.array_equal(Image.open(folder / listed["file"]), wanted)

    export_model(model, tmp_path / "export")
    assert "also draws 24 by 40, 32 by 32" in (tmp_path / "export" / "README.md").read_text()
    served = mlflow.pyfunc.load_model(str(tmp_path / "export"))
    (reply,) = served.predict(pd.DataFrame({"prompt": [PROMPT]}), {"height": 40})["image"]
    assert np.array_equal(Image.open(io.BytesIO(base64.b64decode(reply))), wanted)
    rows = pd.DataFrame({"prompt": [PROMPT] * 2, "width": [32, 40]})
    replies = served.predict(rows, {"width": 24})["image"]
    sizes = [Image.open(io.BytesIO(base64.b64decode(each))).size for each in replies]
    assert sizes == [(32, 32), (40, 24)]
    with pytest.raises(Exception, match="nearest size that it can draw is 40 by 24"):
        served.predict(pd.DataFrame({"prompt": [PROMPT]}), {"width": 41})


def test_evaluation_covers_every_task_and_shows_every_shape(runs):
    for result in runs.values():
        evaluation = Manifest.load(result["stages"]["evaluate"]["uri"])
        assert "shapes.png" in evaluation.files
        for name in ("image_loss", "over_baseline_error", "upscale_psnr", "edge_f1"):
            assert np.isfinite(evaluation.metrics[name])


def weights(result):
    files = Manifest.load(result["stages"]["train_dalle"]["uri"]).files
    return files["transformer-00000.safetensors"].sha256


@pytest.mark.parametrize("family", SETTINGS)
def test_a_killed_run_resumes_to_identical_weights(in_process, frames, monkeypatch, family):
    def train(name):
        changes = [*BUCKETS, *SETTINGS[family], "dalle.train.checkpoint_every=3"]
        changes += ["dalle.mirror=true", f"storage={frames.parent / name}"]
        return weights(in_process.run("smoke", frames, overrides=changes, until="train_dalle"))

    unbroken = train("unbroken")
    asked = lose_at(monkeypatch, DalleObjective, 7)
    with pytest.raises(Lost):
        train("broken")
    assert train("broken") == unbroken
    assert asked.count(0) == 1


def test_a_night_encodes_what_is_new_and_keeps_the_parents_shapes(in_process, tmp_path):
    data = write_frames(tmp_path / "data", [LANDSCAPE] * 30 + [PORTRAIT] * 4)
    changes = [*BUCKETS, "dalle.init=champion", "promote.min_samples=4", f"storage={tmp_path}/s"]
    changes.append("data.eval_fraction=0.35")
    first = in_process.run("smoke", data, "bucket-nights", changes)
    assert first["promoted"]
    for number in range(30, 34):
        (data / f"{number}.png").unlink()
        (data / f"{number}.txt").unlink()
    write_frames(data, [(64, 64)] * 4, first=100)
    second = in_process.run("smoke", data, "bucket-nights", changes)
    assert Manifest.load(second["stages"]["encode"]["uri"]).metrics["encoded"] == 4
    assert "its image loss is" in second["reason"]
    assert load_bundle(second["model"], "cpu").sizes == [(40, 24), (32, 32), (24, 40)]
    assert ran(in_process.run("smoke", data, "bucket-nights", changes)) == []


def test_a_model_of_squares_is_tuned_on_buckets_and_back(in_process, frames):
    def tuned(parent, *changes):
        changes = [*BRIEF, f"dalle.init={parent}", *changes]
        return in_process.run("smoke", frames, "bucket-tuning", changes)["model"]

    square = in_process.run("smoke", frames, "bucket-tuning", BRIEF)["model"]
    with pytest.raises(ModelError, match=r"is 32 by 32 .* data.fit=bucket"):
        load_bundle(square, "cpu").generate(PROMPT, width=40)
    shaped = tuned(square, "data.fit=bucket", "dalle.lora.rank=2")
    assert size_of(load_bundle(shaped, "cpu").generate(PROMPT, width=24)) == (24, 40)
    assert load_bundle(tuned(shaped), "cpu").sizes == [(40, 24), (24, 40), (32, 32)]
    assert load_bundle(tuned(shaped, "data.fit=crop"), "cpu").sizes == [(32, 32)]


def test_curation_keeps_each_images_shape(in_process, tmp_path):
    data = write_frames(tmp_path / "data", [LANDSCAPE, PORTRAIT] * 4 + [(20, 20)])
    changes = [*BUCKETS, "curate.min_side=30", f"storage={tmp_path}/storage"]
    result = in_process.run("smoke", data, overrides=changes, until="curate")
    shards = ShardSet.open(result["stages"]["curate"]["uri"]).shards("train", "eval")
    shapes = [
        image.shape for each in shards for image in read_images(each, range(each.num_samples))
    ]
    assert sorted(shapes) == [(24, 40, 3)] * 4 + [(40, 24, 3)] * 4


def test_buckets_that_the_vae_cannot_divide_are_refused_before_any_work():
    changes = ["data.fit=bucket", "data.image_size=64", "vae.model.stack_factor=4"]
    with pytest.raises(UserError, match=r"72 by 56 px, .* data.bucket_multiple=16"):
        load_config("smoke", overrides=changes)


def test_images_of_several_shapes_are_stored_in_one_file(tmp_path):
    images = [np.asarray(frame(n, size)) for n, size in enumerate([PORTRAIT] * 2 + [LANDSCAPE])]
    output = Manifest(str(tmp_path), "samples", "key")
    for name, content in {"mixed": images_to_npy(images), "one": to_npy(images[0][None])}.items():
        output.files[f"{name}.npy"] = store(output.uri, f"{name}.npy", content)
    for found, wanted in zip(load_images(output, "mixed"), images, strict=True):
        assert np.array_equal(found, wanted)
    assert np.array_equal(load_images(output, "one"), images[:1])


@pytest.mark.slow
def test_the_families_are_judged_and_compared_on_images_of_every_shape(runs, frames, in_process):
    features = {"features": str(hub_model("facebook/dinov2-small")), "feature_size": 28}
    changes = [*BUCKETS, *SETTINGS["flow"], f"evaluate={json.dumps(features)}"]
    changes.append("promote.min_samples=4")
    result = in_process.run("smoke", frames, "buckets-transformer", changes)
    assert np.isfinite(result["stages"]["evaluate"]["metrics"]["frechet_distance"])
    assert "its kernel distance is" in result["reason"]


@pytest.mark.slow
def test_two_processes_match_one(frames, services, in_process, tmp_path):
    def losses(result):
        files = (
            Manifest.load(result["stages"][s]["uri"]).files for s in ("train_vae", "train_dalle")
        )
        curves = [json.loads(each["curves.json"].read()) for each in files]
        return [point["loss"] for curve in curves for point in curve] + [
            curve[-1]["held_out_loss"] for curve in curves
        ]

    changes = [*BUCKETS, *FLOW, "vae.model={type: kl, stages: [[1, 8], [1, 8]]}"]
    changes += ["vae.train.log_every=1", "dalle.train.log_every=1"]
    one = in_process.run("smoke", frames, "", [*changes, f"storage={tmp_path}/1"], "train_dalle")
    changes += ["compute.mesh.data=2", f"storage={tmp_path}/2"]
    options = [part for each in changes for part in ("--set", each)]
    two = tessera_json("run", "smoke", "--data", frames, "--until", "train_dalle", *options)
    assert len(losses(two)) == 22
    assert losses(two) == pytest.approx(losses(one), rel=1e-3)
