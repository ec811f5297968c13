"""Jobs on a Cloud TPU slice: one that is rented and kept between them, or the user's own."""

import contextlib
import logging
import shlex
import time
import uuid
from collections.abc import Callable

from infra import storage
from infra.compute import ComputeConfig
from infra.errors import InterruptedRunError
from infra.manifest import Manifest
from infra.tpu.environment import timing
from infra.tpu.mailbox import Order
from infra.tpu.refusals import NoCapacityError, UnavailableError
from infra.tpu.rental import Rental
from tasks.jobs import endings
from tasks.jobs.job import Job
from tasks.jobs.journal import STOP
from tasks.jobs.targets import Client, Target
from tasks.reporting import say
from tasks.tpu.logs import HostLogs
from tasks.tpu.watch import LostError, Watch


class RentedSlice(Target):
    def __init__(self, compute: ComputeConfig, client: Client) -> None:
        super().__init__(compute, client)
        self._held: tuple[Rental, HostLogs] | None = None
        self._seconds = 0.0
        self._at_work = False

    def run(self, job: Job, poll: Callable[[], None]) -> str:
        most = self.compute.max_restarts
        for restart in range(most + 1):
            try:
                self._attempt(job, poll)
                return ""
            except (LostError, NoCapacityError) as error:
                why, self._at_work = str(error), False
            except UnavailableError as error:
                raise InterruptedRunError(f"Google Cloud does not answer: {error}") from None
            if not self._release():
                return f"{why} No other can be asked for until it is deleted."
            if self._seconds_left() <= timing().grace + timing().beat:
                return f"It used up compute.tpu.max_hours={self.compute.tpu.max_hours:g}."
            if restart < most:
                say(f"{why} Asking for another ({restart + 1} of {most}).", logging.WARNING)
                time.sleep(timing().beat)
        return f"{why} That was the last of compute.max_restarts={most}."

    def close(self) -> None:
        self._release()

    def _attempt(self, job: Job, poll: Callable[[], None]) -> None:
        is_new, order = False, None
        if self._held is None:
            rental = Rental(self.compute.tpu, self.client.root, self.client.name)
            is_new = not rental.adopt()
            self._held = rental, HostLogs(self.client.tracking, rental.id.hex)
            if not is_new:
                say(f"Going on with the slice {rental.slice_id}, which an earlier run left.")
                order = _still_running(rental, job)
        rental, logs = self._held
        if order is None:
            endings.clear(job)
            order = Order(uuid.uuid4().hex, job.write(), job.output, rental.fingerprint)
            rental.mailbox.give(order)
        if is_new:
            rental.request(self._seconds_left())
        self._at_work = True
        Watch(rental, logs).follow(job, order, poll)
        self._at_work = False

    def _seconds_left(self) -> float:
        return 3600 * self.compute.tpu.max_hours - self._seconds

    def _release(self) -> bool:
        """Give back the slice if there is one, and say whether it is gone."""
        if self._held is None:
            return True
        (rental, logs), self._held = self._held, None
        gone = rental.release(patient=self._at_work)
        self._seconds += rental.seconds
        chip_hours = rental.seconds / 3600 * self.compute.tpu.num_chips
        if not gone:
            say(rental.undeleted(), logging.WARNING)
        elif chip_hours:
            say(f"The slice {rental.slice_id} is deleted, after {chip_hours:.3g} chip-hours.")
        with contextlib.suppress(Exception):  # Bookkeeping must not hide why the run ended.
            logs.add(rental.mailbox.reports())
            rental.mailbox.close(chip_hours)
        logs.send()
        self.client.tracking.send(rental.id, lambda run: run.add("tpu", "chip_hours", chip_hours))
        return gone


def _still_running(rental: Rental, job: Job) -> Order | None:
    order = rental.mailbox.order()
    if order is None or order.output != job.output:
        return None
    ended = any(r.order == order.id and r.status is not None for r in rental.mailbox.reports())
    return None if ended else order


class OwnSlice(Target):
    """The user starts each job on the hosts, and again if they are lost."""

    def run(self, job: Job, poll: Callable[[], None]) -> str:
        endings.clear(job)
        url = shlex.quote(job.write())
        say(f"Run this on every host of the slice:\n  python -m tasks.jobs {url}")
        try:
            while not Manifest.find(job.output):
                endings.raise_if_final(endings.read(job))
                poll()
                time.sleep(timing().beat)
        finally:
            storage.write_bytes(job.url(STOP), b"")
        return ""


def create(compute: ComputeConfig, client: Client) -> Target:
    return (RentedSlice if compute.tpu.rent else OwnSlice)(compute, client)
