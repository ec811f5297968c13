"""Running a small job on a rented slice, as the flow does."""

import contextlib
import functools
import json
import time
from dataclasses import dataclass

import pytest

from flows.config import load_config
from infra import storage
from infra.storage.manifest import Manifest
from infra.tracking import Run
from infra.tracking.outbox import Outbox
from tasks.jobs.exit_status import ExitStatus
from tasks.jobs.job import Job
from tasks.jobs.launch import Context, run_job
from tasks.jobs.targets import Client, create_target
from tasks.stages.train_vae.task import vae_job
from tests.buckets import _gs_server
from tests.tpu.cloud import Cloud

TIMING = {"beat": 0.3, "request": 5, "patience": 20, "grace": 20, "idle": 5, "silence": 60}
TIMING |= {"hurry": 0.3, "settle": 0}
SLICE = [
    "compute.target=tpu",
    "compute.tpu.project=my-project",
    "compute.tpu.zone=us-west4-a",
    "compute.tpu.type=v5e-4",
]
SETTINGS = [*SLICE, "vae.train.steps=60", "vae.train.checkpoint_every=20", "compute.device=cpu"]


class CancelledError(BaseException):
    """As Prefect's own signal, no `except Exception` catches it."""


@dataclass
class Bench:
    root: str
    cloud: Cloud
    run: Run

    @contextlib.contextmanager
    def context(self, *overrides, root=None):
        self.config = load_config("smoke", overrides=[*SETTINGS, *overrides])
        client = Client("my.model", root or self.root, Outbox(lambda: self.run, pytest.fail))
        with contextlib.closing(create_target(self.config.compute, client)) as target:
            yield Context(client.name, client.root, 0, target, client.tracking)

    def idle(self, *overrides, events=()):
        """Run a job that does nothing until `finish`, `crash` or the like."""
        with self.context(*overrides) as context:
            self.job = Job(self.root, "vae", "idle", {}, {}, {}, {}, self.config.compute)
            return self._follow(context, events)

    def train(self, shards, *overrides, events=()):
        with self.context(*overrides) as context:
            self.job = vae_job(context, shards, self.config.vae)
            return self._follow(context, events)

    def _follow(self, context, events):
        """`events` are (condition, action) pairs. Each is done once, in turn, while it runs."""
        waiting = list(events)
        run = context.target.run

        def meddle(poll):
            poll()
            if waiting and waiting[0][0]():
                waiting.pop(0)[1]()

        context.target.run = lambda job, poll: run(job, functools.partial(meddle, poll))
        output = run_job(self.job, "Training", context)[0]
        assert not waiting
        return output

    def works(self, number=0, times=1):
        """The condition that every host of that slice has started the idle job."""
        history = self.cloud.history
        return lambda: (
            state_is(self.cloud, "ACTIVE", number)()
            and all(each.log.count("Working as") == times for each in history[number].machines)
        )

    def finish(self):
        self.job.manifest().commit()
        for machine in self.cloud.history[-1].machines:
            machine.end_job(0)

    def crash(self, outcome="failed", message="RuntimeError: An odd thing happened."):
        ExitStatus(outcome, message).write(self.job)
        self.cloud.history[-1].machines[0].end_job(1)

    def saved_steps(self):
        folder = self.job.url("checkpoints")
        names = [name for name in storage.list_names(folder) if name.startswith("step-")]
        return [int(n[5:]) for n in names if storage.exists(f"{folder}/{n}/manifest.json")]


def weights(output):
    output = Manifest.load(output) if isinstance(output, str) else output
    return {name: f.sha256 for name, f in output.files.items() if name.endswith(".safetensors")}


def settings_of(bucket):
    """What the emulator says of a bucket, to be changed in place."""
    return _gs_server()[1].get_bucket(bucket.removeprefix("gs://"))


def state_is(cloud, state, number=0):
    return lambda: len(cloud.history) > number and cloud.history[number].state == state


def with_timing(monkeypatch, **changes):
    monkeypatch.setenv("TESSERA_TPU_TIMING", json.dumps(TIMING | changes))


def cancel():
    raise CancelledError


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)
