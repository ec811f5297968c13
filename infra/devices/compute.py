"""Where training runs. None of these settings is part of a stage's key."""

import contextlib
import math
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from infra.devices import accelerators
from infra.devices.accelerators import Accelerator
from infra.devices.local_gpus import has_apple_gpu
from infra.devices.mesh import MeshConfig
from infra.errors import UserError
from infra.tpu.config import TpuConfig

_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # Versions 2 and 1.


@dataclass(frozen=True)
class ComputeConfig:
    target: Literal["local", "ray", "tpu"] = "local"
    """Where training and evaluation run: here, on the cluster at `RAY_ADDRESS`, or on TPU VMs."""
    device: Literal["auto", "cpu", "cuda", "mps", "xla"] = "auto"
    """The kind of device. `auto` is XLA on a TPU, else an NVIDIA GPU, Apple's or the CPU."""
    mesh: MeshConfig = field(default_factory=MeshConfig)
    """How the work is split among the devices."""
    accelerator: str | None = None
    """The GPU or TPU slice to plan for, such as a100-80gb or v4-32. By default, what is found."""
    compile: bool | Literal["auto"] = "auto"
    """Train through `torch.compile`. `auto` does so on a GPU, if a compiler is there for it."""
    stall_minutes: float = field(default=30.0, metadata={"gt": 0})
    """Give up on a group of hosts that has made no progress for this long."""
    max_restarts: int = field(default=10, metadata={"ge": 0})
    """How often in one stage a lost group of workers, or a lost TPU slice, is replaced."""
    tpu: TpuConfig = field(default_factory=TpuConfig)
    """The slice to rent when `target` is `tpu`."""

    def __post_init__(self) -> None:
        if self.accelerator:
            accelerators.named(self.accelerator)
        if self.target == "ray" and self.device == "xla":
            raise UserError("Ray Train cannot launch XLA. Set the target to local or tpu.")
        if self.device == "mps" and not self._is_one_device_here:
            raise UserError("mps is one device of this machine. Leave out the target and the mesh.")

    @property
    def _is_one_device_here(self) -> bool:
        return self.target == "local" and self.mesh.min_devices == 1

    @property
    def uses_apple_gpu(self) -> bool:
        is_free_to = self.device == "auto" and self._is_one_device_here
        return self.device == "mps" or (is_free_to and has_apple_gpu())

    @property
    def uses_xla(self) -> bool:
        return self.device == "xla" or (self.device == "auto" and self.target == "tpu")

    @property
    def encodes_on_target(self) -> bool:
        return self.target == "tpu" and not os.environ.get("RAY_ADDRESS")

    @property
    def num_chips(self) -> int | None:
        """The number of chips in the TPU slice that is used or planned for."""
        if self.target == "tpu" and self.tpu.type:
            return self.tpu.num_chips
        return device.num_chips if (device := self.named_accelerator) else None

    def num_processes(self, num_gpus: int, num_cores: int, num_machines: int = 1) -> int:
        """Count a plain torch job's processes: one for each GPU, or on CPUs as the mesh says."""
        if self.device == "cuda" and not num_gpus:
            raise UserError("compute.device is cuda, but there is no GPU. Set it to auto.")
        on_gpus = self.uses_gpus(num_gpus)
        mesh = self.mesh
        most = num_gpus if on_gpus else num_cores
        if mesh.min_devices > most:
            mesh.on(most if on_gpus else num_machines)  # Raises, and names a mesh that fits.
        if on_gpus and mesh.is_open:
            return mesh.on(num_gpus).size
        return num_machines if mesh == MeshConfig() else mesh.min_devices

    def uses_gpus(self, num_gpus: int) -> bool:
        return num_gpus > 0 and self.device in ("auto", "cuda")

    @property
    def named_accelerator(self) -> Accelerator | None:
        name = self.tpu.type if self.target == "tpu" and self.tpu.type else self.accelerator
        return accelerators.find(name) if name else None


def num_local_gpus() -> int:
    if not shutil.which("nvidia-smi") and not os.access("/dev/nvidiactl", os.F_OK):
        return 0  # Without the seconds that importing torch takes.
    import torch

    return torch.cuda.device_count()


def num_local_cores() -> int:
    """Count the cores that this process may use, within any quota of its container."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for names in _QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # No quota is written as "max" or -1.
            quota, period = " ".join((_CGROUP / name).read_text() for name in names).split()
            if int(quota) > 0:
                return min(allowed or 1, math.ceil(int(quota) / int(period)))
    return allowed or 1


def local_memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
