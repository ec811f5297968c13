"""The real client and startup script, against the fake. `cloud` checks that nothing is left."""

import json
import signal
import threading

import pytest

from infra import storage, tracking
from infra.errors import InterruptedRunError, UserError
from infra.manifest import Manifest
from infra.tpu.rental import Rental
from tasks.encoding import Encoding
from tasks.jobs.job import Job
from tasks.jobs.launch import run_job
from tasks.ray_encoding import Encoder
from tests.devices.support import hosts, needs_xla
from tests.tpu.cloud import Fate
from tests.tpu.support import TIMING, CancelledError, cancel, wait_for, weights

pytestmark = needs_xla
_unbroken = {}


@pytest.fixture
def unbroken(bench, bucket, monkeypatch):
    """The weights from this machine, without any slice."""
    if not _unbroken:
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
        _unbroken.update(weights(bench.train("compute.target=local", root=f"{bucket}/unbroken")))
    return _unbroken


def state_is(cloud, state, number=0):
    return lambda: len(cloud.history) > number and cloud.history[number].state == state


def log_has(cloud, text, number=0):
    return lambda: (
        state_is(cloud, "ACTIVE", number)()
        and any(text in machine.log for machine in cloud.history[number].machines)
    )


def with_timing(monkeypatch, **changes):
    monkeypatch.setenv("TESSERA_TPU_TIMING", json.dumps(TIMING | changes))


def test_it_outlasts_a_late_answer_a_queue_and_every_kind_of_loss(
    bench, cloud, unbroken, monkeypatch, capfd
):
    with_timing(monkeypatch, request=2)
    queued = Fate(answer_late=3, hold="WAITING_FOR_RESOURCES", install="echo Busy.; sleep 600")
    cloud.fates = [queued, Fate(fail=(13, "An internal error has occurred."))]
    cloud.fates.append(Fate(refuse=(429, "There is no more capacity in the zone.")))
    said = []

    def has_said(text):
        said.append(capfd.readouterr().err)
        return text in "".join(said)

    faults = [
        (lambda: has_said("waiting for capacity"), lambda: setattr(queued, "hold", None)),
        (log_has(cloud, "Busy."), cloud.preempt),
        (bench.saved_steps, cloud.preempt),
    ]
    assert weights(bench.train(faults=faults)) == unbroken
    assert len(cloud.history) == 4
    assert "Resuming from the checkpoint" in cloud.history[3].machines[0].log
    for text in ("preempted. Asking for another (1 of 10)", "internal error", "no more capacity"):
        assert has_said(text)
    client = tracking.client()
    steps = [each.step for each in client.get_metric_history(bench.run.id, "train_vae/loss")]
    assert sorted(steps) == list(range(10, 201, 10))
    assert len(bench.run.file_names("hosts")) >= 2
    folders = [f"{bench.root}/tpu/{name}" for name in storage.list_names(f"{bench.root}/tpu")]
    hours = sum(storage.read_json(f"{folder}/usage.json")["chip_hours"] for folder in folders)
    assert client.get_run(bench.run.id).data.metrics["tpu/chip_hours"] == pytest.approx(hours)
    assert hours > 0
    assert not list(cloud.history[0].machines[0].folder.parent.rglob("hacked"))
    assert "secret" not in json.dumps(cloud.history[0].body)


def test_a_cancelled_job_saves_and_a_rebooted_host_goes_on(bench, cloud, unbroken):
    settings = ["vae.train.steps=1000000", "vae.train.checkpoint_every=1000000"]

    def has_begun():
        heartbeat = bench.job.url("heartbeat.json")
        return storage.exists(heartbeat) and storage.read_json(heartbeat)["done"]

    with pytest.raises(CancelledError):
        bench.train(*settings, faults=[(has_begun, cancel)])
    assert (len(bench.saved_steps()), cloud.resources) == (1, {})

    def reboot():
        cloud.history[1].machines[0].power_off()
        cloud.history[1].machines[0].boot()

    assert weights(bench.train(faults=[(bench.saved_steps, reboot)])) == unbroken
    log = cloud.history[1].machines[0].log
    assert (len(cloud.history), log.count("Installed."), log.count("Resuming")) == (2, 1, 1)


def test_two_hosts_go_on_when_one_falls_silent_and_then_encode(bench, cloud, monkeypatch, bucket):
    with_timing(monkeypatch, silence=8)
    cloud.fates, short = [Fate(num_hosts=2), Fate(num_hosts=2)], "vae.train.steps=60"
    freeze = (bench.saved_steps, lambda: cloud.history[0].machines[1].signal(signal.SIGSTOP))
    output = bench.train(short, faults=[freeze])
    assert len(cloud.history) == 2
    assert "Resuming from the checkpoint" in cloud.history[1].machines[0].log

    # The same without a break, on a slice of the user's own. Then that encodes.
    with bench.context(short, "compute.tpu.rent=false", root=f"{bucket}/own") as context:
        encoding = Encoding(bench.shards, output, context.root)
        tokens, encoder = encoding.output, Encoder(output.files, bench.shards.policy)
        assert len(encoding.missing()) == 6  # With one done, a host runs out in the last round.
        num_done = encoder(encoding.orders[encoding.missing()[0]]).metrics["pictures"]
        compute = context.target.compute
        jobs = [
            bench.job,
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
    plainly = Encoding(bench.shards, output, f"{bucket}/plain").orders
    for key, order in encoding.orders.items():
        ours, plain = Manifest.load(order.output.uri), encoder(plainly[key])
        assert ours.files["codes.npy"].sha256 == plain.files["codes.npy"].sha256


@pytest.mark.parametrize(
    ("fate", "message"),
    [
        (
            Fate(refuse=(429, "Quota limit 'TPUV5sPreemptibleLitepod' exceeded.")),
            "IAM & Admin > Quotas",
        ),
        (Fate(fail=(8, "Quota limit has been exceeded.")), "IAM & Admin > Quotas"),
        (Fate(fail=(8, "You have reached IN_USE_ADDRESSES limit.")), "set up Cloud NAT"),
        (Fate(refuse=(403, "Permission 'tpu.nodes.create' denied.")), "needs roles/tpu.admin"),
        (Fate(install="echo No wheel for torch.; exit 1"), "(?s)not be set up.*No wheel for torch"),
    ],
)
def test_what_another_slice_would_not_mend_is_explained_and_not_retried(
    bench, cloud, fate, message
):
    cloud.fates = [fate, Fate(hold="CREATING")]
    with pytest.raises(UserError, match=message):
        bench.train()
    assert len(cloud.fates) == 1


def test_an_error_of_our_own_is_not_retried(bench, cloud):
    cloud.fates = [Fate(install="echo 'raise KeyError(42)' >code/tasks/jobs/host.py")]
    with pytest.raises(RuntimeError, match=r"(?s)could not start.*KeyError: 42"):
        bench.train()
    with pytest.raises(UserError, match="diverged|not finite"):  # noqa: RUF043
        bench.train("vae.train.lr=1e30")
    assert len(cloud.history) == 2


def test_restarts_and_waiting_are_bounded(bench, cloud):
    cloud.fates = [Fate(fail=(13, "Internal error.")) for _ in range(3)]
    with pytest.raises(InterruptedRunError, match="last of compute.max_restarts=1"):  # noqa: RUF043
        bench.train("compute.max_restarts=1")
    assert len(cloud.history) == 2
    cloud.fates = [Fate(hold="WAITING_FOR_RESOURCES")]
    with pytest.raises(InterruptedRunError, match="us-west4-a had no v5e-4 to give"):
        bench.train("compute.tpu.max_wait_hours=0.0003")


def test_deletion_is_asked_for_until_it_is_granted(bench, cloud):
    cloud.fates = [fate := Fate(hold="PROVISIONING", install="sleep 600")]

    def relent():
        wait_for(lambda: cloud.num_refused_deletions >= 3)
        fate.hold = None

    threading.Thread(target=relent, daemon=True).start()
    with pytest.raises(CancelledError):
        bench.train(faults=[(state_is(cloud, "PROVISIONING"), cancel)])
    assert (cloud.resources, cloud.num_refused_deletions >= 3) == ({}, True)


def test_a_slice_that_could_not_be_deleted_removes_itself_before_installing(
    bench, cloud, monkeypatch, capfd
):
    with_timing(monkeypatch, patience=1)
    cloud.fates = [fate := Fate(hold="PROVISIONING")]
    with pytest.raises(CancelledError):
        bench.train(faults=[(state_is(cloud, "PROVISIONING"), cancel)])
    assert "tessera tpu reap --project my-project" in capfd.readouterr().err
    fate.hold = None
    wait_for(lambda: not cloud.resources)
    assert cloud.deleted_by == ["vm"]
    assert "Installing" not in cloud.history[0].machines[0].log


def test_the_deadline_removes_a_slice_whatever_it_is_stuck_in(bench, cloud):
    cloud.fates = [Fate(install="sleep 600")]
    with pytest.raises(InterruptedRunError, match=r"used up compute\.tpu\.max_hours"):
        bench.train("compute.tpu.max_hours=0.001")
    assert cloud.deleted_by == ["vm"]


def test_a_slice_in_use_is_not_taken_and_one_whose_flow_is_gone_removes_itself(bench, cloud):
    with bench.context() as context:
        other = Rental(context.target.compute.tpu, bench.root, context.name)
    other.request(3600)
    with pytest.raises(UserError, match=r"Another run of my\.model is using the slice"):
        bench.train()
    assert cloud.deleted_by == []
    other._released.set()  # Its lease is no longer renewed, as after a kill.
    wait_for(lambda: not cloud.resources)
    assert cloud.deleted_by == ["vm"]
    assert "the flow is gone" in cloud.history[0].machines[0].log
