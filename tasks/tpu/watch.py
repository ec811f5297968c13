"""Following one attempt at a job on a slice, until it is done, lost, or beyond hope."""

import time
from collections.abc import Callable, Sequence

from infra import storage
from infra.errors import InterruptedRunError, UserError
from infra.manifest import Manifest
from infra.tpu.api import DEAD, QUEUED, Slice, patiently
from infra.tpu.environment import timing
from infra.tpu.mailbox import Order, Report
from infra.tpu.refusals import UnavailableError, explain
from infra.tpu.rental import Rental
from infra.tpu.silence import Silence
from tasks.jobs import endings
from tasks.jobs.job import Job
from tasks.jobs.journal import HEARTBEAT
from tasks.reporting import say
from tasks.tpu.logs import HostLogs

_NEWS = {
    "WAITING_FOR_RESOURCES": "is waiting for capacity, which costs nothing",
    "PROVISIONING": "is being made",
    "ACTIVE": "is up",
}


class LostError(Exception):
    """The slice is of no more use, and another could go on from the last checkpoint."""


class Watch:
    def __init__(self, rental: Rental, logs: HostLogs) -> None:
        self._rental, self._logs = rental, logs
        self._silence = Silence()
        self._state = ""

    def follow(self, job: Job, order: Order, poll: Callable[[], None]) -> None:
        """Return once the job's output is there."""
        while True:
            poll()
            if patiently(lambda: self._is_done(job, order)):
                return
            time.sleep(timing().beat)

    def _is_done(self, job: Job, order: Order) -> bool:
        try:
            found, reports = self._rental.look()
            # After the reports, so that it is there if they say that the job has ended well.
            is_done = Manifest.find(job.output) is not None
            reaped = self._rental.mailbox.stop_reason() == "reaped"
            beating = storage.read_if_there(job.url(HEARTBEAT))
            ended = [r for r in reports if r.order == order.id and r.status is not None]
            accounts = endings.read(job) if ended else []
        except UserError:
            raise
        except Exception as error:  # A laptop's network comes and goes; the slice need not.
            raise UnavailableError(str(error)) from error
        self._logs.add(reports)
        if is_done:
            return True
        if reaped:
            raise InterruptedRunError("The slice was deleted with `tessera tpu reap`.")
        if broken := [report for report in reports if report.phase == "broken"]:
            raise UserError(f"Host {broken[0].host} could not be set up. {_log_of(broken[0])}")
        endings.raise_if_final(accounts)
        self._check_slice(job, found)
        for report in ended:
            if not accounts and report.status == 1:  # Python's status for an exception.
                raise RuntimeError(f"The job could not start. {_log_of(report)}")
            how = f"The job's process on host {report.host} ended with status {report.status}."
            raise LostError(endings.diagnosis(accounts) or how)
        if self._state == "ACTIVE":
            self._check_hosts(reports, (order.id, beating))
        return False

    def _check_slice(self, job: Job, found: Slice | None) -> None:
        tpu = job.compute.tpu
        if found is None:
            raise LostError("The slice is gone.")
        if found.state != self._state and found.state in _NEWS:
            say(f"The {tpu.type} slice {found.id} {_NEWS[found.state]}.")
        self._state = found.state
        queued = found.state in QUEUED
        waited = self._silence.seconds("queue", queued) > 3600 * tpu.max_wait_hours
        if (queued and waited) or (found.error and found.error[0] == "DEADLINE_EXCEEDED"):
            raise InterruptedRunError(
                f"{tpu.zone} had no {tpu.type} to give in compute.tpu.max_wait_hours="
                f"{tpu.max_wait_hours:g}. Wait longer, or try another zone or capacity."
            )
        if found.error:
            if isinstance(error := explain(*found.error, str(tpu.project)), UserError):
                raise error
            raise LostError(f"The slice failed: {found.error[1]}")
        if found.state in DEAD:
            raise LostError("The slice was preempted." if found.preempted else "The slice is gone.")

    def _check_hosts(self, reports: Sequence[Report], heartbeat: object) -> None:
        by_host = {report.host: report for report in reports}
        for host in range(max((report.num_hosts for report in reports), default=1)):
            report = by_host.get(host)
            if report and report.phase in ("left", "killed"):
                raise LostError(f"Host {host} has left: {report.tail(1)}")
            if self._silence.seconds(host, report and report.time) > timing().silence:
                raise LostError(f"Host {host} has been silent for {timing().silence:g} seconds.")
        # Setting up may take as long as compiling, but not for ever.
        if self._silence.seconds("job", heartbeat) > timing().stall:
            raise LostError(f"The job has had no heartbeat for {timing().stall:g} seconds.")


def _log_of(report: Report) -> str:
    return f"The log of host {report.host} ends:\n{report.tail()}"
