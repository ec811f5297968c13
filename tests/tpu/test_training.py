"""Real jobs on the fake's hosts."""

import signal
import threading

import pytest

from infra import storage
from infra.devices.backends import Backend
from infra.storage.manifest import Manifest
from tasks.jobs.job import Job
from tasks.jobs.launch import run_job
from tasks.stages.encode.encoding import Encoding
from tasks.stages.encode.job import Encoder
from tasks.stages.train_vae.task import vae_job
from tests.devices.support import hosts, needs_xla
from tests.tpu.cloud import Fate
from tests.tpu.support import CancelledError, cancel, wait_for, weights, with_timing

pytestmark = needs_xla


def test_a_cancelled_job_saves(bench, cloud, shards, monkeypatch):
    with_timing(monkeypatch, hurry=60, grace=60)
    cloud.fates = [Fate(is_real=True)]
    settings = ["vae.train.steps=1000000", "vae.train.checkpoint_every=1000000"]

    def has_begun():
        heartbeat = bench.job.url("heartbeat.json")
        return storage.exists(heartbeat) and storage.read_json(heartbeat)["done"]

    with pytest.raises(CancelledError):
        bench.train(shards, *settings, events=[(has_begun, cancel)])
    assert (len(bench.saved_steps()), cloud.resources) == (1, {})


def test_two_hosts_go_on_when_one_falls_silent_and_then_encode(
    bench, cloud, shards, monkeypatch, bucket
):
    with_timing(monkeypatch, silence=8)
    cloud.fates = [Fate(num_hosts=2, is_real=True)] * 2
    freeze = (bench.saved_steps, lambda: cloud.history[0].machines[1].signal(signal.SIGSTOP))
    output = bench.train(shards, "compute.mesh.fsdp=2", events=[freeze])
    assert len(cloud.history) == 2
    assert "Resuming from the checkpoint" in cloud.history[1].machines[0].log

    # The same without a break, on a slice of the user's own. Then that encodes.
    with bench.context(
        "compute.tpu.rent=false", "compute.mesh.fsdp=2", root=f"{bucket}/own"
    ) as context:
        encoding = Encoding(shards, output, context.root)
        tokens = encoding.output
        encoder = Encoder(output.files, 8, Backend.on("cpu"))
        assert len(encoding.missing()) == 6  # With one done, a host runs out in the last round.
        encoder(first := encoding.orders[encoding.missing()[0]])
        num_done = Manifest.load(first.output.uri).metrics["pictures"]
        compute = context.target.compute
        jobs = [
            vae_job(context, shards, bench.config.vae),
            Job(
                context.root, "tokens", tokens.key, tokens.inputs, {}, encoding.sources, {}, compute
            ),
        ]
        for job in jobs:
            flow = threading.Thread(target=run_job, args=[job, "Working", context], daemon=True)
            flow.start()
            wait_for(lambda job=job: storage.exists(job.url("job.json")))
            with hosts(2, "tasks.jobs", job.url("job.json")) as processes:
                assert [process.wait() for process in processes] == [0, 0]
            flow.join()
    assert len(weights(output)) == 2
    assert weights(jobs[0].output) == weights(output)
    assert Manifest.load(tokens.uri).metrics["encoded"] == 54 - num_done
    plainly = Encoding(shards, output, f"{bucket}/plain").orders
    for key, order in encoding.orders.items():
        encoder(plainly[key])
        ours, plain = (Manifest.load(each.output.uri) for each in (order, plainly[key]))
        assert ours.files["codes.npy"].sha256 == plain.files["codes.npy"].sha256
