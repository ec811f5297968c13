"""Jobs on the Ray cluster at `RAY_ADDRESS`, or without one on a Ray that is started here."""

from collections.abc import Callable

from tasks.jobs.job import Job
from tasks.jobs.targets import Target
from tasks.jobs.targets.local import supervise


class RayTarget(Target):
    def run(self, job: Job, poll: Callable[[], None]) -> str:
        return supervise("tasks.jobs.ray_group", job, poll, {})


create = RayTarget
