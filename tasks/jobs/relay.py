"""Passing on what a job writes to MLflow, Prefect, TensorBoard, W&B and the terminal."""

import json
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from infra import storage
from infra.progress import Progress
from infra.storage.manifest import Manifest
from infra.tracking import Run
from infra.tracking.outbox import Outbox
from tasks.jobs.job import TRAINED, Job
from tasks.jobs.status import CURVES, HEARTBEAT, IMAGES
from tasks.reporting import format_metrics, log, publish_image, say, warn

if TYPE_CHECKING:
    from infra.tracking.weights_and_biases import WandbRun

_SECONDS_BETWEEN_RELAYS = 5


class Relay:
    """Reads one job's folder from the flow's process, and passes on what is new there."""

    def __init__(
        self, job: Job, tracking: Outbox, tensorboard: str | None, wandb: "WandbRun | None"
    ) -> None:
        self._job = job
        self._tracking = tracking
        self._wandb = wandb
        self._curves: list[dict[str, float]] = []
        self._relayed_images: set[str] = set()
        self._old_images: set[str] | None = None  # Those of earlier attempts, once it has started.
        self._logged_times: set[float] = set()  # A message is known by when it was made.
        self._in_mlflow: dict[str, set[str]] = {}  # The names of the files in each folder.
        self._relayed_at = -math.inf
        self._is_failing = False
        self._board = None
        if tensorboard and job.kind in TRAINED:
            from infra.tracking.tensorboard import Board

            self._board = Board(Path(tensorboard, f"{job.kind}-{job.key}"))

    def start(self) -> None:
        """Note that the job is about to run. The previews that it has by now are not announced."""
        self._old_images = set(self._image_names())

    def poll(self, progress: Progress) -> None:
        """Pass on what the job has written since the last call.

        Trouble with the storage or Prefect must not stop a job. What is missed is sent later.
        """
        try:
            self._poll(progress)
            self._is_failing = False
        except Exception as error:
            if not self._is_failing:
                warn(f"Progress cannot be shown for now; the job goes on. {error}")
            self._is_failing = True

    def finish(self, output: Manifest) -> None:
        """Pass on the whole curves, the metrics and the sheets of the finished output."""
        self._relay(json.loads(output.files[CURVES].read()) if CURVES in output.files else [])
        self._tracking.send(output.uri, lambda run: run.metrics(output.kind, output.metrics))
        sheets = {name: file for name, file in output.files.items() if name.endswith(".png")}
        for name, file in sheets.items():
            self._send_file(output.kind, name, file.read)
        if self._wandb:
            images = {name.removesuffix(".png"): file.read() for name, file in sheets.items()}
            self._wandb.results(output.kind, output.metrics, images)

    def close(self) -> None:
        if self._board:
            self._board.close()

    def _poll(self, progress: Progress) -> None:
        heartbeat = json.loads(storage.read_if_there(self._job.url(HEARTBEAT)) or "{}")
        self._log_messages(heartbeat.get("messages", []))
        if time.monotonic() > self._relayed_at + _SECONDS_BETWEEN_RELAYS:
            self._relay(json.loads(storage.read_if_there(self._job.url(CURVES)) or "[]"))
            self._relayed_at = time.monotonic()
        if heartbeat.get("total"):
            progress(heartbeat["done"], heartbeat["total"], _latest_figures(self._curves))

    def _log_messages(self, messages: list[list[Any]]) -> None:
        """Copy the job's new lines of log to the Prefect run's page.

        The terminal has them from the job itself, and a rented slice's come with its hosts' logs.
        """
        compute = self._job.compute
        if compute.target == "tpu" and compute.tpu.rent:
            return
        for created, level, text in messages:
            if created not in self._logged_times:
                log(text, level)
        self._logged_times = {created for created, *_ in messages}

    def _relay(self, curves: list[dict[str, float]]) -> None:
        if curves and curves != self._curves:
            self._relay_curves(curves)
        new = [name for name in self._image_names() if name not in self._relayed_images]
        for name in new:
            is_news = self._old_images is not None and name not in self._old_images
            self._relay_image(name, announce=is_news and name == new[-1])
            self._relayed_images.add(name)

    def _image_names(self) -> list[str]:
        return [name for name in storage.list_names(self._job.url(IMAGES)) if name.endswith(".png")]

    def _relay_curves(self, curves: list[dict[str, float]]) -> None:
        self._curves = curves
        prefix = f"train_{self._job.kind}"
        self._tracking.send(self._job.url(CURVES), lambda run: run.curves(prefix, curves))
        if self._board:
            self._board.curves(curves)
        if self._wandb:
            self._wandb.curves(prefix, curves)

    def _relay_image(self, name: str, announce: bool) -> None:
        kind = self._job.kind
        step = int(Path(name).stem.removeprefix("step-"))
        url = self._job.url(IMAGES, name)
        self._send_file(f"{kind}/previews", name, partial(storage.read_if_there, url))
        is_wanted = announce or self._board or self._wandb
        png = storage.read_if_there(url) if is_wanted else None
        if not png:  # `gc` may take a finished job's folder at any time.
            return
        if announce:
            publish_image(f"{kind}-preview", png, f"The latest preview, at step {step:,}", url)
            say(f"Preview at step {step:,}: {url}")
        if self._board:
            self._board.image("preview", png, step)
        if self._wandb:
            self._wandb.preview(kind, png, step)

    def _send_file(self, folder: str, name: str, read: Callable[[], bytes | None]) -> None:
        """Send a file to MLflow, unless it is there. It is read only when it can be sent."""

        def write(run: Run) -> None:
            if folder not in self._in_mlflow:
                self._in_mlflow[folder] = run.file_names(folder)
            if name not in self._in_mlflow[folder] and (content := read()):
                run.file(folder, name, content)

        self._tracking.send((folder, name), write)


def _latest_figures(curves: list[dict[str, float]]) -> str:
    """Format the latest losses. The held-out one is measured less often, so it may be older."""
    if not curves:
        return ""
    last_held_out = next((point for point in reversed(curves) if "held_out_loss" in point), {})
    latest = last_held_out | curves[-1]
    if "loss" in latest:
        latest["training_loss"] = latest["loss"]
    return format_metrics(latest, "training_loss", "held_out_loss", "mfu")
