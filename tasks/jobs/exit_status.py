"""How an attempt at a job ended. Each host leaves its exit status in the job's folder."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

from infra import storage
from infra.errors import UserError
from infra.storage.manifest import DamagedError
from tasks.jobs.job import Job
from tasks.jobs.status import HEARTBEAT, STOP

_FOLDER = "endings"


@dataclass(frozen=True)
class ExitStatus:
    """One host's account of how its attempt ended."""

    outcome: Literal["finished", "stopped", "refused", "failed", "lost", "stalled"]
    """A user's mistake is "refused" and one of ours is "failed". A host is "lost" if a peer, its
    device or the storage went away."""
    message: str = ""
    host: int = 0
    num_hosts: int = 1
    lost_peer: bool = False
    """Whether this host failed only because another one did."""
    damage: list[str] | None = None
    """The URL and the problem of the `DamagedError` that ended the attempt, if one did."""

    @property
    def is_final(self) -> bool:
        """Whether another attempt is pointless or unwanted."""
        return self.outcome in ("refused", "failed", "stopped")

    def write(self, job: Job) -> None:
        storage.write_json(job.url(_FOLDER, f"{self.host:05}.json"), dataclasses.asdict(self))


def clear(job: Job) -> None:
    """Remove what the last attempt left, to make way for a new one."""
    for name in (_FOLDER, HEARTBEAT, STOP):
        storage.remove(job.url(name))


def read(job: Job) -> list[ExitStatus]:
    """Return the exit status of each host that has left one."""
    names = [name for name in storage.list_names(job.url(_FOLDER)) if name.endswith(".json")]
    return [ExitStatus(**storage.read_json(job.url(_FOLDER, name))) for name in names]


def raise_if_final(statuses: list[ExitStatus]) -> None:
    """Raise the error that ended the attempt, if another attempt would meet it again."""
    for status in statuses:
        if status.outcome == "refused":
            raise DamagedError(*status.damage) if status.damage else UserError(status.message)
    for status in statuses:
        if status.outcome == "failed":
            raise RuntimeError(f"The job failed on host {status.host}:\n{status.message}")


def diagnosis(statuses: list[ExitStatus]) -> str:
    """Explain why an attempt was lost or stalled. The text is empty if no host knows."""
    if stalled := [each for each in statuses if each.outcome == "stalled"]:
        lines = [f"Host {each.host} {each.message}" for each in stalled]
        if silent := sorted(set(range(stalled[0].num_hosts)) - {each.host for each in statuses}):
            hosts = ", ".join(map(str, silent))
            lines.append(f"No word came from host {hosts}, which may be frozen or cut off.")
        return "\n".join(lines)
    # A host that only lost touch knows less than the one that it lost.
    culprits_first = sorted(statuses, key=lambda each: each.lost_peer)
    return next((each.message for each in culprits_first if each.message), "")
