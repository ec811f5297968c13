"""Running a job from a flow."""

import contextlib
from typing import NoReturn

from infra.errors import InterruptedRunError
from infra.manifest import Manifest
from tasks.jobs import endings
from tasks.jobs.job import Job
from tasks.jobs.relay import Relay
from tasks.reporting import stage_progress
from tasks.stage import Context


def run_job(job: Job, label: str, context: Context) -> tuple[Manifest, bool]:
    """The job's output, and whether it had to be made. Either way MLflow gets its figures."""
    with contextlib.closing(Relay(job, context.tracking, context.tensorboard)) as relay:
        output = Manifest.find(job.output)
        ran = output is None
        if output is None:
            with stage_progress(label) as progress:
                how = context.target.run(job, lambda: relay.poll(progress))
            output = Manifest.find(job.output) or _fail(job, label, how)
        relay.finish(output)
    return output, ran


def _fail(job: Job, label: str, how: str) -> NoReturn:
    found = endings.read(job)
    endings.raise_if_final(found)
    why = endings.diagnosis(found) or how
    raise InterruptedRunError(f"{label} did not finish. {why} Run the same again to go on.")
