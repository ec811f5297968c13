"""The folder in the bucket through which a flow and the hosts of one slice talk.

| Object        | Written by | Holds                                               |
| `code.tar.gz` | the flow   | the code and its pinned requirements                |
| `fingerprint` | the flow   | a hash of that code and of the kind of slice        |
| `order.json`  | the flow   | the job to run now, once every host is ready        |
| `lease`       | the flow   | something new at every beat, while the flow lives   |
| `stop`        | anyone     | why the slice is no longer wanted                   |
| `hosts/N`     | host N     | a line of JSON on its state, and the end of its log |
| `usage.json`  | the flow   | the chip-hours, once the slice is given back        |

Nobody compares their clock with another's: to be alive is to keep changing an object.
"""

import dataclasses
import json
import uuid
from dataclasses import dataclass
from typing import Literal

from infra import storage
from infra.storage.fetch import concurrently

StopReason = Literal["released", "reaped"]


@dataclass(frozen=True)
class Order:
    """The flow's instruction to run the job that is described at `job`, and makes `output`."""

    id: str
    """A host starts the job anew when this changes."""
    job: str
    output: str


@dataclass(frozen=True)
class Report:
    """What `report` in the startup script last said of a host."""

    host: int
    num_hosts: int
    boot: int
    started: int
    time: float
    offset: int
    """Where `log` begins in the host's whole log."""
    log: bytes
    phase: Literal["setup", "idle", "running", "left", "killed", "broken"]
    """The last three mean that the host is removing the slice."""
    order: str | None = None
    status: int | None = None
    """How the process of that order ended."""

    @property
    def seconds(self) -> float:
        """How long ago the host first booted."""
        return self.time - self.started

    def has_ended(self, order: Order) -> bool:
        return self.order == order.id and self.status is not None

    def tail(self, num_lines: int = 40) -> str:
        return "\n".join(self.log.decode(errors="replace").splitlines()[-num_lines:])


@dataclass(frozen=True)
class ControlFiles:
    url: str

    def put_code(self, archive: bytes, fingerprint: str) -> None:
        storage.write_bytes(self._at("code.tar.gz"), archive)
        storage.write_bytes(self._at("fingerprint"), fingerprint.encode())

    def fingerprint(self) -> str | None:
        return self._read("fingerprint")

    def give(self, order: Order) -> None:
        storage.write_json(self._at("order.json"), dataclasses.asdict(order))

    def order(self) -> Order | None:
        content = self._read("order.json")
        return Order(**json.loads(content)) if content else None

    def renew_lease(self) -> None:
        storage.write_bytes(self._at("lease"), uuid.uuid4().hex.encode())

    def lease(self) -> str | None:
        return self._read("lease")

    def stop(self, reason: StopReason) -> None:
        storage.write_bytes(self._at("stop"), reason.encode())

    def stop_reason(self) -> str | None:
        return self._read("stop")

    def close(self, chip_hours: float) -> None:
        """Record the usage and drop the code, once the slice is gone. The logs are kept."""
        storage.write_json(self._at("usage.json"), {"chip_hours": chip_hours})
        storage.remove(self._at("code.tar.gz"))

    def reports(self) -> list[Report]:
        """Return the latest report of each host that has sent one, in the hosts' order."""
        names = storage.list_names(self._at("hosts"))
        hosts = sorted(int(name) for name in names if name.isdigit())
        return list(concurrently(self._report, hosts, 16))

    def _report(self, host: int) -> Report:
        header, _, log = storage.read_bytes(self._at(f"hosts/{host}")).partition(b"\n")
        return Report(host=host, log=log, **json.loads(header))

    def _read(self, name: str) -> str | None:
        content = storage.read_if_there(self._at(name))
        return None if content is None else content.decode()

    def _at(self, name: str) -> str:
        return storage.join(self.url, name)
