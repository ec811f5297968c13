"""The TPU slice to rent."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TpuConfig:
    project: str | None = None
    """The Google Cloud project."""
    zone: str | None = None
    """The zone, such as us-west4-a."""
    type: str | None = None
    """The accelerator type, such as v5litepod-16."""
