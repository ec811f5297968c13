"""Progress on stderr: a bar with the time remaining on a terminal, occasional lines elsewhere."""

import contextlib
import math
import re
import time
from collections.abc import Iterator
from typing import Any, Protocol

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn
from rich.progress import Progress as RichProgress
from rich.text import Text

_SECONDS_BETWEEN_LINES = 15
_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def without_control_codes(text: str) -> str:
    """Blank the codes that steer a terminal, which a file's name or a caption can hold."""
    return _CONTROL_CODES.sub(" ", text)


class _PlainConsole(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(without_control_codes(text), **options)


console = _PlainConsole(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)


class Progress(Protocol):
    """A callback that is told how much is done. `total` is None while it is not known."""

    def __call__(self, done: int, total: int | None, note: str = "") -> None: ...


def no_progress(done: int, total: int | None, note: str = "") -> None:
    """Ignore the report. This is the default for work that nobody watches."""


def clock(seconds: float) -> str:
    """Format a duration as H:MM:SS."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def share_done(done: int, total: int | None) -> str:
    """Format progress as "30 of 120 (25%)", or as "30" if the total is not known."""
    return f"{done:,} of {total:,} ({min(100, 100 * done // total)}%)" if total else f"{done:,}"


class TimeLeft:
    """Estimates the time left, as text such as "0:01:30 left".

    The rate is taken since the first report, because a resumed job does not start at zero.
    """

    def __init__(self) -> None:
        self._started = 0.0
        self._done_at_start = math.inf

    def __call__(self, done: int, total: int | None) -> str:
        now = time.monotonic()
        if done < self._done_at_start:  # This is the first report, or the work began again.
            self._started = now
            self._done_at_start = done
        if total is None or not self._done_at_start < done < total:
            return ""
        seconds_each = (now - self._started) / (done - self._done_at_start)
        return f"{clock((total - done) * seconds_each)} left"


def listed(*phrases: str) -> str:
    """Join the phrases that are not empty with commas."""
    return ", ".join(filter(None, phrases))


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Progress]:
    """Yield a callback that shows progress under `label` until the block ends."""
    time_left = TimeLeft()
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    last_line = time.monotonic()
    with RichProgress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not console.is_terminal,
    ) as bar:
        row = bar.add_task(label, total=None, note="")

        def report(done: int, total: int | None, note: str = "") -> None:
            nonlocal last_line
            note = listed(time_left(done, total), without_control_codes(note))
            bar.update(row, completed=done, total=total, note=note)
            if not console.is_terminal and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                console.print(f"{label}: {listed(share_done(done, total), note)}")

        yield report
