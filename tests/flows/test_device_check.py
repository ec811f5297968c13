"""A run says its device, and does not fall back to the CPU unasked."""

import logging
import os
import stat

import pytest
import torch

from flows.planning import device_check
from infra.devices import local_gpus
from infra.errors import UserError
from tests.flows.support import BRIEF

pytestmark = pytest.mark.usefixtures("without_a_gpu")


@pytest.fixture
def without_a_gpu(monkeypatch, tmp_path):
    """Also on a machine that has one. Its CPU does 100 billion operations in a second."""
    monkeypatch.setenv("TESSERA_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(device_check, "cpu_flops", lambda bfloat16: 1e11)
    monkeypatch.setattr("flows.planning.capacity.local_memory_bytes", lambda: 2**36)


@pytest.fixture
def unusable_gpu(monkeypatch, tmp_path):
    """The driver's tool lists a GPU, and torch finds none under that number."""
    program = tmp_path / "bin" / "nvidia-smi"
    program.parent.mkdir()
    program.write_text("#!/bin/sh\necho 'GPU 0: NVIDIA GeForce RTX 4090 (UUID: GPU-0)'\n")
    program.chmod(stat.S_IRWXU)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")


def has_begun(tmp_path):
    return (tmp_path / "home" / "storage" / "shards").exists()


def test_training_and_encoding_say_their_device_and_precision(in_process, images, caplog):
    with caplog.at_level(logging.INFO):
        changes = [*BRIEF, "vae.train={steps: 2, precision: fp32}", "dalle.train.precision=bf16"]
        in_process.run("smoke", images, overrides=changes, until="train_dalle")
    said = [each.getMessage() for each in caplog.records if each.name == "tasks.jobs.host.work"]
    assert said == [
        "Training on the CPU, in fp32.",
        "Encoding on the CPU, in fp32.",
        "Training on the CPU, in bf16.",
    ]


def test_a_gpu_that_torch_cannot_use_stops_the_run(in_process, images, unusable_gpu, tmp_path):
    cause = "" if torch.version.cuda else "was built without CUDA"
    with pytest.raises(UserError, match=rf"RTX 4090\), but torch cannot use it: .*{cause}.*=cpu"):
        in_process.run("smoke", images)
    assert not has_begun(tmp_path)
    assert in_process.run("smoke", images, until="shard")["stages"]


def test_the_cpu_is_used_throughout_when_it_is_asked_for(
    in_process, images, unusable_gpu, monkeypatch
):
    visible = []
    run_job = in_process._run_job

    def note_what_is_visible(job, poll):
        visible.append(os.environ["CUDA_VISIBLE_DEVICES"])
        return run_job(job, poll)

    monkeypatch.setattr(in_process, "_run_job", note_what_is_visible)
    in_process.run("smoke", images, overrides=[*BRIEF, "compute.device=cpu"], until="train_dalle")
    devices = {job.kind: job.compute.device for job in in_process.jobs}
    assert devices == dict.fromkeys(["vae", "tokens", "dalle"], "cpu")
    assert set(visible) == {""} and os.environ["CUDA_VISIBLE_DEVICES"] == "99"


def test_a_gpu_is_found_without_a_working_driver_unless_it_is_hidden(monkeypatch, tmp_path):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(local_gpus, "_DEVICE_FILES", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert local_gpus.gpu_names() == []
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert local_gpus.gpu_names() == ["NVIDIA GPU"]


GPU_RECIPE = ["vae.loss={perceptual_weight: 0, adversarial_weight: 0}", "data.eval_fraction=0.2"]


@pytest.mark.parametrize("until", ["train_vae", "register"])
@pytest.mark.parametrize("change", ["seed=0", "compute.accelerator=h100", "compute.target=ray"])
def test_days_on_the_cpu_stop_the_run(in_process, images, tmp_path, until, change):
    with pytest.raises(UserError, match=r"about [\d,]+ days on its CPU.*compute\.device=cpu"):
        in_process.run("base", images, overrides=[*GPU_RECIPE, change], until=until)
    assert not has_begun(tmp_path)


@pytest.mark.parametrize(
    "changes",
    [
        ["compute.device=cpu"],
        ["vae.train.hours=1", "dalle.train.hours=1"],
        ["vae.train.epochs=1", "dalle.train.epochs=1"],
    ],
)
def test_it_goes_on_if_it_is_told_to_or_made_short(in_process, images, changes):
    assert in_process.first_job("base", images, overrides=[*GPU_RECIPE, *changes]).kind == "vae"


def test_the_estimate_is_of_the_parent_and_not_of_the_recipe(in_process, images):
    parent = in_process.run("smoke", images, overrides=BRIEF, until="train_dalle")
    changes = [f"dalle.init={parent['stages']['train_dalle']['uri']}", "data.image_size=32"]
    changes += GPU_RECIPE
    assert in_process.first_job("base", images, overrides=[*changes, "dalle.train.steps=1000"])
    with pytest.raises(UserError, match="days on its CPU"):
        in_process.run("base", images, overrides=[*changes, "dalle.train.steps=100000000"])
