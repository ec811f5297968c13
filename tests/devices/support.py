"""Playing scenes on several devices, and on one to compare with."""

import contextlib
import functools
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from infra.devices.backends import Backend
from infra.devices.mesh import Mesh
from tasks.training.config import TrainConfig
from tasks.training.sizing.cost import Cost
from tests.devices import scenes
from tests.models.tiny import transformer
from tests.ports import free_port

needs_xla = pytest.mark.skipif(
    importlib.util.find_spec("torch_xla") is None, reason="torch-xla is for Linux on x86-64"
)
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


@contextlib.contextmanager
def hosts(count, *arguments, **variables):
    """Processes with the variables that torchrun would give them."""
    env = os.environ | LOOPBACK | {"OMP_NUM_THREADS": "1", "WORLD_SIZE": str(count)} | variables
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [sys.executable, "-m", *map(str, arguments)]
    root = Path(__file__).parents[2]
    ranks = [{"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
    processes = [subprocess.Popen(command, env=env | each, cwd=root) for each in ranks]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def play(device, count, folder, script, **variables):
    """Each scene's results, a list with one for each host."""
    (folder / "scenes.json").write_text(json.dumps(script))
    variables |= {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": "4"}
    with hosts(count, scenes.__name__, device, folder, **variables) as processes:
        assert [process.wait() for process in processes] == [0] * count
    return {
        name: [json.loads((folder / f"{name}-{rank}.json").read_text()) for rank in range(count)]
        for name in script
    }


@functools.cache
def _alone(options):
    with tempfile.TemporaryDirectory() as folder:
        return scenes.train(folder, Backend.on("cpu"), **json.loads(options))


def alone(options):
    """The same training on one device, unbroken and in one batch."""
    same = ("folder", "microbatch_size", "activation_checkpointing")
    return _alone(json.dumps({k: v for k, v in options.items() if k not in same}))


def assert_follows_one_device(results, options):
    wanted = alone(options)
    for found in results:
        assert len(found["losses"]) == 10
        assert found["losses"] == pytest.approx(wanted["losses"], abs=1e-4)
        assert found["held_out"] == pytest.approx(wanted["held_out"], abs=1e-4)
        assert (found["skipped"], found["codes"]) == (wanted["skipped"], wanted["codes"])


def assert_others_follow_one_device(results):
    wanted = scenes.others(None, Backend.on("cpu"))
    for found in results:
        assert found["losses"] == pytest.approx(wanted["losses"], abs=1e-4)
        assert found["norms"] == pytest.approx(wanted["norms"], rel=1e-3)
        assert (found["codes"], found["texts"]) == (wanted["codes"], wanted["texts"])
        assert found["scores"] == pytest.approx(wanted["scores"], abs=1e-4)
        assert found["copies"] == pytest.approx(wanted["copies"], abs=1)


def assert_flow_follows_one_device(results):
    wanted = scenes.flow(None, Backend.on("cpu"))
    for found in results:
        assert found["losses"] == pytest.approx(wanted["losses"], abs=1e-4)
        assert (found["codes"], found["recompiled"]) == (wanted["codes"], 0)


def assert_buckets_follow_one_device(results):
    wanted = scenes.buckets(None, Backend.on("cpu"))
    for found in results:
        assert found["losses"] == pytest.approx(wanted["losses"], abs=1e-4)
        assert found["codes"] == wanted["codes"]


def assert_adapters_follow_one_device(results, in_bfloat16):
    wanted = scenes.adapters(None, Backend.on("cpu"))
    assert wanted["losses"][2] < wanted["losses"][0] - 0.1
    for found, rough in zip(results, in_bfloat16, strict=True):
        assert found["losses"] == pytest.approx(wanted["losses"], abs=1e-4)
        assert found["codes"] == wanted["codes"]
        assert rough["losses"] == pytest.approx(wanted["losses"], abs=0.1)
        assert rough["frozen"] == ["torch.bfloat16"]


def assert_a_pipeline_follows_one_device(results, family, frozen_weights="full", error=1e-3):
    wanted = scenes.pipeline(None, Backend.on("cpu"), family, frozen_weights)
    assert wanted["losses"][2] < 0.99 * wanted["losses"][0]
    size = max(map(abs, wanted["latents"]))
    for found in results:
        assert found["losses"] == pytest.approx(wanted["losses"], rel=error)
        assert found["latents"] == pytest.approx(wanted["latents"], abs=4 * error * size)
    return wanted


def assert_adversarial_training_follows_one_device(results):
    wanted = scenes.adversarial(None, Backend.on("cpu"))
    for found in results:
        assert found["losses"] == pytest.approx(wanted["losses"], abs=2e-3)
        assert found["mean"] == pytest.approx(wanted["mean"], abs=0.5)


def assert_split_as_planned(results, mesh, options, xla=False):
    config = TrainConfig(**{k: v for k, v in options.items() if k in ("optimizer", "ema_decay")})
    mesh = Mesh(*mesh)
    planned = Cost(transformer(), 6).memory(config, mesh, half=False, xla=xla)
    assert (results[0]["weights"], results[0]["optimizer"]) == (planned.weights, planned.optimizer)
    whole = alone(options)
    ways = mesh.fsdp * mesh.model
    # Norms and the cell table are not divided by the model axis.
    for found in results:
        assert 1 / ways <= found["weights"] / whole["weights"] <= 1.12 / ways
        if config.optimizer != "adafactor":
            assert 1 / ways <= found["optimizer"] / whole["optimizer"] <= 1.15 / ways
