"""Running a job from a flow, and relaying what it writes to MLflow, Prefect and the terminal."""

import contextlib
import json
import logging
import math
import time
from pathlib import Path
from typing import Any, NoReturn

from infra import storage
from infra.errors import InterruptedRunError
from infra.manifest import Manifest
from infra.progress import Progress
from infra.tracking import Run
from tasks.jobs import endings
from tasks.jobs.job import Job
from tasks.jobs.journal import CURVES, HEARTBEAT, PICTURES
from tasks.reporting import figures, log, publish_picture, say, stage_progress
from tasks.stage import Context

_SECONDS_BETWEEN_RELAYS = 5
_SECONDS_BETWEEN_LOG_LINES = 60
_LOGGED = ("step", "loss", "held_out_loss", "tokens_per_second", "mfu")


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


def _read(url: str, default: Any) -> Any:
    try:
        return storage.read_json(url)
    except FileNotFoundError:
        return default


class Relay:
    def __init__(self, job: Job, run: Run, tensorboard: str | None) -> None:
        self._job, self._run = job, run
        self._curves: list[dict[str, float]] = []
        self._previews = f"{job.kind}/previews"
        self._in_mlflow, self._pictures = run.file_names(self._previews), set[str]()
        self._relayed_at = self._logged_at = -math.inf
        self._is_failing = False
        self._board = None
        if tensorboard and job.kind in ("vae", "dalle"):
            from infra.tensorboard import Board

            self._board = Board(Path(tensorboard, f"{job.kind}-{job.key}"))

    def poll(self, progress: Progress) -> None:
        """Trouble with MLflow or the storage must not stop a job. What is missed is sent later."""
        try:
            self._poll(progress)
            self._is_failing = False
        except Exception as error:
            if not self._is_failing:
                say(
                    f"Progress cannot be relayed for now; the job goes on. {error}", logging.WARNING
                )
            self._is_failing = True

    def _poll(self, progress: Progress) -> None:
        if time.monotonic() > self._relayed_at + _SECONDS_BETWEEN_RELAYS:
            self._relay(_read(self._job.url(CURVES), []))
            self._relayed_at = time.monotonic()
        heartbeat = _read(self._job.url(HEARTBEAT), {})
        if heartbeat.get("total"):
            note = figures(self._curves[-1], "loss", "mfu") if self._curves else ""
            progress(heartbeat["done"], heartbeat["total"], note)

    def finish(self, output: Manifest) -> None:
        self._relay(json.loads(output.files[CURVES].read()) if CURVES in output.files else [])
        self._run.metrics(output.kind, output.metrics)
        for name in output.files.keys() - self._run.file_names(output.kind):
            if name.endswith(".png"):
                self._run.file(output.kind, name, output.files[name].read())

    def close(self) -> None:
        if self._board:
            self._board.close()

    def _relay(self, curves: list[dict[str, float]]) -> None:
        if curves != self._curves:
            self._run.curves(f"train_{self._job.kind}", curves)
            if self._board:
                self._board.curves(curves)
            self._curves = curves
            if curves and time.monotonic() > self._logged_at + _SECONDS_BETWEEN_LOG_LINES:
                log(figures(curves[-1], *_LOGGED))
                self._logged_at = time.monotonic()
        for name in storage.list_names(self._job.url(PICTURES)):
            if name.endswith(".png") and name not in self._pictures:
                self._relay_picture(name)
                self._pictures.add(name)

    def _relay_picture(self, name: str) -> None:
        if name in self._in_mlflow and not self._board:
            return
        picture = storage.read_bytes(self._job.url(PICTURES, name))
        step = int(Path(name).stem.removeprefix("step-"))
        if name not in self._in_mlflow:
            self._run.file(self._previews, name, picture)
            publish_picture(f"{self._job.kind}-preview", picture, f"A preview at step {step:,}")
        if self._board:
            self._board.picture("preview", picture, step)
