"""The settings of the housekeeping that goes with a nightly config."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class HousekeepingConfig:
    keep_versions: int | None = field(default=None, metadata={"ge": 1})
    """Delete this model's versions but for this many of the newest, and those that must stay."""
    keep_days: float = field(default=7.0, metadata={"ge": 0})
    """Also keep the versions and the files that are newer than this."""
    cron: str = "0 14 * * *"
    """When to do so, in the zone of `--timezone`. Choose a time at which nothing is training."""
