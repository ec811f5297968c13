"""Telling people how a stage is going, on the terminal and on the Prefect run's page."""

import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from uuid import UUID

from prefect import artifacts
from prefect.client.schemas.actions import ArtifactUpdate
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.context import FlowRunContext
from prefect.events import emit_event
from prefect.logging import get_run_logger

from infra.progress import Progress, TimeLeft, console, listed, progress_bar, share_done
from tasks.metrics import format_metric, format_metrics
from tasks.reporting.inlining import cut_to_fit, data_url
from tasks.reporting.markdown import code
from tasks.reporting.states import in_form_terms

__all__ = ["format_metric", "format_metrics"]

PROMOTED = "tessera.model.promoted"
HELD_BACK = "tessera.model.held-back"
"""The names of Prefect events."""
_SECONDS_BETWEEN_UPDATES = 5
_SECONDS_BETWEEN_LOG_LINES = 60

_published: defaultdict[UUID, dict[str, UUID]] = defaultdict(dict)
"""Artifacts by their flow run and name, so that a newer one takes the older one's place."""
_warned: set[UUID | None] = set()
"""The flow runs in which publishing has failed."""


def flow_run_id() -> UUID | None:
    """Return the ID of the Prefect flow run that this code is part of, if there is one."""
    context = FlowRunContext.get()
    return context.flow_run.id if context and context.flow_run else None


def flow_client() -> Any:
    """Return the running flow's client. It is synchronous, though Prefect types it as either."""
    context: Any = FlowRunContext.get()
    return context.client


def say(message: str, level: int = logging.INFO) -> None:
    """Print a message on the terminal, and log it on the Prefect run's page."""
    console.print(message, style="yellow" if level > logging.INFO else None)
    log(in_form_terms(message) if level > logging.INFO else message, level)


def warn(message: str) -> None:
    say(message, logging.WARNING)


def log(message: str, level: int = logging.INFO) -> None:
    """Log a message on the Prefect run's page alone."""
    if FlowRunContext.get():
        get_run_logger().log(level, message)


@contextlib.contextmanager
def stage_progress(label: str) -> Iterator[Progress]:
    """Yield a callback that shows progress on the terminal and on the Prefect run's page."""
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
    """A bar and lines of log on the run's page, which appear once there is progress to show."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._time_left = TimeLeft()
        self._last: tuple[int, int] | None = None
        self._update_at = 0.0
        self._log_at = 0.0
        self._log_interval = _SECONDS_BETWEEN_UPDATES

    def update(self, done: int, total: int, note: str) -> None:
        self._last = (done, total)
        now = time.monotonic()
        phrases = [share_done(done, total), self._time_left(done, total)]
        if now < self._update_at:
            return
        self._update_at = now + _SECONDS_BETWEEN_UPDATES
        self._show(done, total, *phrases)
        if now >= self._log_at:  # Often at first, so that a short stage has its estimate too.
            log(f"{self._label}: {listed(*phrases, note)}")
            self._log_at = now + self._log_interval
            self._log_interval = min(2 * self._log_interval, _SECONDS_BETWEEN_LOG_LINES)

    def stop(self) -> None:
        if self._last:
            self._show(*self._last, share_done(*self._last), "stopped")

    def finish(self) -> None:
        if self._last:
            self._show(1, 1, "done")

    def _show(self, done: int, total: int, *phrases: str) -> None:
        percent = min(100.0, 100 * done / total)
        # A paragraph for each, since the card is narrow and cuts a long line off.
        description = "\n\n".join(filter(None, [self._label, *phrases]))
        _publish(artifacts.ProgressArtifact(progress=percent, description=description), self._label)


def publish_markdown(key: str, markdown: str) -> None:
    """Put text on the run's page, in place of any earlier text with the same `key`.

    A key has lower-case letters, digits and dashes.
    """
    _publish(artifacts.MarkdownArtifact(markdown=cut_to_fit(markdown), key=key), key)


def publish_link(key: str, url: str, text: str) -> None:
    link = artifacts.LinkArtifact(link=url, link_text=text, key=key, description=f"[{text}]({url})")
    _publish(link, key)


def publish_image(key: str, png: bytes, description: str, url: str | None = None) -> None:
    """Put an image on the run's page, with the `url` at which it is stored at full size.

    It is inlined, since a browser may not reach the storage.
    """
    if not flow_run_id():
        return
    if url:
        description += f". The whole sheet is at {code(url)}"
    with _never_failing():
        image = artifacts.ImageArtifact(image_url=data_url(png), key=key, description=description)
        _publish(image, key)


def _publish(artifact: Any, name: str) -> None:
    run_id = flow_run_id()
    if run_id is None:
        return
    with _never_failing():
        if earlier := _published[run_id].get(name):
            update = ArtifactUpdate(data=artifact.format(), description=artifact.description)
            flow_client().update_artifact(earlier, update)
        else:
            _published[run_id][name] = artifact.create().id


@contextlib.contextmanager
def _never_failing() -> Iterator[None]:
    """Warn once in a run that its page cannot be changed. The run's results do not depend on it."""
    try:
        yield
    except Exception as error:  # The server's, the network's and Pillow's.
        if (run_id := flow_run_id()) not in _warned:
            _warned.add(run_id)
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            warn(f"The run's page in Prefect will lack some reports ({cause}). The run goes on.")


def clear_artifacts() -> None:
    """Remove what an earlier attempt at this flow run has left on its page."""
    if run_id := flow_run_id():
        _published.pop(run_id, None)
        own = FlowRunFilter(id=FlowRunFilterId(any_=[run_id]))
        with _never_failing():
            for each in flow_client().read_artifacts(flow_run_filter=own):
                flow_client().delete_artifact(each.id)


def publish_decision(model: str, promoted: bool, reason: str) -> None:
    """Emit the event that a version was promoted or held back, for notifications."""
    if FlowRunContext.get():
        resource = {"prefect.resource.id": f"tessera.model.{model}", "prefect.resource.name": model}
        emit_event(PROMOTED if promoted else HELD_BACK, resource, payload={"reason": reason})
