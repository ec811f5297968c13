"""Jobs on this machine, each in a process of its own, whose memory and device are then freed."""

import contextlib
import os
import subprocess
from collections.abc import Callable, Mapping

from infra.devices.compute import ComputeConfig, num_local_cores, num_local_gpus
from infra.runtime import forking, processes
from tasks.jobs import exit_status
from tasks.jobs.job import TRAINED, Job
from tasks.jobs.targets import Client, Target
from tasks.reporting import say
from tasks.reporting.states import STOPS

# After SIGTERM, training finishes its step and saves a checkpoint. Other jobs have nothing to save.
_GRACE_SECONDS = 120
_BRIEF_GRACE_SECONDS = 5
# These override what a launcher around the flow may have set.
_SINGLE_HOST = {"WORLD_SIZE": "1", "RANK": "0"}
_SLOW_IMPORTS = ("tasks.jobs.host.runner", "tasks.jobs.host.work", "tasks.training.data.datasets")


class LocalTarget(Target):
    """Runs a job on a local Ray if it needs several processes, and else in one process."""

    def __init__(self, compute: ComputeConfig, client: Client) -> None:
        super().__init__(compute, client)
        self._running = contextlib.ExitStack()
        self._server: forking.ForkServer | None = None

    def run(self, job: Job, poll: Callable[[], None]) -> str:
        compute = self.compute
        num_gpus = num_local_gpus()
        if not compute.uses_xla and compute.num_processes(num_gpus, num_local_cores()) > 1:
            return supervise("tasks.jobs.ray_group", job, poll, {"RAY_ADDRESS": ""})
        # A fork cannot use CUDA once any import has asked the driver a question.
        if compute.uses_xla or num_gpus or not forking.IS_SAFE:
            return supervise("tasks.jobs", job, poll, _SINGLE_HOST)
        exit_status.clear(job)
        self._server = self._server or self._running.enter_context(
            forking.fork_server(
                "tasks.jobs", _SLOW_IMPORTS, _GRACE_SECONDS, os.environ | _SINGLE_HOST
            )
        )
        status = None
        try:
            self._server.start(job.write())
            status = _watch(job, self._server.status, poll)
        finally:
            if status != 0:  # This stops the job, and anything that it left.
                self.close()
        return _describe_exit(status)

    def close(self) -> None:
        self._server = None
        self._running.close()


def supervise(module: str, job: Job, poll: Callable[[], None], variables: Mapping[str, str]) -> str:
    """Run `python -m module JOB_URL` to its end, and return a sentence on how it ended."""
    exit_status.clear(job)
    env = os.environ | dict(variables)
    grace = _GRACE_SECONDS if job.kind in TRAINED else _BRIEF_GRACE_SECONDS
    with processes.child(module, job.write(), grace_seconds=grace, env=env) as process:

        def status(seconds: float) -> int | None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.wait(seconds)
            return None

        return _describe_exit(_watch(job, status, poll))


def _watch(job: Job, wait: Callable[[float], int | None], poll: Callable[[], None]) -> int:
    """Call `poll` every second until `wait` returns an exit status, and return that."""
    try:
        status = None
        while status is None:
            poll()
            status = wait(1)
    except STOPS:
        if job.kind in TRAINED:  # Said now, since Prefect's worker may not wait for the save.
            say("Stopping. Training saves a checkpoint first.")
        raise
    poll()
    return status


def _describe_exit(status: int) -> str:
    return f"Its process ended with status {status} (-9 may mean out of memory)."


create = LocalTarget
