"""Where jobs run.

Each value of `compute.target` is a module here, whose `create(compute, client)` returns a `Target`.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass

from infra.devices.compute import ComputeConfig
from infra.tracking.outbox import Outbox
from tasks.jobs.job import Job


@dataclass(frozen=True)
class Client:
    """The run that a target works for."""

    name: str
    root: str
    tracking: Outbox


class Target:
    """Runs the jobs of one flow run, one after another."""

    def __init__(self, compute: ComputeConfig, client: Client) -> None:
        self.compute = compute
        self.client = client

    def run(self, job: Job, poll: Callable[[], None]) -> str:
        """Run a job to its end, calling `poll` every few seconds.

        Returns a sentence on how it ended, for when the job itself could not say.
        """
        raise NotImplementedError

    def close(self) -> None:
        """Give back whatever was kept between jobs."""


def create_target(compute: ComputeConfig, client: Client) -> Target:
    return importlib.import_module(f"{__name__}.{compute.target}").create(compute, client)
