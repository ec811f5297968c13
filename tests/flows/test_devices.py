"""Whole runs on more than one device."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from infra import storage
from infra.storage.manifest import Manifest
from models.spec import AutoencoderSpec
from tasks.training.data.datasets import TokenDataset
from tests.buckets import empty_bucket
from tests.devices.support import LOOPBACK, needs_xla
from tests.flows.support import STAGES, command, ran, survivors
from tests.support import TESSERA, tessera

_PLAIN = """
import sys
sys.modules["torch_xla"] = None
from tasks import load_bundle
load_bundle(sys.argv[1]).generate("a red circle", seed=3)[0].save(sys.argv[2])
"""


@needs_xla
def test_a_run_on_xla_registers_a_model_that_draws_the_same_without_xla(services, images, tmp_path):
    changes = ["compute.device=xla", "compute.mesh.fsdp=2", "compute.mesh.model=2"]
    changes += [f"storage={tmp_path}", "dalle.train.steps=10", "evaluate.samples_per_prompt=2"]
    changes += ["evaluate.prompts=[a red circle, a blue square]", f"tensorboard={tmp_path}/board"]
    env = {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": 4}
    done = tessera(*command(images, *changes, name="xla"), "--json", env=env)
    assert "Warning" not in done.stderr
    result = json.loads(done.stdout)
    assert (result["model"], ran(result)) == ("models:/xla/1", STAGES)
    assert result["stages"]["train_vae"]["metrics"]["psnr"] > 12

    subprocess.run([sys.executable, "-c", _PLAIN, result["model"], tmp_path / "a.png"], check=True)
    options = ["--seed", 3, "--device", "xla", "--out", tmp_path / "out"]
    tessera("generate", result["model"], "a red circle", *options, env=env)
    row = json.loads((tmp_path / "out" / "manifest.jsonl").read_text())
    files = [tmp_path / "a.png", tmp_path / "out" / row["file"]]
    plain, on_xla = (np.asarray(Image.open(file), int) for file in files)
    assert np.abs(plain - on_xla).max() <= 1

    (board,) = (tmp_path / "board" / "xla").glob("vae-*")
    events = EventAccumulator(str(board)).Reload()
    assert [each.step for each in events.Scalars("tokens_per_second")] == list(range(10, 161, 10))
    assert [each.step for each in events.Images("preview")] == [160]


@pytest.fixture(scope="module")
def s3_of_the_cluster():
    with empty_bucket("s3") as url:
        yield url


@pytest.fixture(scope="module")
def cluster(s3_of_the_cluster):
    """The variables that lead to a cluster of two nodes, and the second node's process."""
    script = Path(__file__).parents[1] / "devices" / "cluster.py"
    variables = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": uuid.uuid4().hex} | LOOPBACK
    variables["RAY_USAGE_STATS_REPORT_URL"] = "http://127.0.0.1:9/"  # It reports once regardless.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # Or it asks the cloud.
        options = {"env": os.environ | variables | {"HOME": home, "RAY_TMPDIR": home}, "cwd": home}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-P", script], **options, **pipes) as nodes:
            found = json.loads(nodes.stdout.readline())
            yield variables | {"RAY_ADDRESS": found["address"]}, psutil.Process(found["second"])


def worker_of(node):
    (found,) = (
        p for p in node.children(recursive=True) if "RayTrainWorker" in "".join(p.cmdline())
    )
    return found


def test_a_run_on_two_nodes_outlives_a_killed_worker_and_a_frozen_one(
    images, services, cluster, tmp_path
):
    variables, node = cluster
    mark = f"MARK_{uuid.uuid4().hex}"
    changes = ["compute.target=ray", "compute.stall_minutes=0.4", f"storage={tmp_path}"]
    changes += ["vae.train.steps=60", "vae.min_code_usage=0", "dalle.train.steps=60"]
    changes += ["evaluate.prompts=a red circle", "evaluate.samples_per_prompt=1"]
    arguments = [TESSERA, *map(str, command(images, *changes, name="nodes")), "--json"]
    faults = {
        "vae-*/checkpoints/step-*0": signal.SIGKILL,
        "dalle-*/checkpoints/step-*0": signal.SIGSTOP,
    }
    log = tmp_path / "log"
    with (
        log.open("w") as stderr,
        subprocess.Popen(
            arguments,
            env=os.environ | variables | {mark: "1"},
            stdout=subprocess.PIPE,
            stderr=stderr,
        ) as run,
    ):
        try:
            for pattern, fault in faults.items():
                while not list(tmp_path.glob(f"jobs/{pattern}/manifest.json")):
                    assert run.poll() is None, log.read_text()
                    time.sleep(0.02)
                worker_of(node).send_signal(fault)
            output = run.communicate()[0]
        finally:
            run.kill()
    said = log.read_text()
    assert run.returncode == 0, said
    result = json.loads(output)
    assert result["model"] == "models:/nodes/1"
    assert said.count("Restarting from the last checkpoint (1 of 10)") == 2
    assert "made no progress for compute.stall_minutes=0.4. It was in" in said
    assert "may be frozen or cut off" in said
    assert survivors(mark) == []
    for stage in ("train_vae", "train_dalle"):
        files = Manifest.load(result["stages"][stage]["uri"]).files
        # Each node holds the whole of so small a model, and the first stores it.
        assert not [name for name in files if name.endswith("-00001.safetensors")]
        curve = json.loads(files["curves.json"].read())
        assert [point["step"] for point in curve] == list(range(10, 61, 10))
        assert curve[-1]["loss"] < curve[0]["loss"]


def test_a_mesh_that_the_cluster_cannot_hold_names_one_that_it_can(
    images, services, cluster, tmp_path
):
    changes = ["compute.target=ray", "compute.mesh.data=4", f"storage={tmp_path}"]
    error = tessera(*command(images, *changes, name="unfit"), env=cluster[0], status=2).stderr
    assert "there are 2. One that fits: --set compute.mesh.data=2" in error


def test_two_nodes_shard_and_encode_from_a_bucket(first, services, cluster, s3_of_the_cluster):
    bucket = s3_of_the_cluster
    variables, node = cluster
    storage.filesystem(bucket)[0].put(str(first.data), f"{bucket}/data", recursive=True)
    changes = ["data.shard_size=10", "data.codec=lossless", "vae.reuse=models:/spine/1"]
    arguments = command(
        f"{bucket}/data", *changes, f"storage={bucket}/root", name="bucket", until="encode"
    )
    with subprocess.Popen(
        [TESSERA, *map(str, arguments), "--json"],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
    ) as run:
        busy = set()
        while run.poll() is None:
            for process in node.parent().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    if "_Actor.run" in "".join(process.cmdline()):
                        busy.add((process.pid, node in process.parents()))
            time.sleep(0.05)
        result = json.loads(run.stdout.read())
    assert sorted(on_second for _, on_second in busy) == [False, False, True, True]

    def samples(result):
        tokens = Manifest.load(result["stages"]["encode"]["uri"])
        vae = Manifest.load(result["stages"]["train_vae"]["uri"])
        latents = AutoencoderSpec.read(lambda name: vae.files[name].read()).latents
        train = TokenDataset(tokens, "train", latents)
        return sorted((texts, codes.tolist()) for codes, texts in train[train.spread(len(train))])

    assert samples(result) == samples(first.result)
