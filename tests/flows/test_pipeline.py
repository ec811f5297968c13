"""One real run, with everything embedded, and what later runs make of it."""

import base64
import io
import json
import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from flows.config import load_config
from infra import tracking
from infra.errors import UserError
from infra.services import secret
from infra.services.embedded import prefect_server
from infra.storage.manifest import Manifest
from infra.tracking import registry
from models.io.loading import ModelFiles
from tasks import load_bundle
from tasks.artifacts.bundles import locator
from tasks.artifacts.stored_models import find_model
from tasks.evaluation.neighbours import nearest
from tasks.stages.train_dalle.task import dalle_job
from tasks.training.data.datasets import TokenDataset
from tests.flows.support import STAGES, command, ran, survivors, weights
from tests.support import TESSERA, environment, tessera, tessera_here, tessera_json_here


@pytest.fixture(scope="module")
def drawn(first):
    """Two images from the command line."""
    out = first.project / "out"
    arguments = ["models:/spine@champion", "a red circle", "-n", 2, "--seed", 7, "--out", out]
    tessera("generate", *arguments, cwd=first.project)
    rows = [json.loads(line) for line in (out / "manifest.jsonl").read_text().splitlines()]
    return rows, np.stack([Image.open(out / row["file"]) for row in rows])


def test_every_stage_runs_and_nothing_is_left_running(first):
    assert (first.result["model"], first.result["promoted"]) == ("models:/spine/1", True)
    assert ran(first.result) == STAGES
    metrics = {name: stage["metrics"] for name, stage in first.result["stages"].items()}
    assert metrics["train_vae"]["psnr"] > 12
    assert metrics["train_dalle"]["loss"] < np.log(125)
    assert {"psnr", "ssim", "code_usage", "loss", "caption_gain"} <= metrics["evaluate"].keys()
    assert survivors(first.mark) == []
    made = {path.name for path in first.project.iterdir() if path.suffix != ".py"}
    assert made <= {"data", "out"}


def test_mlflow_has_the_parameters_curves_images_and_both_models(first):
    client = tracking.client()
    run = client.get_run(client.get_model_version("spine", "1").run_id)
    assert (run.info.status, run.data.params["dalle.model.width"]) == ("FINISHED", "64")
    for curve, length in {"train_vae/loss": 160, "train_dalle/loss": 40}.items():
        steps = sorted(point.step for point in client.get_metric_history(run.info.run_id, curve))
        assert steps == list(range(10, length + 1, 10))
    logged = tracking.Run(run.info.run_id)
    assert logged.file_names("evaluation") == {"samples.png", "nearest.png", "reconstructions.png"}
    assert logged.file_names("dalle/previews") == {"step-000000040.png"}
    assert client.get_model_version("spine-vae", "1").run_id == run.info.run_id


def test_the_registered_models_work_in_a_process_without_tessera(first, drawn):
    script = """
import sys, json, mlflow.pyfunc, pandas as pd
load = mlflow.pyfunc.load_model
table = pd.DataFrame({"prompt": ["a red circle"], "seed": [7]})
images = load("models:/spine@champion").predict(table, {"count": 2})["image"]
copies = load("models:/spine-vae/1").predict(pd.DataFrame({"input_image": images}))["image"]
assert not {"models", "infra", "tasks", "prefect", "ray"} & sys.modules.keys()
print(json.dumps([list(images), list(copies)]))
"""
    env = os.environ | {"MLFLOW_TRACKING_URI": tracking.tracking_uri()}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=first.project, env=env)
    images, copies = (
        np.stack([Image.open(io.BytesIO(base64.b64decode(text))) for text in texts])
        for texts in json.loads(output)
    )
    rows, pixels = drawn
    assert np.array_equal(images, pixels)
    assert not np.array_equal(*pixels)
    assert copies.shape == pixels.shape
    assert [(row["prompt"], row["seed"], row["model"]) for row in rows] == [
        ("a red circle", 7, "models:/spine/1")
    ] * 2


def test_a_bundle_or_a_checkpoint_draws_the_same_in_any_batch(first, drawn):
    dalle = Manifest.load(first.result["stages"]["train_dalle"]["uri"])
    checkpoints = Path(dalle.uri).parents[1] / "jobs" / f"dalle-{dalle.key}" / "checkpoints"
    folder = Path(find_model("models:/spine/1").files["vae.json"].url).parent
    places = [first.result["stages"]["register"]["uri"], str(checkpoints)]
    for bundle in map(load_bundle, [folder, *places]):
        images = bundle.generate(["two blue squares", "a red circle"], 3, seed=7, batch_size=4)
        assert np.array_equal(np.stack(images[3:5]), drawn[1])


def vae_and_tokens(stages):
    files = ModelFiles(locator(Manifest.load(stages["train_vae"]["uri"]).files))
    vae = files.load_autoencoder("cpu")
    return vae, TokenDataset(Manifest.load(stages["encode"]["uri"]), "train", vae.spec.latents)


def test_a_training_image_is_its_own_nearest(first):
    stages = first.result["stages"]
    vae, train = vae_and_tokens(stages)
    images = np.stack([train.pixels(sample) for sample in train.spread(9)])
    found, _, count = nearest(images, train, vae)
    assert np.array_equal(found, images)
    assert count == stages["evaluate"]["metrics"]["nearest_among"] == len(train)


def test_the_same_command_again_does_nothing(first, services):
    again = tessera(*command(first.data, "dalle.train.log_every=7"), "--json")
    result = json.loads(again.stdout)
    assert (ran(result), result["model"], result["promoted"]) == ([], "models:/spine/1", False)
    assert again.stderr.index("raise data.eval_fraction") < again.stderr.index("train_vae")
    client = tracking.client()
    assert len(client.search_runs([client.get_experiment_by_name("spine").experiment_id])) == 1


def test_prefect_has_the_tasks_the_report_and_the_images(first):
    from prefect.client.orchestration import SyncPrefectClient
    from prefect.client.schemas.filters import FlowRunFilter

    with (
        prefect_server() as address,
        SyncPrefectClient(f"{address}/api", auth_string=secret.credentials()) as client,
    ):
        runs = [run for run in client.read_flow_runs() if run.parameters.get("name") == "spine"]
        earliest = FlowRunFilter(id={"any_": [min(runs, key=lambda run: run.created).id]})
        artifacts = client.read_artifacts(flow_run_filter=earliest)
    by_key = {artifact.key: artifact.data for artifact in artifacts}
    assert "| `train_dalle` |" in by_key["report"]
    assert by_key["samples"].startswith("data:image/png;base64,")
    assert {"data-report", "vae-preview", "dalle-preview"} <= by_key.keys()
    assert 100 in [artifact.data for artifact in artifacts if artifact.type == "progress"]


def test_a_transformer_setting_reuses_the_shards_the_vae_and_the_tokens(first, services):
    result = tessera_json_here(*command(first.data, "dalle.train.steps=2", until="train_dalle"))
    assert (ran(result), result["model"]) == (["train_dalle"], None)


def test_mirroring_adds_the_codes_of_mirrored_images_and_trains_on_them(first, services):
    arguments = command(first.data, "dalle.mirror=true", until="train_dalle")
    stages = tessera_json_here(*arguments)["stages"]
    assert stages["encode"]["metrics"]["encoded"] == stages["shard"]["metrics"]["num_train"]
    assert weights({"stages": stages}, "train_dalle") != weights(first.result, "train_dalle")
    vae, train = vae_and_tokens(stages)
    samples = train.spread(9)
    images = np.stack([train.mirror.pixels(sample) for sample in samples])
    assert np.array_equal(images[0], train.pixels(samples[0])[:, ::-1])
    stored = np.stack([codes for codes, _ in train.mirror[samples]])
    assert np.array_equal(stored, vae.encode(torch.from_numpy(images)))


def test_ray_starts_once_for_large_data_and_gives_the_same_codes(
    first, services, tmp_path, monkeypatch
):
    changes = ["data.shard_size=20", "vae.reuse=models:/spine/1", f"storage={tmp_path}"]
    arguments, mark = command(first.data, *changes, until="encode"), f"MARK_{uuid.uuid4().hex}"
    done = tessera(*arguments, "--json", cwd=first.project, env={mark: 1})
    assert (done.stderr.count("Starting Ray"), survivors(mark)) == (0, [])

    def samples(result):
        _, train = vae_and_tokens(result["stages"])
        return sorted((texts, codes.tolist()) for codes, texts in train[train.spread(len(train))])

    expected = samples(first.result)
    assert samples(json.loads(done.stdout)) == expected
    assert len(expected) > 40

    monkeypatch.setattr("tasks.stages.encode.task._PIXELS_WORTH_RAY", 0)
    arguments = command(first.data, *changes, f"storage={tmp_path}/large", until="encode")
    done = tessera_here(*arguments, "--json")
    assert done.stderr.count("Starting Ray") == 1
    assert samples(json.loads(done.stdout)) == expected
    assert "Ray" not in tessera_here(*arguments).stderr


def test_an_edited_caption_is_noticed_and_keeps_the_vae(first, services, tmp_path):
    captions = shutil.copytree(first.data, tmp_path / "data") / "captions.jsonl"
    captions.write_text(captions.read_text().replace("a red circle", "a red square", 1))
    result = tessera_json_here(*command(captions.parent, until="train_dalle"))
    assert ran(result) == ["shard", "encode", "train_dalle"]
    assert result["stages"]["encode"]["metrics"]["encoded"] == 0


def test_a_reused_vae_is_not_trained_and_keeps_its_tokens(first, services):
    overrides = ["vae.reuse=models:/spine/1", "vae.model.levels=[9]"]
    stages = tessera_json_here(*command(first.data, *overrides, until="train_dalle"))["stages"]
    original = first.result["stages"]
    assert "steps" not in stages["train_vae"]["metrics"]
    assert stages["train_vae"]["metrics"]["psnr"] == original["train_vae"]["metrics"]["psnr"]
    assert stages["train_dalle"]["uri"] == original["train_dalle"]["uri"]


def test_too_few_codes_in_use_stop_the_flow(first, services):
    error = tessera_here(*command(first.data, "vae.min_code_usage=0.9"), status=2).stderr
    assert "codebook has collapsed" in error
    assert "encode" not in error


def test_a_run_that_is_killed_starved_damaged_stopped_and_doubled_ends_with_the_same_bits(
    first, services, tmp_path
):
    arguments = command(first.data, f"storage={tmp_path}", name="killed")
    mark = f"MARK_{uuid.uuid4().hex}"

    def interrupt(fault, status):
        result = tessera(*arguments, env={"TESSERA_TEST_FAULT": fault, mark: 1}, status=status)
        assert survivors(mark) == []
        return result

    interrupt(r"SIGKILL /vae-.*/step-0*30/optimizer", -9)  # In the middle of a save.
    (torn,) = tmp_path.glob("jobs/vae-*/checkpoints/step-000000030")
    assert list(torn.glob("*.safetensors"))
    assert not (torn / "manifest.json").exists()
    full = interrupt(r"ENOSPC /vae-.*/step-0*50/|endings", 1).stderr
    assert "Resuming from the checkpoint at step 20" in full
    assert "A disk is full" in full
    (newest,) = tmp_path.glob("jobs/vae-*/checkpoints/step-000000040/optimizer*.safetensors")
    newest.write_bytes(newest.read_bytes()[::-1])
    second = interrupt(r"DIE /dalle-.*/step-0*20/manifest", 1).stderr
    assert "Run the same again" in second
    assert f"Passing over a checkpoint: {newest} does not match" in second
    assert "Resuming from the checkpoint at step 30" in second
    third = interrupt(r"SIGTERM /dalle-.*/heartbeat", 143)
    assert "Resuming from the checkpoint at step 10" in third.stderr
    assert list(tmp_path.glob("jobs/dalle-*/checkpoints/step-000000011/manifest.json"))

    options = {"env": environment({mark: 1}), "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    twins = [subprocess.Popen([TESSERA, *map(str, arguments), "--json"], **options) for _ in "12"]
    outputs = [twin.communicate() for twin in twins]
    assert [twin.returncode for twin in twins] == [0, 0], outputs
    results = [json.loads(stdout) for stdout, _ in outputs]
    assert sorted(ran(results[0]) + ran(results[1])) == ["evaluate", "register", "train_dalle"]
    assert registry.versions("killed") == {registry.Version("killed", 1): ["champion"]}
    for stage in ("train_vae", "train_dalle"):
        assert weights(results[0], stage) == weights(first.result, stage)
    assert survivors(mark) == []


@pytest.fixture(scope="module")
def few(images, services):
    changes = [
        "data.max_samples=3",
        "vae.train.steps=5",
        "dalle.train.steps=2",
        "vae.min_code_usage=0",
    ]
    return tessera_json_here(*command(images, *changes, name="few", until="evaluate"))["stages"]


def test_a_dataset_smaller_than_a_batch_trains(few):
    assert [few["shard"]["metrics"][name] for name in ("num_train", "num_eval")] == [2, 1]
    assert few["train_dalle"]["metrics"]["steps"] == 2


def test_tokens_from_another_vae_of_the_same_shape_are_refused(first, few):
    tokens, run = Manifest.load(first.result["stages"]["encode"]["uri"]), load_config("smoke")
    other = Manifest.load(few["train_vae"]["uri"])
    with pytest.raises(UserError, match="made by another VAE"):
        dalle_job(None, tokens, other, run.dalle, run.evaluate, run.sampling)
