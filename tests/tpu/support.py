"""Running a small job on a rented slice, as the flow does."""

import contextlib
import functools
import time
from dataclasses import dataclass

import pytest

from flows.config import load_config
from infra import storage
from infra.manifest import Manifest
from infra.outbox import Outbox
from infra.tracking import Run
from tasks.data.shards import ShardSet
from tasks.jobs.launch import run_job
from tasks.jobs.targets import Client, create_target
from tasks.stage import Context
from tasks.train_vae import vae_job

TIMING = {"beat": 0.3, "request": 5, "patience": 20, "grace": 20, "idle": 5, "silence": 60}
SLICE = [
    "compute.target=tpu",
    "compute.tpu.project=my-project",
    "compute.tpu.zone=us-west4-a",
    "compute.tpu.type=v5e-4",
]
SETTINGS = [*SLICE, "vae.train.steps=200", "vae.train.checkpoint_every=20", "compute.device=cpu"]


class CancelledError(BaseException):
    """As Prefect's own signal, no `except Exception` catches it."""


@dataclass
class Bench:
    root: str
    shards: ShardSet
    run: Run

    @contextlib.contextmanager
    def context(self, *overrides, root=None):
        config = load_config("smoke", overrides=[*SETTINGS, *overrides])
        client = Client("my.model", root or self.root, Outbox(lambda: self.run, pytest.fail))
        with contextlib.closing(create_target(config.compute, client)) as target:
            context = Context(client.name, client.root, 0, target, client.tracking)
            self.job = vae_job(context, self.shards, config.vae)
            yield context

    def train(self, *overrides, faults=(), root=None):
        """`faults` are (condition, action) pairs. Each is done once, in turn, while it runs."""
        waiting = list(faults)

        def meddle(poll):
            poll()
            if waiting and waiting[0][0]():
                waiting.pop(0)[1]()

        with self.context(*overrides, root=root) as context:
            run = context.target.run
            context.target.run = lambda job, poll: run(job, functools.partial(meddle, poll))
            output = run_job(self.job, "Training", context)[0]
        assert not waiting
        return output

    def saved_steps(self):
        folder = self.job.url("checkpoints")
        names = [name for name in storage.list_names(folder) if name.startswith("step-")]
        return [int(n[5:]) for n in names if storage.exists(f"{folder}/{n}/manifest.json")]


def weights(output):
    output = Manifest.load(output) if isinstance(output, str) else output
    return {name: f.sha256 for name, f in output.files.items() if name.endswith(".safetensors")}


def cancel():
    raise CancelledError


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)
