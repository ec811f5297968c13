"""Where a registered version stands: its date, aliases, figures and the decision on it."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from infra.tracking import registry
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
    stored = registry.record_of(version)
    metrics = registry.evaluation(version)[0]
    decision = stored.tags.get(DECISION_TAG)
    if version.name.endswith("-vae") and not decision:  # Its run also measured a transformer.
        metrics = {name: metrics[name] for name in _OF_A_VAE if name in metrics}
    created = datetime.fromtimestamp(stored.creation_timestamp / 1000, UTC)
    reason = stored.tags.get(REASON_TAG)
    return Standing(version, sorted(stored.aliases), created, decision, reason, metrics)
