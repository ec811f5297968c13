"""Where training runs. None of these settings is part of a stage's key."""

import os
import shutil
from dataclasses import dataclass, field
from typing import Literal

from infra import accelerators
from infra.accelerators import Accelerator
from infra.mesh import MeshConfig
from infra.tpu.config import TpuConfig


@dataclass(frozen=True)
class ComputeConfig:
    target: Literal["local", "ray", "tpu"] = "local"
    """Where training and evaluation run. `ray` is the cluster at `RAY_ADDRESS`."""
    device: Literal["auto", "cpu", "cuda", "xla"] = "auto"
    """The kind of device. `auto` is XLA on a TPU, else CUDA if there is a GPU, else the CPU."""
    mesh: MeshConfig = field(default_factory=MeshConfig)
    """How the work is split among the devices."""
    accelerator: str | None = None
    """The GPU or TPU slice to plan for, such as a100-80gb or v4-32. By default, what is found."""
    stall_minutes: float = field(default=30.0, metadata={"gt": 0})
    """Give up on a group of hosts that has made no progress for this long."""
    tpu: TpuConfig = field(default_factory=TpuConfig)
    """The slice to rent when `target` is `tpu`."""

    def __post_init__(self) -> None:
        if self.accelerator:
            accelerators.named(self.accelerator)

    @property
    def uses_xla(self) -> bool:
        return self.device == "xla" or (self.device == "auto" and self.target == "tpu")

    @property
    def named_accelerator(self) -> Accelerator | None:
        name = self.tpu.type if self.target == "tpu" and self.tpu.type else self.accelerator
        return accelerators.find(name) if name else None


def num_local_gpus() -> int:
    if not shutil.which("nvidia-smi") and not os.access("/dev/nvidiactl", os.F_OK):
        return 0  # Without the seconds that importing torch takes.
    import torch

    return torch.cuda.device_count()


def local_memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
