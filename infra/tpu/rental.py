"""One slice, from asking for it or finding it to giving it back."""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Sequence

import tenacity

from infra.errors import InterruptedRunError, UserError
from infra.storage.manifest import digest
from infra.tpu import payload
from infra.tpu.api import DEAD, Slice, TpuApi, patiently, retrying
from infra.tpu.config import TpuConfig
from infra.tpu.control_files import ControlFiles, Report
from infra.tpu.environment import timing
from infra.tpu.request import build_request, rental_folder, slice_id_for

_BEATS_TO_NOTICE_A_FLOW = 3


class Rental:
    """A slice for one run. Nothing is rented until `request`, after which `release` is needed."""

    def __init__(self, config: TpuConfig, root: str, name: str) -> None:
        self._config = config
        self._root = root
        self._name = name
        self._api = TpuApi(str(config.project))
        self.slice_id = slice_id_for(root, name)
        self._resource = f"{config.parent}/queuedResources/{self.slice_id}"
        self._code = payload.archive()
        kind = [config.accelerator_type, config.runtime_version, config.capacity]
        self._fingerprint = digest([self._code.hex(), kind, config.service_account])
        self.id = uuid.uuid4()
        self.was_active = False
        self._was_seen = False
        self._active_since: float | None = None
        self._released = threading.Event()
        self._is_ours = False

    @property
    def control(self) -> ControlFiles:
        return ControlFiles(rental_folder(self._root, self.id.hex))

    @property
    def seconds(self) -> float:
        """How long the slice has been running, and so paid for."""
        return 0.0 if self._active_since is None else time.monotonic() - self._active_since

    def adopt(self) -> bool:
        """Take over the slice that a killed flow left, and return whether there was one to use.

        One that is of no use is deleted.
        """
        found = patiently(lambda: self._api.get(self._resource))
        if found is None:
            return False
        if found.rental and self._take_over(found, found.rental):
            return True
        if not self._api.delete(self._resource, found.rental):
            raise InterruptedRunError(self.undeleted())
        return False

    def request(self, max_seconds: float) -> None:
        """Upload the code and ask for a slice, which removes itself after `max_seconds`."""
        self.control.put_code(self._code, self._fingerprint)
        self._hold()  # First, since a request that times out may have been granted.
        request = build_request(self._config, self._root, self._name, self.id, max_seconds)
        patiently(lambda: self._api.create(request))

    def look(self) -> tuple[Slice | None, list[Report]]:
        """Return the slice, unless it is gone, and what its hosts last said."""
        found = self._api.get(self._resource, self.id.hex)
        self._was_seen = found is not None
        is_active = found is not None and found.state == "ACTIVE"
        self.was_active |= is_active
        reports = self.control.reports()
        if reports or is_active:
            booted = time.monotonic() - max((each.seconds for each in reports), default=0)
            self._active_since = min(booted, self._active_since or booted)
        return found, reports

    def node_state(self, found: Slice) -> str:
        """Return the state of the VMs, which can show a preemption before the slice's own does."""
        node = patiently(lambda: self._api.node(found))
        return node.state if node else "GONE"

    def release(self, grace_seconds: float = 0) -> bool:
        """Delete the slice, and say whether it is gone. A job first has that long to save.

        This process may be killed at any moment now. Either the stop marker, on which the hosts
        remove the slice themselves, or the request to delete it is enough. So the two go on
        separate threads, and a slow bucket cannot hold up the one nor a slow API the other.
        """
        if not self._is_ours:
            return True
        marking = _in_background(self._mark_released)
        try:
            if grace_seconds:
                _in_background(self._wait_for_job).join(grace_seconds)
        finally:
            self._released.set()
            gone = self._api.delete(self._resource, self.id.hex, self._was_seen)
        marking.join(timing().request)
        return gone

    def undeleted(self) -> str:
        """Return the message for a slice that could not be deleted."""
        return (
            f"The slice {self.slice_id} could not be deleted yet. It has been told to remove "
            f"itself. To make sure, run: tessera tpu reap --project {self._config.project}"
        )

    def _take_over(self, found: Slice, rental: str) -> bool:
        """Become the holder of another rental, if its flow is dead and its hosts have our code."""
        theirs = ControlFiles(rental_folder(self._root, rental))
        lease = theirs.lease()
        time.sleep(_BEATS_TO_NOTICE_A_FLOW * timing().beat)
        if theirs.lease() != lease:
            raise UserError(
                f"Another run of {self._name} is using the slice {self.slice_id}. Wait for it, "
                "cancel it, or give this run another --name."
            )
        is_usable = found.state not in DEAD and not theirs.stop_reason()
        if is_usable and theirs.fingerprint() == self._fingerprint:
            self.id = uuid.UUID(rental)
            self._was_seen = True
            self.was_active = found.state == "ACTIVE"
            self._hold()
            return True
        theirs.stop("released")
        return False

    def _hold(self) -> None:
        """Answer for the slice from now on, and keep renewing its lease."""
        self._is_ours = True
        _in_background(self._renew)

    def _renew(self) -> None:
        while not self._released.is_set():
            with contextlib.suppress(Exception):  # The next beat tries again.
                self.control.renew_lease()
            self._released.wait(timing().beat)

    def _mark_released(self) -> None:
        with contextlib.suppress(Exception):  # The slice is being deleted all the same.
            retrying(tenacity.retry_if_exception_type())(self.control.stop, "released")

    def _wait_for_job(self) -> None:
        with contextlib.suppress(Exception):  # Deleting matters more than saving.
            while _is_working(*self.look()) and not self._released.wait(timing().beat / 5):
                pass


def _in_background(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name=work.__name__, daemon=True)
    thread.start()
    return thread


def _is_working(found: Slice | None, reports: Sequence[Report]) -> bool:
    is_active = found is not None and found.state == "ACTIVE"
    return is_active and any(report.phase == "running" for report in reports)
