"""Where a registered version stands: its date, aliases, figures and the decision on it."""

import contextlib
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from infra import tracking
from infra.tracking import registry, standings
from infra.tracking.direct_reading import embedded_versions
from infra.tracking.paging import all_versions
from infra.tracking.registry import DECISION_TAG, REASON_TAG, Version

_OF_A_VAE = ("psnr", "ssim", "code_usage")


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


def standing_of(version: Version) -> Standing:
    record = registry.record_of(version)
    return _standing(record, record.aliases)


def all_standings() -> list[Standing]:
    """List every version, by name and then newest first."""
    if not tracking.exists():
        return []
    records = embedded_versions()
    found = [_standing(each, each.aliases) for each in records or ()]
    if records is None or any(map(_is_behind_its_alias, found)):
        found = _ask_mlflow()
    return sorted(found, key=lambda each: (each.version.name, -each.version.number))


def _ask_mlflow() -> list[Standing]:
    """List every version, after following any alias that a person has moved."""
    for name in registry.aliases():
        with contextlib.suppress(Exception):  # The right to read is enough for a list.
            standings.follow_alias(name, seconds=0)
    aliases = registry.versions()
    with tracking.naming_an_outage():
        records = all_versions(tracking.client(), None)
        return [_standing(each, aliases.get(Version.of(each), [])) for each in records]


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
