"""Following one attempt at a job on a slice, until it is done, lost, or beyond hope."""

import time
from collections.abc import Callable, Sequence

from infra import storage
from infra.errors import InterruptedRunError, UserError
from infra.storage.manifest import Manifest
from infra.tpu.api import DEAD, Slice, patiently
from infra.tpu.control_files import Order, Report
from infra.tpu.environment import timing
from infra.tpu.refusals import NoCapacityError, UnavailableError, explain_failure
from infra.tpu.rental import Rental
from infra.tpu.timeouts import Silence
from tasks.jobs import exit_status
from tasks.jobs.exit_status import ExitStatus
from tasks.jobs.job import Job
from tasks.jobs.status import HEARTBEAT
from tasks.jobs.targets.tpu.logs import HostLogs
from tasks.reporting import say

_NEWS = {
    "WAITING_FOR_RESOURCES": "is waiting for capacity, which costs nothing",
    "PROVISIONING": "is being made",
    "ACTIVE": "is up",
}


class LostError(Exception):
    """The slice is of no more use, and another could go on from the last checkpoint."""


class SetupError(LostError):
    """A host could not be made ready. The fault may lie with that host or with the packages."""


class DeletedError(LostError):
    """Somebody else deleted the slice, and would not want another in its place."""


class Watch:
    def __init__(
        self, rental: Rental, logs: HostLogs, job: Job, order: Order, wait_until: float
    ) -> None:
        """`wait_until` is when to give up on a slice that is not active, by `time.monotonic`."""
        self._rental = rental
        self._logs = logs
        self._job = job
        self._order = order
        self._wait_until = wait_until
        self._silence = Silence()
        self._state = "ACTIVE" if rental.was_active else ""
        self._is_ordered = rental.control.order() == order

    def follow(self, poll: Callable[[], None]) -> None:
        """Order the job once every host is ready, and return once its output is there."""
        while True:
            poll()
            if patiently(self._is_done):
                return
            time.sleep(timing().beat)

    def _is_done(self) -> bool:
        job = self._job
        control = self._rental.control
        try:
            found, reports = self._rental.look()
            # After the reports, so that it is there if they say that the job has ended well.
            is_done = Manifest.find(job.output) is not None
            reaped = control.stop_reason() == "reaped"
            heartbeat = storage.read_if_there(job.url(HEARTBEAT))
            ended = [r for r in reports if r.order == self._order.id and r.status is not None]
            accounts = exit_status.read(job) if ended else []
            if not self._is_ordered and _is_ready(found, reports):
                control.give(self._order)
                self._is_ordered = True
        except UserError:
            raise
        except Exception as error:  # A laptop's network comes and goes; the slice need not.
            raise UnavailableError(str(error)) from error
        self._logs.add(reports)
        if is_done:
            return True
        if reaped:
            raise InterruptedRunError("The slice was deleted with `tessera tpu reap`.")
        exit_status.raise_if_final([each for each in accounts if each.outcome == "refused"])
        # The slice's state comes first, because a preemption can make a host fail in any way.
        found = self._check_slice(found, reports)
        if self._state == "ACTIVE":
            self._check_hosts(reports, heartbeat)
        if ended:
            self._check_exit_status(found, reports, ended[0], accounts)
        return False

    def _check_slice(self, found: Slice | None, reports: Sequence[Report]) -> Slice:
        tpu = self._job.compute.tpu
        if found and found.error:
            error = explain_failure(*found.error, str(tpu.project))
            if self._rental.was_active and not isinstance(error, UserError):
                raise LostError(f"The slice failed: {found.error[1]}")
            raise error
        if found and found.preempted and self._rental.was_active:
            raise LostError("The slice was preempted.")
        if not (found and found.preempted):
            _raise_if_a_host_left(reports)
        if found and found.suspended_by == "USER":
            raise DeletedError("The slice was deleted from outside this run.")
        if found is None or (self._rental.was_active and found.state in DEAD):
            raise LostError("The slice is gone.")
        if found.state != self._state and found.state in _NEWS:
            say(f"The {tpu.type} slice {found.id} {_NEWS[found.state]}.")
        self._state = found.state
        if not self._rental.was_active:
            self._check_wait(found.state)
        return found

    def _check_wait(self, state: str) -> None:
        """A slice that cannot be made is SUSPENDING for minutes, and only FAILED says why."""
        is_stuck = self._silence.seconds("state", state) > timing().patience
        if state == "SUSPENDED" or (state in DEAD and is_stuck):
            raise NoCapacityError("Google took it back while it was being made.")
        if time.monotonic() > self._wait_until:
            raise NoCapacityError(f"It was still {state}.")

    def _check_hosts(self, reports: Sequence[Report], heartbeat: bytes | None) -> None:
        for host, report in _by_host(reports).items():
            if self._silence.seconds(host, report and report.time) > timing().silence:
                raise LostError(f"Host {host} has been silent for {timing().silence:g} seconds.")
        if self._is_ordered:
            if self._silence.seconds("job", heartbeat) > timing().stall:
                raise LostError(f"The job has had no heartbeat for {timing().stall:g} seconds.")
        elif self._silence.seconds("setup", None) > timing().setup:
            for report in reports:
                if report.phase == "setup":
                    how = f"was not set up within {timing().setup:g} seconds"
                    raise SetupError(f"Host {report.host} {how}. {_log_of(report)}")

    def _check_exit_status(
        self, found: Slice, reports: Sequence[Report], ended: Report, accounts: list[ExitStatus]
    ) -> None:
        """Raise for a job that has ended without its output, or return to look again."""
        did_not_start = not accounts and ended.status == 1  # Python's status for an exception.
        if not did_not_start and all(each.outcome != "failed" for each in accounts):
            how = f"The job's process on host {ended.host} ended with status {ended.status}."
            raise LostError(exit_status.diagnosis(accounts) or how)
        # It looks like a bug of ours. But the API shows a preemption later than the hosts feel it.
        if (state := self._rental.node_state(found)) != "READY":
            raise LostError(f"The slice's VMs are {state}.")
        if self._silence.seconds("crash", None) < timing().settle:
            return
        for report in reports:
            is_silent = self._silence.seconds(report.host, report.time) >= timing().settle
            if is_silent and report.phase == "running":
                raise LostError(f"Host {report.host} fell silent, and the job failed without it.")
        exit_status.raise_if_final(accounts)
        raise RuntimeError(f"The job could not start. {_log_of(ended)}")


def _by_host(reports: Sequence[Report]) -> dict[int, Report | None]:
    """Every host of the slice, with None for those that have not reported."""
    known = {report.host: report for report in reports}
    num_hosts = max([1, *(report.num_hosts for report in reports)])
    return {host: known.get(host) for host in range(num_hosts)}


def _is_ready(found: Slice | None, reports: Sequence[Report]) -> bool:
    """Hosts boot one by one, even hours apart, and an early one must not start the job alone."""
    phases = {report and report.phase for report in _by_host(reports).values()}
    return found is not None and found.state == "ACTIVE" and phases <= {"idle", "running"}


def _raise_if_a_host_left(reports: Sequence[Report]) -> None:
    """Such a host is deleting the slice, and its log says why."""
    for report in reports:
        if report.phase == "broken":
            raise SetupError(f"Host {report.host} could not be set up. {_log_of(report)}")
    for report in reports:
        if report.phase in ("left", "killed"):
            raise LostError(f"Host {report.host} has left: {report.tail(1)}")


def _log_of(report: Report) -> str:
    return f"The log of host {report.host} ends:\n{report.tail()}"
