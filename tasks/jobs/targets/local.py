"""Jobs on this machine, each in a process of its own, whose memory and device are then freed."""

import contextlib
import subprocess
from collections.abc import Callable

from infra import processes
from infra.compute import ComputeConfig
from tasks.jobs.job import Job
from tasks.jobs.targets import Target

# After SIGTERM a job finishes its step and saves a checkpoint.
_GRACE_SECONDS = 120


class LocalTarget(Target):
    def run(self, job: Job, poll: Callable[[], None]) -> str:
        with processes.child("tasks.jobs", job.write(), grace_seconds=_GRACE_SECONDS) as process:
            while process.poll() is None:
                poll()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(1)
        return f"Its process ended with status {process.returncode} (-9 may mean out of memory)."


def create(compute: ComputeConfig) -> Target:
    return LocalTarget(compute)
