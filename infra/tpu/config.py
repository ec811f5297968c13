"""The TPU slice to rent."""

import re
from dataclasses import dataclass, field
from typing import Literal

from infra.devices import accelerators
from infra.errors import UserError

_RUNTIMES = {
    "v4": "tpu-ubuntu2204-base",
    "v5litepod": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
_FORMS = {
    "project": (r"[a-z0-9][a-z0-9.:-]*", "my-project-123"),
    "zone": (r"[a-z]+-[a-z]+\d+-[a-z0-9]+", "us-west4-a"),
    "type": (r"[a-z0-9]+-[1-9]\d*", "v5e-16"),
    "service_account": (r"[^@\s]+@[^@\s]+", "tessera@my-project.iam.gserviceaccount.com"),
}


def check_form(setting: str, value: str | None) -> None:
    """Raise if a setting's value cannot be one of Google's names, and show an example."""
    pattern, example = _FORMS[setting]
    if value is not None and not re.fullmatch(pattern, value):
        raise UserError(f"The {setting} cannot be {value!r}. It should look like {example}.")


@dataclass(frozen=True)
class TpuConfig:
    project: str | None = None
    """The ID of the Google Cloud project."""
    zone: str | None = None
    """The zone, such as us-west4-a."""
    type: str | None = None
    """The accelerator type, such as v4-32, v5e-16, v5p-8 or v6e-8."""
    runtime: str | None = None
    """The VM's software version. It is known for v4 to v6e, and needed for other types."""
    capacity: Literal["spot", "on-demand", "reserved"] = "spot"
    """How the slice is paid for. A spot slice is cheapest, and can be taken back at any time."""
    reservation: str | None = None
    """With `capacity: reserved`, the name or full path of one reservation to draw on."""
    network: str = "default"
    """The VPC network's name, or its full path if another project shares it."""
    subnetwork: str | None = None
    """The subnetwork's name or full path."""
    external_ips: bool = True
    """Give each host an external address. Without one it needs Cloud NAT to install packages."""
    service_account: str | None = None
    """The email of the account that the VMs run as. By default, that of Compute Engine."""
    max_hours: float = field(default=24.0, metadata={"gt": 0})
    """The most hours that one flow run may hold slices for, all attempts together."""
    max_wait_hours: float = field(default=6.0, metadata={"gt": 0})
    """How long to wait for a slice to come up, over all the requests that a shortage fails."""
    rent: bool = True
    """False is for a slice that you have: the flow prints a command for its hosts, and waits."""

    def __post_init__(self) -> None:
        for setting in _FORMS:
            check_form(setting, getattr(self, setting))
        if self.reservation and self.capacity != "reserved":
            raise UserError("A reservation is used only with compute.tpu.capacity=reserved.")

    @property
    def parent(self) -> str:
        return f"projects/{self.project}/locations/{self.zone}"

    @property
    def region(self) -> str:
        return str(self.zone).rpartition("-")[0]

    @property
    def accelerator_type(self) -> str:
        """The type as the API spells it."""
        if not self.type:
            raise UserError("Set compute.tpu.type to the slice to rent, such as v5e-16.")
        return re.sub(r"^v5e-", "v5litepod-", self.type)

    @property
    def num_chips(self) -> int:
        """The number of chips. For a type that is not known, it is the number in its name."""
        known = accelerators.find(self.accelerator_type)
        return (known and known.num_chips) or int(self.accelerator_type.rpartition("-")[2])

    @property
    def runtime_version(self) -> str:
        runtime = self.runtime or _RUNTIMES.get(self.accelerator_type.partition("-")[0])
        if runtime is None:
            raise UserError(
                f"Tessera knows the runtimes of v4, v5e, v5p and v6e, but not that of {self.type}. "
                "Set compute.tpu.runtime to one from `gcloud compute tpus tpu-vm versions list`."
            )
        return runtime
