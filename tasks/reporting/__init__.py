"""Telling people how a stage is going, on the terminal and on the Prefect run's page."""

import base64
import contextlib
import logging
import time
from collections.abc import Iterator
from typing import Any, cast
from uuid import UUID

from prefect import artifacts
from prefect.client.schemas.actions import ArtifactUpdate
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.context import FlowRunContext
from prefect.events import emit_event
from prefect.logging import get_run_logger

from infra.progress import Progress, TimeLeft, console, progress_bar, share_done
from tasks.reporting.metrics import format_metric, format_metrics
from tasks.reporting.states import in_form_terms

__all__ = ["format_metric", "format_metrics"]

PROMOTED = "tessera.model.promoted"
HELD_BACK = "tessera.model.held-back"
"""The names of Prefect events."""
_SECONDS_BETWEEN_UPDATES = 5
_SECONDS_BETWEEN_LOG_LINES = 60

_published: dict[tuple[UUID, str], UUID] = {}
"""Artifacts by their flow run and name, so that a newer one takes the older one's place."""


def say(message: str, level: int = logging.INFO) -> None:
    console.print(message, style="yellow" if level > logging.INFO else None)
    log(in_form_terms(message) if level > logging.INFO else message, level)


def log(message: str, level: int = logging.INFO) -> None:
    """On the Prefect run's page alone."""
    if FlowRunContext.get():
        get_run_logger().log(level, message)


@contextlib.contextmanager
def stage_progress(label: str) -> Iterator[Progress]:
    """A bar on the terminal, and a bar and lines of log on the Prefect run's page."""
    page = _ProgressOnPage(label)

    def report(done: int, total: int | None, note: str = "") -> None:
        bar(done, total, note)
        if total and FlowRunContext.get():
            page.update(done, total, note)

    try:
        with progress_bar(label) as bar:
            yield report
    except BaseException:
        with contextlib.suppress(Exception):  # Trouble with Prefect must not hide the cause.
            page.stop()
        raise
    page.finish()


class _ProgressOnPage:
    """Nothing appears until there is progress to show."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._time_left = TimeLeft()
        self._last: tuple[int, int] | None = None
        self._update_at = self._log_at = 0.0
        self._log_interval = _SECONDS_BETWEEN_UPDATES

    def update(self, done: int, total: int, note: str) -> None:
        self._last = (done, total)
        now = time.monotonic()
        words = [share_done(done, total), self._time_left(done, total)]
        if now < self._update_at:
            return
        self._update_at = now + _SECONDS_BETWEEN_UPDATES
        self._show(done, total, ", ".join(filter(None, words)))
        if now >= self._log_at:  # Often at first, so that a short stage has its estimate too.
            log(f"{self._label}: {', '.join(filter(None, [*words, note]))}")
            self._log_at = now + self._log_interval
            self._log_interval = min(2 * self._log_interval, _SECONDS_BETWEEN_LOG_LINES)

    def stop(self) -> None:
        if self._last:
            self._show(*self._last, f"stopped at {share_done(*self._last)}")

    def finish(self) -> None:
        if self._last:
            self._show(1, 1, "done")

    def _show(self, done: int, total: int, words: str) -> None:
        percent = min(100.0, 100 * done / total)
        description = f"{self._label}: {words}"
        _publish(artifacts.ProgressArtifact(progress=percent, description=description), self._label)


def publish_markdown(key: str, markdown: str) -> None:
    """`key` is lower-case letters, digits and dashes. A run has one artifact for each key."""
    _publish(artifacts.MarkdownArtifact(markdown=markdown, key=key), key)


def publish_link(key: str, url: str, text: str) -> None:
    link = artifacts.LinkArtifact(link=url, link_text=text, key=key, description=f"[{text}]({url})")
    _publish(link, key)


def publish_image(key: str, png: bytes, description: str) -> None:
    """The image travels inside the artifact, since a browser may not reach the storage."""
    url = "data:image/png;base64," + base64.b64encode(png).decode()
    _publish(artifacts.ImageArtifact(image_url=url, key=key, description=description), key)


def _publish(artifact: artifacts.Artifact, name: str) -> None:
    if not (context := FlowRunContext.get()) or not context.flow_run:
        return
    if (place := (context.flow_run.id, name)) in _published:
        update = ArtifactUpdate(data=artifact.format(), description=artifact.description)
        context.client.update_artifact(_published[place], update)
    else:
        _published[place] = cast(Any, artifact.create()).id


def clear_artifacts() -> None:
    """Remove what an earlier attempt at this flow run has left on its page."""
    if not (context := FlowRunContext.get()) or not context.flow_run:
        return
    own = FlowRunFilter(id=FlowRunFilterId(any_=[context.flow_run.id]))
    client: Any = context.client  # It is typed as if it might be asynchronous.
    for each in client.read_artifacts(flow_run_filter=own):
        client.delete_artifact(each.id)
    for place in [place for place in _published if place[0] == context.flow_run.id]:
        del _published[place]


def publish_decision(model: str, promoted: bool, reason: str) -> None:
    if FlowRunContext.get():
        resource = {"prefect.resource.id": f"tessera.model.{model}", "prefect.resource.name": model}
        emit_event(PROMOTED if promoted else HELD_BACK, resource, payload={"reason": reason})
