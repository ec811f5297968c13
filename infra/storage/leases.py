"""Who is using a storage root: runs, or the collector that deletes from it.

Each writes its lease and only then looks for the other's, so of two that start together at least
one sees the other. A lease is renewed while its holder lives, and lapses if that is killed.
"""

import contextlib
import dataclasses
import json
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from infra import storage

LAPSE_SECONDS = 600
_RENEWAL_SECONDS = 60
_WAITING_SECONDS = 2

Role = Literal["run", "collector"]


@dataclass(frozen=True)
class Lease:
    """One holder's claim on a storage root. Its times are seconds since the epoch."""

    role: Role
    name: str
    started: float
    renewed: float


@contextlib.contextmanager
def holding(root: str, role: Role, name: str = "") -> Iterator[None]:
    """Write a lease, renew it in the background, and remove it when the block ends."""
    url = storage.join(root, "leases", f"{uuid.uuid4().hex}.json")
    started = time.time()
    done = threading.Event()

    def write() -> None:
        storage.write_json(url, dataclasses.asdict(Lease(role, name, started, time.time())))

    def renew() -> None:
        while not done.wait(_RENEWAL_SECONDS):
            with contextlib.suppress(OSError):  # It outlasts several misses.
                write()

    write()
    renewer = threading.Thread(target=renew, name="lease", daemon=True)
    renewer.start()
    try:
        yield
    finally:
        done.set()
        renewer.join()
        with contextlib.suppress(OSError):
            storage.remove(url)


@contextlib.contextmanager
def running(root: str, name: str, say: Callable[[str], None]) -> Iterator[None]:
    """Hold a run's lease, once nothing is being deleted."""
    with holding(root, "run", name):
        if live(root, "collector"):
            say(f"Waiting for `tessera gc` to finish with {root}.")
            while live(root, "collector"):
                time.sleep(_WAITING_SECONDS)
        yield


def live(root: str, role: Role) -> list[Lease]:
    """Return the leases of that role whose holders are still renewing them."""
    return [each for each in _read(root).values() if each.role == role and not _has_lapsed(each)]


def remove_lapsed(root: str) -> None:
    for url, lease in _read(root).items():
        if _has_lapsed(lease):
            storage.remove(url)


def _has_lapsed(lease: Lease) -> bool:
    return lease.renewed < time.time() - LAPSE_SECONDS


def _read(root: str) -> dict[str, Lease]:
    folder = storage.join(root, "leases")
    names = storage.list_names(folder)
    urls = [storage.join(folder, name) for name in names if name.endswith(".json")]
    return {url: Lease(**json.loads(data)) for url in urls if (data := storage.read_if_there(url))}
