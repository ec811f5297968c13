"""What an earlier Tessera stored must open, whole."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from infra import storage
from infra.devices.backends import Backend
from infra.storage.manifest import Manifest
from models.io.loading import ModelFiles
from tasks import load_bundle
from tasks.artifacts.bundles import locator
from tasks.artifacts.lineage import describe
from tasks.jobs.host.work import Work, resolve
from tasks.jobs.job import Job
from tasks.training.data.datasets import TokenDataset
from tasks.training.journal import Journal
from tests.serving.support import served

PROMPT = "a red circle"


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.zip")), ids=lambda path: path.stem)
def root(request, tmp_path):
    shutil.unpack_archive(request.param, tmp_path)
    return tmp_path / "storage"


def only(root, pattern):
    (path,) = root.glob(pattern)
    return str(path)


def test_every_output_is_whole_and_the_model_leads_back_to_its_shards(root):
    manifests = [Manifest.load(str(path.parent)) for path in root.rglob("manifest.json")]
    assert {"shards", "tokens", "vae", "checkpoint", "bundle"} <= {each.kind for each in manifests}
    assert all(len(file.read()) == file.size for each in manifests for file in each.files.values())
    assert all(describe(only(root, "bundles/*"))["outputs"].values())


def test_the_tokens_are_those_of_the_shards(root):
    files = ModelFiles(locator(Manifest.load(only(root, "vae/*")).files))
    vae = files.load_autoencoder("cpu")
    tokens = TokenDataset(Manifest.load(only(root, "tokens/*")), "train", vae.spec.latents)
    samples = tokens.spread(len(tokens))
    images = torch.from_numpy(np.stack([tokens.pixels(sample) for sample in samples]))
    latents, captions = zip(*tokens[samples], strict=True)
    assert np.array_equal(vae.encode(images), np.stack(latents))
    assert all(texts[0].startswith("a") for texts in captions)


@pytest.mark.parametrize("place", ["../bundle", "bundles/*", "jobs/dalle-*/checkpoints"])
def test_the_model_draws_what_it_drew(root, place):
    drawn = np.stack(load_bundle(only(root, place), "cpu").generate(PROMPT, 4)).astype(int)
    assert np.abs(drawn - np.load(root.parent / "drawn.npy")).max() <= 1  # Another CPU's rounding.


def test_training_goes_on_from_the_checkpoint(root, caplog):
    job = Job.read(only(root, "jobs/dalle-*/job.json"))
    moved = {
        k: storage.join(str(root), storage.relative(v, job.root)) for k, v in job.sources.items()
    }
    job.config["stage"]["train"]["steps"] += 1
    job = dataclasses.replace(job, root=str(root), sources=moved)
    with caplog.at_level("INFO", "tasks"):
        make, spec = resolve(job)
        output = make(Work(job, Backend.on("cpu"), Journal(), lambda: False), spec)
    assert "Resuming from the checkpoint at step 20" in caplog.text
    assert output.metrics["steps"] == 21
    assert output.metrics["loss"] == pytest.approx(Manifest.load(job.output).metrics["loss"], 0.05)


def test_its_job_descriptions_are_read_into_their_types(root):
    jobs = [Job.read(str(path)) for path in root.glob("jobs/*/job.json")]
    specs = {job.kind: resolve(job)[1] for job in jobs}
    assert specs["dalle"].stage.train.steps == 20
    assert specs["dalle"].stage.model.type == "flow" or specs["vae"].stage.train.steps == 40
    assert specs["dalle"].sampling.guidance == 3


def test_a_flow_model_stays_cached_without_the_setting_that_it_ignored(
    tmp_path, in_process, monkeypatch
):
    """Format 2 made this one with `dalle.model.z_loss=0.5`, and stored its pixels as wide codes."""
    shutil.unpack_archive(Path(__file__).with_name("format-2-flow.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TESSERA_HOME", str(tmp_path / "home"))
    result = in_process.run("kept.yaml", overrides=["storage=storage"], until="train_dalle")
    assert result["stages"]["train_dalle"]["uri"] == only(tmp_path / "storage", "dalle/*")
    assert not in_process.jobs


def test_a_champion_of_format_1_is_served(released):
    with served("models:/kept@champion") as server:
        drawn = server.draw(PROMPT, 4, seed=0).astype(int)
    assert np.abs(drawn - np.load(released / "drawn.npy")).max() <= 1
