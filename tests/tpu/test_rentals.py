"""The real client and startup script, against the fake. `cloud` checks that nothing is left."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from infra import storage, tracking
from infra.errors import InterruptedRunError, UserError
from infra.tpu.control_files import ControlFiles
from infra.tpu.environment import Timing
from infra.tpu.reaping import reap
from infra.tpu.rental import Rental
from tests.devices.support import needs_xla
from tests.tpu.cloud import Fate
from tests.tpu.support import CancelledError, cancel, state_is, wait_for, with_timing

pytestmark = needs_xla
_SHORTAGE = (13, "An internal error has occurred.")
_NO_QUEUE = "User does not have permission to submit requests into this queue for accelerator type"


@pytest.fixture
def has_said(capfd):
    said = []

    def has_said(text):
        said.append(capfd.readouterr().err)
        return text in " ".join("".join(said).split())

    return has_said


def mailboxes(bench):
    return [f"{bench.root}/tpu/{name}" for name in storage.list_names(f"{bench.root}/tpu")]


@pytest.mark.parametrize("oddity", [{}, {"num_polls": 1e9}, {"news": {"newerField": "3600s"}}])
def test_the_client_reads_real_operations(cloud, bucket, oddity):
    """In a process of its own, since any import could have registered the type of the metadata."""
    cloud.fates = [Fate(**{"hold": "CREATING", "num_polls": 1} | oddity)]
    script = f"""
import uuid
from infra.tpu import api, config, request
client, rental = api.TpuApi("p"), uuid.uuid4()
settings = config.TpuConfig("p", "us-west4-a", "v5e-4")
client.create(request.build_request(settings, {bucket!r}, "model", rental, 60))
(found,) = client.slices()
client.delete(found.resource, rental.hex)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert (len(cloud.history), cloud.deleted_by) == (1, ["client"])


def test_it_outlasts_a_late_answer_a_queue_a_preemption_and_a_reboot(
    bench, cloud, monkeypatch, has_said
):
    with_timing(monkeypatch, request=2)
    queued = Fate(answer_late=3, hold="WAITING_FOR_RESOURCES", install="echo Busy.; sleep 600")
    cloud.fates = [queued, Fate(echoes_labels=True)]

    def reboot():
        cloud.history[1].machines[0].power_off()
        cloud.history[1].machines[0].boot()

    events = [
        (lambda: has_said("waiting for capacity"), lambda: setattr(queued, "hold", None)),
        (lambda: has_said("Busy."), cloud.preempt),
        (bench.works(1), reboot),
        (bench.works(1, times=2), bench.finish),
    ]
    bench.idle(events=events)
    assert has_said("preempted. Asking for another (1 of 10)")
    machine = cloud.history[1].machines[0]
    assert (len(cloud.history), machine.log.count("Installed.")) == (2, 1)
    assert (machine.folder / "hugepages").read_text() == "always\n"
    assert len(bench.run.file_names("hosts")) == 2
    hours = sum(storage.read_json(f"{each}/usage.json")["chip_hours"] for each in mailboxes(bench))
    metrics = tracking.client().get_run(bench.run.id).data.metrics
    assert 0 < metrics["tpu/chip_hours"] == pytest.approx(hours)
    assert not list(machine.folder.parent.rglob("hacked"))
    assert "secret" not in json.dumps(cloud.history[0].body)


def test_a_shortage_is_waited_out_and_uses_no_restart(bench, cloud, has_said):
    failing = Fate(fail=_SHORTAGE, hold="SUSPENDING")
    cloud.fates = [failing, Fate(refuse=(429, "There is no more capacity in the zone."))]
    events = [
        (state_is(cloud, "SUSPENDING"), lambda: None),  # The flow sees this state once.
        (lambda: True, lambda: setattr(failing, "hold", None)),
        (bench.works(1), bench.finish),
    ]
    bench.idle("compute.max_restarts=0", events=events)
    assert has_said("An internal error has occurred. Asking again in 0.9 seconds")
    assert has_said("no more capacity in the zone. Asking again in 1.8 seconds")
    assert not has_said("preempted")


@pytest.mark.parametrize(
    ("fate", "message"),
    [
        (Fate(fail=_SHORTAGE), "An internal error .* IN_USE_ADDRESSES"),
        (Fate(hold="WAITING_FOR_RESOURCES"), "still WAITING_FOR_RESOURCES"),
        (Fate(hold="PROVISIONING"), "still PROVISIONING"),
    ],
)
def test_waiting_is_bounded(bench, cloud, monkeypatch, fate, message):
    with_timing(monkeypatch, beat=1 if fate.fail else 0.3, patience=1)
    cloud.fates, fate.answer_late = [fate], 1  # By then it is in its last state.
    with pytest.raises(InterruptedRunError, match=f"us-west4-a had no v5e-4 to give.*{message}"):
        bench.idle("compute.tpu.max_wait_hours=0.0006")
    fate.hold = None
    wait_for(lambda: not cloud.resources)


def test_no_host_starts_before_all_are_ready(bench, cloud, has_said):
    cloud.fates = [fate := Fate(num_hosts=2, num_early_hosts=1, hold="PROVISIONING")]

    def early_host_is_ready():
        report = storage.read_if_there(f"{mailboxes(bench)[0]}/hosts/0") or b""
        return b'"idle"' in report or b'"running"' in report

    def go_on():
        assert not storage.exists(f"{mailboxes(bench)[0]}/order.json")
        assert "Starting" not in cloud.history[0].machines[0].log
        fate.hold = None

    events = [(early_host_is_ready, lambda: None), (lambda: True, go_on)]
    bench.idle(events=[*events, (bench.works(), bench.finish)])
    for host, machine in enumerate(cloud.history[0].machines):
        assert f"Working as {host} of 2." in machine.log


def test_a_crash_is_not_blamed_on_the_job_if_the_slice_was_lost(
    bench, cloud, monkeypatch, has_said
):
    """Levanter's `_handle_ray_error` and marin's issue 4783 tell of such crashes."""
    with_timing(monkeypatch, settle=600)

    def crash_on_a_preempted_node():
        cloud.history[1].node_state = "PREEMPTED"
        bench.crash()

    events = [
        (bench.works(0), bench.crash),
        (lambda: has_said("The driver's last words."), lambda: None),
        (lambda: True, lambda: None),
        (lambda: True, cloud.preempt),  # The API shows it only now.
        (bench.works(1), crash_on_a_preempted_node),
        (bench.works(2), lambda: bench.crash("lost", "Host 0 lost its device.")),
    ]
    with pytest.raises(InterruptedRunError, match=r"lost its device.*compute\.max_restarts=2"):
        bench.idle("compute.max_restarts=2", events=events)
    assert has_said("The slice was preempted. Asking for another (1 of 2)")
    assert has_said("The slice's VMs are PREEMPTED. Asking for another (2 of 2)")


def test_an_error_in_the_code_or_a_setting_is_not_retried(bench, cloud, has_said):
    cloud.fates = [Fate(install="echo 'raise KeyError(42)' >code/tasks/jobs/__main__.py")]
    with pytest.raises(RuntimeError, match=r"(?s)could not start.*KeyError: 42"):
        bench.idle()
    with pytest.raises(RuntimeError, match=r"(?s)failed on host 0.*An odd thing"):
        bench.idle(events=[(bench.works(1), bench.crash)])
    assert has_said("libtpu's log ends: The driver's last words.")
    with pytest.raises(UserError, match="It diverged"):
        bench.idle(events=[(bench.works(2), lambda: bench.crash("refused", "It diverged."))])
    assert len(cloud.history) == 3


@pytest.mark.parametrize(
    ("fate", "message"),
    [
        (Fate(refuse=(429, "Quota limit 'TPUV5sLitepod' exceeded.")), "IAM & Admin > Quotas"),
        (Fate(fail=(8, "Quota limit has been exceeded.")), "IAM & Admin > Quotas"),
        (Fate(fail=(8, "You have reached IN_USE_ADDRESSES limit.")), "set up Cloud NAT"),
        (Fate(refuse=(403, "Permission 'tpu.nodes.create' denied.")), "needs roles/tpu.admin"),
        (Fate(reject=(7, _NO_QUEUE)), "no quota for that type in that zone"),
    ],
)
def test_what_another_request_would_not_mend_is_explained(bench, cloud, fate, message):
    cloud.fates = [fate, Fate(hold="CREATING")]
    with pytest.raises(UserError, match=message):
        bench.idle()
    assert len(cloud.fates) == 1


def test_a_failed_install_is_tried_again_on_that_host_and_then_on_one_more_slice(bench, cloud):
    broken = Fate(install="echo No wheel for torch.; exit 1")
    cloud.fates = [broken, Fate(install="[[ -e tried ]] || { touch tried; exit 1; }")]
    bench.idle(events=[(bench.works(1), bench.finish)])
    storage.remove(bench.job.output)
    cloud.fates = [broken, broken]
    with pytest.raises(UserError, match=r"(?s)not be set up.*No wheel for torch"):
        bench.idle()
    assert len(cloud.history) == 4


@pytest.mark.parametrize("is_api_slow", [False, True])
def test_deletion_is_asked_for_before_prefect_would_kill_a_cancelled_flow(
    bench, cloud, monkeypatch, has_said, is_api_slow
):
    """The job never finishes saving. Any wait but the two short ones would outlast the test."""
    assert Timing().hurry + Timing().glance <= 20  # Of Prefect's 30 seconds.
    with_timing(monkeypatch, grace=3000, request=3000, glance=1)

    def answer_once_deleted():
        wait_for(lambda: cloud.deleted_by)
        cloud.answering.set()

    def cancel_now():
        if is_api_slow:
            cloud.answering.clear()
            threading.Thread(target=answer_once_deleted, daemon=True).start()
        cancel()

    with pytest.raises(CancelledError):
        bench.idle(events=[(lambda: has_said("Working as"), cancel_now)])
    assert cloud.deleted_by == ["client"]


def test_a_paused_run_has_the_whole_grace_to_save_and_then_gives_its_slice_back(
    bench, cloud, monkeypatch, has_said
):
    """The job never finishes saving, and the wait that a cancel allows would outlast the test."""
    with_timing(monkeypatch, grace=1, hurry=3000)

    def pause():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        bench.idle(events=[(lambda: has_said("Working as"), pause)])
    assert (cloud.deleted_by, cloud.resources) == (["client"], {})


def test_a_slice_that_is_reaped_by_name_is_not_replaced(bench, cloud):
    cloud.fates = [fate := Fate(hold="SUSPENDING")]  # By the guide, deletion takes minutes.

    def reap_it():
        pool.submit(reap, "my-project", ids=[cloud.history[0].body["name"].rpartition("/")[2]])
        wait_for(lambda: cloud.deleted_by)
        pool.submit(let_go)

    def let_go():
        wait_for(lambda: storage.exists(f"{mailboxes(bench)[0]}/stop"))
        fate.hold = None

    with ThreadPoolExecutor() as pool, pytest.raises(InterruptedRunError, match="from outside"):
        bench.idle(events=[(bench.works(), reap_it)])
    assert len(cloud.history) == 1


def test_deletion_is_asked_for_until_it_is_granted(bench, cloud):
    cloud.fates = [fate := Fate(hold="PROVISIONING", install="sleep 600")]

    def relent():
        wait_for(lambda: cloud.num_refused_deletions >= 3)
        fate.hold = None

    threading.Thread(target=relent, daemon=True).start()
    with pytest.raises(CancelledError):
        bench.idle(events=[(state_is(cloud, "PROVISIONING"), cancel)])
    assert (cloud.resources, cloud.num_refused_deletions >= 3) == ({}, True)


def test_a_slice_that_could_not_be_deleted_removes_itself_before_installing(
    bench, cloud, monkeypatch, capfd
):
    with_timing(monkeypatch, patience=1)
    cloud.fates = [fate := Fate(hold="PROVISIONING")]
    with pytest.raises(CancelledError):
        bench.idle(events=[(state_is(cloud, "PROVISIONING"), cancel)])
    assert "tessera tpu reap --project my-project" in capfd.readouterr().err
    fate.hold = None
    wait_for(lambda: not cloud.resources)
    assert cloud.deleted_by == ["vm"]
    assert "Installing" not in cloud.history[0].machines[0].log


def test_the_deadline_removes_a_slice_whatever_it_is_stuck_in(bench, cloud):
    cloud.fates = [Fate(install="sleep 600")]
    with pytest.raises(InterruptedRunError, match=r"used up compute\.tpu\.max_hours"):
        bench.idle("compute.tpu.max_hours=0.001")
    assert cloud.deleted_by == ["vm"]


def test_a_slice_in_use_is_not_taken_and_one_whose_flow_is_gone_removes_itself(
    bench, cloud, monkeypatch
):
    with_timing(monkeypatch, idle=2)
    with bench.context() as context:
        other = Rental(context.target.compute.tpu, bench.root, context.name)
    other.request(3600)
    with pytest.raises(UserError, match=r"Another run of my\.model is using the slice"):
        bench.idle()
    assert cloud.deleted_by == []
    other._released.set()  # Its lease is no longer renewed, as after a kill.
    wait_for(lambda: not cloud.resources)
    assert cloud.deleted_by == ["vm"]
    assert "the flow is gone" in cloud.history[0].machines[0].log


def test_the_same_command_reattaches_to_the_job_of_a_killed_flow(bench, cloud, has_said):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(CancelledError):
        # A killed flow stops renewing its lease, and does nothing else.
        patch.setattr(Rental, "release", lambda rental, *_, **__: rental._released.set())
        patch.setattr(ControlFiles, "close", lambda *_: None)
        bench.idle(events=[(bench.works(), cancel)])
    bench.idle(events=[(lambda: True, lambda: None), (bench.works(), bench.finish)])
    assert has_said("Going on with the slice")
    assert (len(cloud.history), cloud.history[0].machines[0].log.count("Starting")) == (1, 1)
