"""Where a registered version stands: its date, aliases, figures and the decision on it."""

import contextlib
import json
import os
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from infra import storage, tracking
from infra.tracking import registry, standings
from infra.tracking.paging import all_versions
from infra.tracking.registry import DECISION_TAG, REASON_TAG, Version

_OF_A_VAE = ("psnr", "ssim", "code_usage")
_LISTING_FORMAT = 1
_CLOCK_TICK_NS = 20_000_000


@dataclass(frozen=True)
class Standing:
    version: Version
    aliases: list[str]
    created: datetime
    decision: str | None
    reason: str | None
    metrics: dict[str, float]
    """On its own held-out data, as they were when it was trained."""

    def as_json(self) -> dict[str, Any]:
        return {
            "model": self.version.uri,
            "aliases": self.aliases,
            "created": self.created.isoformat(timespec="seconds"),
            "decision": self.decision,
            "reason": self.reason,
            "metrics": self.metrics,
        }

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> "Standing":
        name, _, number = row["model"].removeprefix("models:/").rpartition("/")
        version = Version(name, int(number))
        created = datetime.fromisoformat(row["created"])
        return cls(version, row["aliases"], created, row["decision"], row["reason"], row["metrics"])


def standing_of(version: Version) -> Standing:
    record = registry.record_of(version)
    return _standing(record, record.aliases)


def all_standings() -> list[Standing]:
    """List every version, by name and then newest first.

    Importing MLflow takes seconds. So the answer for the embedded registry is kept, and is used
    for as long as the database's file has not changed at all.
    """
    if not tracking.exists():
        return []
    with contextlib.suppress(OSError, ValueError, LookupError):
        kept = json.loads(_listing_file().read_bytes())
        if kept["stamp"] == _database_stamp():
            return [Standing.from_json(row) for row in kept["versions"]]
    for name in registry.aliases():
        with contextlib.suppress(Exception):  # The right to read is enough for a list.
            standings.follow_alias(name, seconds=0)
    return _read_standings()


def refresh_listing() -> None:
    """Have the next listing be quick. This is for a process that has opened the registry anyway."""
    with contextlib.suppress(Exception):  # The listing itself reports any trouble.
        stamp = _database_stamp()
        kept = json.loads(storage.read_if_there(str(_listing_file())) or "{}")
        if stamp and kept.get("stamp") != stamp:
            _read_standings()


def _read_standings() -> list[Standing]:
    client = tracking.client()
    stamp = _database_stamp()  # Before reading, so that a change meanwhile makes it stale.
    aliases = registry.aliases()
    found = []
    with tracking.naming_an_outage():
        for record in all_versions(client, None):
            own = aliases.get(record.name, {}).items()
            found.append(_standing(record, [a for a, at in own if at == int(record.version)]))
    found.sort(key=lambda each: (each.version.name, -each.version.number))
    if stamp and not any(map(_is_behind_its_alias, found)):
        listing = {"stamp": stamp, "versions": [each.as_json() for each in found]}
        with contextlib.suppress(OSError):  # Not sorted, so that the metrics keep their order.
            storage.write_bytes(str(_listing_file()), json.dumps(listing).encode())
    return found


def _is_behind_its_alias(each: Standing) -> bool:
    """Tell whether a move of the alias has yet to be followed, which a listing must not hide."""
    is_champion = registry.CHAMPION in each.aliases
    return each.decision is not None and is_champion != (each.decision == standings.PROMOTED)


def _standing(record: Any, aliases: list[str]) -> Standing:
    version = Version.of(record)
    metrics = registry.evaluation_in(record)[0]
    decision = record.tags.get(DECISION_TAG)
    if version.name.endswith("-vae") and not decision:  # Its run also measured a transformer.
        metrics = {name: metrics[name] for name in _OF_A_VAE if name in metrics}
    created = datetime.fromtimestamp(record.creation_timestamp / 1000, UTC)
    reason = record.tags.get(REASON_TAG)
    return Standing(version, sorted(aliases), created, decision, reason, metrics)


def _listing_file() -> Path:
    return storage.home() / "cache" / "versions.json"


def _database_stamp() -> list[Any] | None:
    """Return what changes with every write to the embedded registry, or None for any other.

    Every commit changes the database's own file, unless it has a write-ahead log.
    """
    database = storage.home() / "mlflow.db"
    uris = {tracking.tracking_uri(), os.environ.get("MLFLOW_REGISTRY_URI")} - {None, ""}
    if uris != {f"sqlite:///{database}"} or Path(f"{database}-wal").exists():
        return None
    # The file is not opened, since closing it would drop the locks that SQLite holds on it here.
    stat = database.stat()
    if stat.st_ctime_ns % 10**9 == 0:  # This file system keeps only whole seconds.
        return None
    if time.time_ns() - stat.st_ctime_ns < _CLOCK_TICK_NS:
        time.sleep(_CLOCK_TICK_NS / 1e9)  # Or a write in the same tick would leave the same time.
    return [_LISTING_FORMAT, str(database), stat.st_ino, stat.st_size, stat.st_ctime_ns]
