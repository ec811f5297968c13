"""What a host makes of the errors that XLA, NCCL and gloo raise. The texts follow users' logs."""

import threading

import pytest
import torch
import torch.distributed as dist

from infra.devices.compute import ComputeConfig
from infra.errors import UserError, naming_a_full_disk
from infra.storage.manifest import DamagedError
from tasks.jobs import exit_status
from tasks.jobs.exit_status import ExitStatus
from tasks.jobs.host import runner
from tasks.jobs.host.work import Work
from tasks.jobs.job import Job

_NCCL = "NCCL error in: NCCLUtils.cpp:94\nncclSystemError: System call failed.\nLast error:\n"
_SHM = "Error while creating shared memory segment /dev/shm/nccl-cjY8K5 (size 10617216)"
_HBM = "XLA:TPU compile permanent error. Ran out of memory in memory space hbm. Used 16.29G of 15G"
_GLOO = "[gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:4021"
_BUSY = "TPU initialization failed: open(/dev/vfio/0): Device or resource busy"


@pytest.mark.parametrize(
    ("error", "outcome", "words"),
    [
        (RuntimeError(f"Bad StatusOr access: UNKNOWN: {_BUSY}"), "lost", [_BUSY]),
        (RuntimeError("UNAVAILABLE: Socket closed"), "lost", ["Socket closed"]),
        (ValueError(_HBM), "refused", ["Used 16.29G", "microbatch_size"]),
        (RuntimeError(f"RESOURCE_EXHAUSTED: {_HBM}"), "refused", ["16.29G", "microbatch_size"]),
        (
            ValueError("Error allocating device buffer: Attempting to allocate 64.00M. That was"),
            "refused",
            ["64.00M", "microbatch_size"],
        ),
        (RuntimeError(_HBM.replace("hbm", "vmem")), "failed", ["vmem"]),
        (torch.OutOfMemoryError("CUDA out of memory. Tried"), "refused", ["microbatch_size"]),
        (dist.DistBackendError(_NCCL + _SHM), "refused", [_SHM, "--shm-size"]),
        (
            dist.DistBackendError(f"{_NCCL}{_SHM}, error: No space left on device (28)"),
            "refused",
            [_SHM, "--shm-size"],
        ),
        (dist.DistBackendError("ncclInvalidUsage: Duplicate GPU"), "failed", ["Duplicate GPU"]),
        (dist.DistBackendError(f"{_NCCL}Connection reset"), "lost", ["Connection reset"]),
        (RuntimeError(_GLOO), "lost", [_GLOO]),
        (KeyError(42), "failed", ["Traceback", "KeyError: 42"]),
    ],
)
def test_an_error_keeps_its_message_and_is_retried_only_if_that_could_help(
    error, outcome, words, tmp_path, monkeypatch
):
    def fail(work):
        raise error

    monkeypatch.setattr(Work, "run", fail)
    monkeypatch.setattr(runner, "_SECONDS_FOR_THE_CULPRIT", 0)
    job = Job(str(tmp_path), "vae", "key", {}, {}, {}, {"stage": {}}, ComputeConfig(device="cpu"))
    runner.attempt(job.write(), threading.Event())
    (ended,) = exit_status.read(job)
    assert ended.outcome == outcome
    assert ended.lost_peer == ("lost touch" in ended.message)
    assert [each for each in words if each not in ended.message] == []


def test_a_damaged_file_is_reported_to_the_flow_as_the_same_error(tmp_path, monkeypatch):
    damage = ("/my runs/codes 1.npy", "has no 8/16 px image")

    def fail(work):
        raise DamagedError(*damage)

    monkeypatch.setattr(Work, "run", fail)
    job = Job(str(tmp_path), "vae", "key", {}, {}, {}, {"stage": {}}, ComputeConfig(device="cpu"))
    runner.attempt(job.write(), threading.Event())
    with pytest.raises(DamagedError) as raised:
        exit_status.raise_if_final(exit_status.read(job))
    assert (raised.value.url, raised.value.problem) == damage


def test_the_remedy_for_a_small_dev_shm_is_not_taken_for_a_full_disk():
    refusal = ExitStatus("refused", f"{_SHM}, error: No space left on device\nUse --shm-size.")
    with pytest.raises(UserError, match="--shm-size"), naming_a_full_disk():
        exit_status.raise_if_final([refusal])


def test_the_host_at_fault_is_quoted_before_those_that_lost_touch_with_it():
    bystander = ExitStatus("lost", f"Host 0 lost touch with another: {_GLOO}", 0, 2, lost_peer=True)
    culprit = ExitStatus("lost", f"Host 1 lost its device: {_BUSY}", 1, 2)
    assert exit_status.diagnosis([bystander, culprit]) == culprit.message
