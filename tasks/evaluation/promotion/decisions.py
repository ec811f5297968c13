"""Moving the champion's alias, so that the card and the tags of each version concerned follow."""

from infra import tracking
from infra.tracking import registry, standings
from infra.tracking.registry import CHALLENGER, CHAMPION, DECISION_TAG, Version
from infra.tracking.standings import HELD_BACK, PROMOTED, ROLLED_BACK
from tasks.evaluation.promotion.record import count_try

RULES_TAG = "tessera.rules"
"""A digest of the settings by which a version was judged."""


def decide(version: Version, is_promoted: bool, reason: str, rules: str, card: str) -> None:
    """Carry out a run's decision. The tags come last, so a killed run decides again."""
    decision = PROMOTED if is_promoted else HELD_BACK
    count_try(version)
    standings.describe(version, decision, reason, card)
    if is_promoted:
        _replace_champion(version)
    else:
        registry.set_alias(version, CHALLENGER)
    registry.set_tag(version, DECISION_TAG, decision)
    registry.set_tag(version, RULES_TAG, rules)


def promote(version: Version) -> None:
    """Make a version the champion because a person says so."""
    with tracking.lock():
        standings.follow_alias(version.name)
        before = _replace_champion(version)
        if before != version or registry.tags(version).get(DECISION_TAG) != PROMOTED:
            standings.mark_promoted_by_hand(version, before)


def roll_back(name: str) -> Version:
    with tracking.lock():
        standings.follow_alias(name)
        before = registry.holder(name, CHAMPION)
        version = registry.roll_back(name)
        assert before is not None
        standings.revise(version, PROMOTED, f"A person rolled back to it from {before.uri}.")
        standings.revise(before, ROLLED_BACK, f"A person made {version.uri} the champion again.")
        standings.remember_rollbacks(name)
    return version


def _replace_champion(version: Version) -> Version | None:
    """Move the alias to `version`, and return the version that had it."""
    before = registry.promote(version)
    if before and before != version:
        standings.mark_replaced(before, version)
        standings.remember_rollbacks(version.name)
    return before
