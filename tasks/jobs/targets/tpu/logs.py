"""The hosts' logs, put together from their reports and passed on to Prefect and MLflow."""

import functools
import time
from collections.abc import Sequence

from infra.tpu.control_files import Report
from infra.tpu.environment import timing
from infra.tracking import Run
from infra.tracking.outbox import Outbox
from tasks.reporting import log, say

_MOST_BYTES = 4 * 2**20  # Of each host's log, from its end.
_BEATS_BETWEEN_UPLOADS = 6


class HostLogs:
    def __init__(self, tracking: Outbox, rental: str) -> None:
        self._tracking = tracking
        self._rental = rental
        self._logs: dict[int, bytes] = {}
        self._bytes_read: dict[int, int] = {}
        self._unsent: set[int] = set()
        self._sent_at = time.monotonic()

    def add(self, reports: Sequence[Report]) -> None:
        """Add what is new in each report, which holds only the end of its host's log."""
        for report in reports:
            host = report.host
            overlap = self._bytes_read.get(host, 0) - report.offset
            whole_lines = report.log[: report.log.rfind(b"\n") + 1]
            new = whole_lines[max(0, overlap) :]
            if not new:
                continue
            if overlap < 0:
                new = f"({-overlap} bytes went by too fast.)\n".encode() + new
            self._bytes_read[host] = report.offset + len(whole_lines)
            self._logs[host] = (self._logs.get(host, b"") + new)[-_MOST_BYTES:]
            self._unsent.add(host)
            # The others mostly repeat the first, which is enough for the terminal.
            tell = say if host == 0 else log
            tell(f"Host {host}: {new.decode(errors='replace').rstrip()}")
        if time.monotonic() > self._sent_at + _BEATS_BETWEEN_UPLOADS * timing().beat:
            self.send()

    def send(self) -> None:
        """Upload to MLflow the logs that have grown."""
        self._sent_at = time.monotonic()
        while self._unsent:
            host = self._unsent.pop()
            name = f"{self._rental[:8]}-{host}.log"
            write = functools.partial(Run.file, folder="hosts", name=name, content=self._logs[host])
            self._tracking.send(name, write)
