"""Where training runs. None of these settings is part of a stage's key."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ComputeConfig:
    target: Literal["local"] = "local"
    """Where training and evaluation run."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """The kind of device. `auto` is CUDA if there is a GPU, and otherwise the CPU."""
