"""The whole pipeline in the test's own process, with no Prefect server, Ray or child process.

Everything else is real: the stages, their keys, the stored job descriptions, training, and MLflow
on its SQLite store. Use it through the `in_process` fixture.
"""

import threading

import pytest
from prefect import Flow, Task

from infra.runtime import mapping, ray_runtime
from tasks.jobs import exit_status
from tasks.jobs.host.runner import attempt
from tasks.jobs.targets.local import LocalTarget
from tasks.jobs.targets.ray import RayTarget


class JobStarted(BaseException):
    """Ends a run at its first job. No `except Exception` on the way catches it."""


class InProcess:
    def __init__(self, patch):
        import flows.pipeline
        from flows.execution.runs import GuardedFlow

        self._pipeline = flows.pipeline.pipeline
        self.jobs = []
        """Every job that has been started, in order."""
        self._runs_jobs = True
        for wrapper in (Flow, GuardedFlow, Task):
            patch.setattr(wrapper, "__call__", lambda own, *a, **k: own.fn(*a, **k))
        for target in (LocalTarget, RayTarget):
            patch.setattr(target, "run", lambda _, job, poll: self._run_job(job, poll))
        patch.setattr(mapping, "map_on_this_machine", _map_shards)
        patch.setattr(ray_runtime, "map_on_ray", _map_shards)
        patch.setattr("tasks.stages.encode.on_ray.map_on_ray", _map_shards)

    def run(self, config, data="", name="", overrides=(), until="register"):
        """The result of the `pipeline` flow."""
        return self._pipeline(str(config), str(data), name, list(overrides), until)

    def first_job(self, *arguments, **options):
        """The first job that such a run would start. It is not run."""
        self._runs_jobs = False
        try:
            with pytest.raises(JobStarted):
                self.run(*arguments, **options)
        finally:
            self._runs_jobs = True
        return self.jobs[-1]

    def _run_job(self, job, poll):
        self.jobs.append(job)
        if not self._runs_jobs:
            raise JobStarted
        exit_status.clear(job)
        attempt(job.write(), threading.Event())
        poll()
        return ""


def _map_shards(make_worker, items, **_):
    worker = None
    for item in items:
        worker = worker or make_worker()
        yield worker(item)
