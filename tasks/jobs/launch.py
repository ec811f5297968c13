"""Running a job from a flow, and relaying what it writes to MLflow, Prefect and the terminal."""

import json
import time
from typing import Any, NoReturn

from infra import storage
from infra.errors import InterruptedRunError, UserError
from infra.manifest import Manifest
from infra.progress import Progress
from infra.tracking import Run
from tasks.jobs.job import Job
from tasks.jobs.journal import CURVES, HEARTBEAT, PICTURES
from tasks.jobs.targets import Target
from tasks.reporting import figures, stage_progress

_SECONDS_BETWEEN_RELAYS = 5


def run_job(job: Job, label: str, target: Target, run: Run) -> tuple[Manifest, bool]:
    """The job's output, and whether it had to be made. Either way `run` gets its figures."""
    relay = Relay(job, run)
    output = Manifest.find(job.output)
    ran = output is None
    if output is None:
        storage.remove(job.url(HEARTBEAT))
        with stage_progress(label) as progress:
            how = target.run(job, lambda: relay.poll(progress))
        output = Manifest.find(job.output) or _fail(job, label, how)
    relay.finish(output)
    return output, ran


def _fail(job: Job, label: str, how: str) -> NoReturn:
    heartbeat = _read(job.url(HEARTBEAT), {})
    outcome, message = heartbeat.get("outcome"), heartbeat.get("message")
    if outcome == "refused":
        raise UserError(message)
    if outcome == "failed":
        raise RuntimeError(f"{label} failed:\n{message}")
    if outcome is None:
        message = how
    raise InterruptedRunError(f"{label} did not finish. {message} Run the same again to go on.")


def _read(url: str, default: Any) -> Any:
    try:
        return storage.read_json(url)
    except FileNotFoundError:
        return default


class Relay:
    def __init__(self, job: Job, run: Run) -> None:
        self._job, self._run = job, run
        self._curves: list[dict[str, float]] = []
        self._previews = f"{job.kind}/previews"
        self._pictures = run.file_names(self._previews)
        self._relayed_at = 0.0

    def poll(self, progress: Progress) -> None:
        if time.monotonic() > self._relayed_at + _SECONDS_BETWEEN_RELAYS:
            self._relay(_read(self._job.url(CURVES), []))
            self._relayed_at = time.monotonic()
        heartbeat = _read(self._job.url(HEARTBEAT), {})
        if heartbeat.get("total"):
            note = figures(self._curves[-1], "loss") if self._curves else ""
            progress(heartbeat["done"], heartbeat["total"], note)

    def finish(self, output: Manifest) -> None:
        self._relay(json.loads(output.files[CURVES].read()) if CURVES in output.files else [])
        self._run.metrics(output.kind, output.metrics)
        for name in output.files.keys() - self._run.file_names(output.kind):
            if name.endswith(".png"):
                self._run.file(output.kind, name, output.files[name].read())

    def _relay(self, curves: list[dict[str, float]]) -> None:
        if curves != self._curves:
            self._run.curves(f"train_{self._job.kind}", curves)
            self._curves = curves
        for name in set(storage.list_names(self._job.url(PICTURES))) - self._pictures:
            if name.endswith(".png"):
                picture = storage.read_bytes(self._job.url(PICTURES, name))
                self._run.file(self._previews, name, picture)
                self._pictures.add(name)
