"""Where training runs. None of these settings is part of a stage's key."""

from dataclasses import dataclass, field
from typing import Literal

from infra.tpu.config import TpuConfig


@dataclass(frozen=True)
class ComputeConfig:
    target: Literal["local", "ray", "tpu"] = "local"
    """Where training and evaluation run."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """The kind of device. `auto` is a CUDA GPU if there is one, otherwise the CPU."""
    tpu: TpuConfig = field(default_factory=TpuConfig)
    """The slice to rent when `target` is `tpu`."""
