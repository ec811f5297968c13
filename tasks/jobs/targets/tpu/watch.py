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
from infra.tpu.timeouts import ChangeTimer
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
    """Looks at the slice, its hosts and the job at every beat, and raises for what is wrong."""

    def __init__(
        self, rental: Rental, logs: HostLogs, job: Job, order: Order, wait_until: float
    ) -> None:
        """`wait_until` is when to give up on a slice that is not active, by `time.monotonic`."""
        self._rental = rental
        self._logs = logs
        self._job = job
        self._order = order
        self._wait_until = wait_until
        self._timer = ChangeTimer()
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
        """Take one look, and tell whether the job's output is there."""
        job = self._job
        control = self._rental.control
        try:
            found, reports = self._rental.look()
            # After the reports, so that it is there if they say that the job has ended well.
            is_done = Manifest.find(job.output) is not None
            reaped = control.stop_reason() == "reaped"
            heartbeat = storage.read_if_there(job.url(HEARTBEAT))
            ended = [report for report in reports if report.has_ended(self._order)]
            statuses = exit_status.read(job) if ended else []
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
        exit_status.raise_if_final([each for each in statuses if each.outcome == "refused"])
        # The slice's state comes first, because a preemption can make a host fail in any way.
        found = self._check_slice(found, reports)
        if self._state == "ACTIVE":
            self._check_hosts(reports, heartbeat)
        if ended:
            self._check_exit_status(found, reports, ended[0], statuses)
        return False

    def _check_slice(self, found: Slice | None, reports: Sequence[Report]) -> Slice:
        """Raise if the API shows that the slice is of no more use, and else announce its state."""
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
        """Raise if a slice that is not yet active will not come up, or has taken too long.

        One that cannot be made is SUSPENDING for minutes, and only FAILED says why.
        """
        is_stuck = self._timer.seconds_unchanged("state", state) > timing().patience
        if state == "SUSPENDED" or (state in DEAD and is_stuck):
            raise NoCapacityError("Google took it back while it was being made.")
        if time.monotonic() > self._wait_until:
            raise NoCapacityError(f"It was still {state}.")

    def _check_hosts(self, reports: Sequence[Report], heartbeat: bytes | None) -> None:
        """Raise if a host or the job has gone silent, or if a host's setup takes too long."""
        limit = timing().silence
        for host, report in _by_host(reports).items():
            if self._timer.seconds_unchanged(host, report and report.time) > limit:
                raise LostError(f"Host {host} has been silent for {limit:g} seconds.")
        if self._is_ordered:
            if self._timer.seconds_unchanged("job", heartbeat) > timing().stall:
                raise LostError(f"The job has had no heartbeat for {timing().stall:g} seconds.")
        elif self._timer.seconds_unchanged("setup") > timing().setup:
            for report in reports:
                if report.phase == "setup":
                    how = f"was not set up within {timing().setup:g} seconds"
                    raise SetupError(f"Host {report.host} {how}. {_log_of(report)}")

    def _check_exit_status(
        self, found: Slice, reports: Sequence[Report], ended: Report, statuses: list[ExitStatus]
    ) -> None:
        """Raise for a job that has ended without its output, or return to look again."""
        did_not_start = not statuses and ended.status == 1  # Python's status for an exception.
        if not did_not_start and all(each.outcome != "failed" for each in statuses):
            how = f"The job's process on host {ended.host} ended with status {ended.status}."
            raise LostError(exit_status.diagnosis(statuses) or how)
        # It looks like a bug of ours. But the API shows a preemption later than the hosts feel it.
        if (state := self._rental.node_state(found)) != "READY":
            raise LostError(f"The slice's VMs are {state}.")
        if self._timer.seconds_unchanged("crash") < timing().settle:
            return
        for report in reports:
            silent_for = self._timer.seconds_unchanged(report.host, report.time)
            if silent_for >= timing().settle and report.phase == "running":
                raise LostError(f"Host {report.host} fell silent, and the job failed without it.")
        exit_status.raise_if_final(statuses)
        raise RuntimeError(f"The job could not start. {_log_of(ended)}")


def _by_host(reports: Sequence[Report]) -> dict[int, Report | None]:
    """Return the report of every host of the slice, with None for those that have sent none."""
    known = {report.host: report for report in reports}
    num_hosts = max([1, *(report.num_hosts for report in reports)])
    return {host: known.get(host) for host in range(num_hosts)}


def _is_ready(found: Slice | None, reports: Sequence[Report]) -> bool:
    """Tell whether every host is set up.

    Hosts boot one by one, even hours apart, and an early one must not start the job alone.
    """
    phases = {report and report.phase for report in _by_host(reports).values()}
    return found is not None and found.state == "ACTIVE" and phases <= {"idle", "running"}


def _raise_if_a_host_left(reports: Sequence[Report]) -> None:
    """Raise if a host has given up. It is then deleting the slice, and its log says why."""
    for report in reports:
        if report.phase == "broken":
            raise SetupError(f"Host {report.host} could not be set up. {_log_of(report)}")
    for report in reports:
        if report.phase in ("left", "killed"):
            raise LostError(f"Host {report.host} has left: {report.tail(1)}")


def _log_of(report: Report) -> str:
    return f"The log of host {report.host} ends:\n{report.tail()}"
