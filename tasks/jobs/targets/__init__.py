"""Where jobs run. Each value of `compute.target` is a module here with a `create` function."""

import importlib
from collections.abc import Callable

from infra.compute import ComputeConfig
from tasks.jobs.job import Job


class Target:
    """Runs the jobs of one flow run, one after another."""

    def __init__(self, compute: ComputeConfig) -> None:
        self.compute = compute

    def run(self, job: Job, poll: Callable[[], None]) -> str:
        """Run a job to its end, calling `poll` every second or so.

        Returns a sentence on how it ended, for when the job itself could not say.
        """
        raise NotImplementedError

    def close(self) -> None:
        """Give back whatever was kept between jobs."""


def create_target(compute: ComputeConfig) -> Target:
    return importlib.import_module(f"{__name__}.{compute.target}").create(compute)
