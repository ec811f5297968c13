"""Jobs on a Cloud TPU slice: one that is rented and kept between them, or the user's own."""

import contextlib
import shlex
import time
import uuid
from collections.abc import Callable

import tenacity

from infra import storage
from infra.devices.compute import ComputeConfig
from infra.errors import InterruptedRunError, UserError
from infra.storage.manifest import Manifest
from infra.tpu.control_files import Order
from infra.tpu.environment import timing
from infra.tpu.refusals import NoCapacityError, UnavailableError
from infra.tpu.rental import Rental
from tasks.jobs import exit_status
from tasks.jobs.job import Job
from tasks.jobs.status import STOP
from tasks.jobs.targets import Client, Target
from tasks.jobs.targets.tpu.logs import HostLogs
from tasks.jobs.targets.tpu.watch import DeletedError, LostError, SetupError, Watch
from tasks.reporting import say, warn

# After a request has failed for lack of capacity, the pause doubles within these bounds.
_FEWEST_BEATS_TO_PAUSE = 3
_MOST_BEATS_TO_PAUSE = 60


class RentedSlice(Target):
    """Rents a slice for the first job, keeps it for the next, and replaces it if it is lost."""

    def __init__(self, compute: ComputeConfig, client: Client) -> None:
        super().__init__(compute, client)
        self._held: tuple[Rental, HostLogs] | None = None
        self._seconds_used = 0.0

    def run(self, job: Job, poll: Callable[[], None]) -> str:
        try:
            return self._run_with_restarts(job, poll)
        except BaseException as error:
            # This does not wait for `close`, since Prefect and MLflow may be slow to let the error
            # get there. After Ctrl-C, a pause or a shutdown, nobody is about to kill this process.
            has_time = isinstance(error, KeyboardInterrupt)
            self._release(timing().grace if has_time else timing().hurry)
            raise

    def close(self) -> None:
        self._release()

    def _run_with_restarts(self, job: Job, poll: Callable[[], None]) -> str:
        """Run the job, on a new slice after each loss. Return why it was given up, if it was."""
        max_restarts = self.compute.max_restarts
        lost = None
        for restart in range(max_restarts + 1):
            try:
                self._attempt_when_there_is_capacity(job, poll)
                return ""
            except LostError as error:
                is_last_chance = isinstance(lost, SetupError) or restart == max_restarts
                if isinstance(error, SetupError) and is_last_chance:
                    raise UserError(str(error)) from None
                lost = error
            except UnavailableError as error:
                raise InterruptedRunError(f"Google Cloud does not answer: {error}") from None
            gone = self._release()
            exit_status.clear(job)  # What the hosts of a lost slice said is not the cause.
            if not gone:
                return f"{lost} No other can be asked for until it is deleted."
            if self._seconds_left() <= timing().grace + timing().beat:
                return f"It used up compute.tpu.max_hours={self.compute.tpu.max_hours:g}."
            if isinstance(lost, DeletedError):
                return str(lost)
            if restart < max_restarts:
                warn(f"{lost} Asking for another ({restart + 1} of {max_restarts}).")
                time.sleep(timing().beat)
        return f"{lost} That was the last of compute.max_restarts={max_restarts}."

    def _attempt_when_there_is_capacity(self, job: Job, poll: Callable[[], None]) -> None:
        """Make one attempt, and ask for a slice again for as long as the zone has none to give.

        A slice that never comes up counts against max_wait_hours, not against max_restarts.
        """
        tpu = self.compute.tpu
        seconds = 3600 * tpu.max_wait_hours
        beat = timing().beat

        def give_back(state: tenacity.RetryCallState) -> None:
            assert state.outcome is not None
            why = state.outcome.exception()
            pause = state.upcoming_sleep
            warn(f"No slice came up: {why} Asking again in {pause:g} seconds.")
            self._release()

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(NoCapacityError),
            wait=tenacity.wait_exponential(
                _FEWEST_BEATS_TO_PAUSE * beat, _MOST_BEATS_TO_PAUSE * beat
            ),
            stop=tenacity.stop_before_delay(seconds),
            before_sleep=give_back,
            reraise=True,
        )
        try:
            retrying(self._attempt, job, poll, time.monotonic() + seconds)
        except NoCapacityError as error:
            advice = "Wait longer, or try another zone or capacity."
            if tpu.external_ips and "internal error" in str(error).lower():
                advice += " Too low a quota of IN_USE_ADDRESSES can also end in an internal error."
            raise InterruptedRunError(
                f"{tpu.zone} had no {tpu.type} to give in compute.tpu.max_wait_hours="
                f"{tpu.max_wait_hours:g}. The last request: {error} {advice}"
            ) from None

    def _attempt(self, job: Job, poll: Callable[[], None], wait_until: float) -> None:
        """Run the job on the slice in hand, or on one that a killed flow left, or on a new one."""
        is_new = False
        order = None
        if self._held is None:
            rental = Rental(self.compute.tpu, self.client.root, self.client.name)
            is_new = not rental.adopt()
            self._held = rental, HostLogs(self.client.tracking, rental.id.hex)
            if not is_new:
                say(f"Going on with the slice {rental.slice_id}, which an earlier run left.")
                order = _still_running(rental, job)
        rental, logs = self._held
        if order is None:
            exit_status.clear(job)
            order = Order(uuid.uuid4().hex, job.write(), job.output)
        if is_new:
            rental.request(self._seconds_left())
        Watch(rental, logs, job, order, wait_until).follow(poll)

    def _seconds_left(self) -> float:
        return 3600 * self.compute.tpu.max_hours - self._seconds_used

    def _release(self, grace_seconds: float = 0) -> bool:
        """Give back the slice if there is one, and say whether it is gone."""
        if self._held is None:
            return True
        rental, logs = self._held
        gone = rental.release(grace_seconds)
        self._held = None  # Only now, so that a release which a cancel cuts short is repeated.
        self._seconds_used += rental.seconds
        chip_hours = rental.seconds / 3600 * self.compute.tpu.num_chips
        if not gone:
            warn(rental.undeleted())
        elif chip_hours:
            say(f"The slice {rental.slice_id} is deleted, after {chip_hours:.3g} chip-hours.")
        with contextlib.suppress(Exception):  # Bookkeeping must not hide why the run ended.
            logs.add(rental.control.reports())
            rental.control.close(chip_hours)
        logs.send()
        self.client.tracking.send(rental.id, lambda run: run.add("tpu", "chip_hours", chip_hours))
        return gone


def _still_running(rental: Rental, job: Job) -> Order | None:
    """Return the slice's current order, if it is for this job and no host has ended it."""
    order = rental.control.order()
    if order is None or order.output != job.output:
        return None
    ended = any(report.has_ended(order) for report in rental.control.reports())
    return None if ended else order


class OwnSlice(Target):
    """A slice that the user has, and on whose hosts the user starts each job."""

    def run(self, job: Job, poll: Callable[[], None]) -> str:
        exit_status.clear(job)
        url = shlex.quote(job.write())
        say(f"Run this on every host of the slice:\n  python -m tasks.jobs {url}")
        told = ""
        try:
            while not Manifest.find(job.output):
                statuses = exit_status.read(job)
                exit_status.raise_if_final(statuses)
                why = exit_status.diagnosis(statuses)
                if why != told:
                    warn(f"{why}\nRun the command again to go on.")
                    told = why
                poll()
                time.sleep(timing().beat)
        finally:
            storage.write_bytes(job.url(STOP), b"")
        return ""


def create(compute: ComputeConfig, client: Client) -> Target:
    target = RentedSlice if compute.tpu.rent else OwnSlice
    return target(compute, client)
