"""Running a stage as a Prefect task, and announcing its result."""

import functools
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.context import TaskRunContext
from prefect.states import Completed, State

from infra.progress import clock
from infra.storage.manifest import Manifest
from tasks.metrics import works_on_pixels
from tasks.reporting import format_metrics, log, say
from tasks.reporting.states import EXPLAINED, STOPS, state_for


@dataclass(frozen=True)
class StageResult:
    """What a stage returns: whether it ran, where its output is, and that output's metrics."""

    status: Literal["ran", "cached"]
    uri: str
    seconds: float
    metrics: dict[str, float]


def status_in_words(stage: str, status: str, metrics: Mapping[str, float]) -> str:
    """Return the status to show for a stage.

    The VAE's stage also runs when there is none to train, only to assess the autoencoder. It is
    then shown as "skipped" or "reused".
    """
    if stage != "train_vae" or "steps" in metrics:
        return status
    return "skipped" if works_on_pixels(metrics) else "reused"


class _StageTask(Task[..., Any]):
    """A task that shows Prefect a state for its end, and gives the flow its result or error."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        result = super().__call__(*arguments, **options)
        if not isinstance(result, State):
            return result
        # Prefect would raise it inside its event loop, which Ctrl-C's exception brings down.
        outcome = result.result(raise_on_failure=False)
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome


def stage_task(function: Callable[..., Any]) -> Task[..., Any]:
    """Make a function a stage's Prefect task.

    Prefect's cache is off. Manifests are the cache, and Prefect's would hash every input and know
    less.
    """
    name = function.__name__

    @functools.wraps(function)
    def run(*arguments: Any, **options: Any) -> Any:
        if not TaskRunContext.get():
            return function(*arguments, **options)
        try:
            result = function(*arguments, **options)
        except (*EXPLAINED, *STOPS) as error:
            return state_for(error)
        if isinstance(result, StageResult):
            status = status_in_words(name, result.status, result.metrics)
            if status != "ran":
                return Completed(name=status.capitalize(), data=result)
        return result

    _task_names.add(name)
    return _StageTask(run, task_run_name=name, cache_policy=NO_CACHE, persist_result=False)


def _is_news(record: logging.LogRecord) -> bool:
    """Filter out Prefect's lines that repeat a stage's own result, or the flow's error."""
    repeats = ("Finished in state", "Task run failed with state")
    is_ours = getattr(record, "task_name", None) in _task_names
    return not (is_ours and str(record.msg).startswith(repeats))


_task_names: set[str] = set()
logging.getLogger("prefect.task_runs").addFilter(_is_news)


class Stopwatch:
    """Times a stage, and announces its start and its result."""

    def __init__(self, stage: str) -> None:
        self._stage = stage
        self._started = time.monotonic()
        log(f"Starting {stage}.")

    def result(self, output: Manifest, ran: bool, *headline: str) -> StageResult:
        """Announce the stage's end with the metrics named in `headline`, and return its result."""
        seconds = round(time.monotonic() - self._started, 2)
        result = StageResult("ran" if ran else "cached", output.uri, seconds, output.metrics)
        how = status_in_words(self._stage, result.status, result.metrics)
        if how == "ran":
            how = f"ran in {clock(seconds)}"
        say(f"{self._stage:<12}{how:<16}{format_metrics(output.metrics, *headline)}".rstrip())
        return result
