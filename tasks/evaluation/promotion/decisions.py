"""Moving the champion's alias, so that the card and the tags of each version concerned follow."""

import re

from infra import tracking
from infra.tracking import registry
from infra.tracking.registry import CHALLENGER, CHAMPION, DECISION_TAG, REASON_TAG, Version
from tasks.reporting.markdown import text

PROMOTED = "promoted"
HELD_BACK = "held back"
REPLACED = "replaced"
ROLLED_BACK = "rolled back"
RULES_TAG = "tessera.rules"
"""A digest of the settings by which a version was judged."""
_VERDICT_TAG = "tessera.verdict"
"""The reason for a run's decision on a version, kept when a later one takes its place."""
_HEADING = re.compile(
    rf"\A\*\*({PROMOTED}|{HELD_BACK}|{REPLACED}|{ROLLED_BACK})\.\*\*.*?(\n\n|\Z)", re.I | re.S
)


def decide(version: Version, is_promoted: bool, reason: str, rules: str, card: str) -> None:
    """Carry out a run's decision. The tags come last, so a killed run decides again."""
    decision = PROMOTED if is_promoted else HELD_BACK
    _describe(version, decision, reason, card)
    if is_promoted:
        _replace_champion(version)
    else:
        registry.set_alias(version, CHALLENGER)
    registry.set_tag(version, DECISION_TAG, decision)
    registry.set_tag(version, RULES_TAG, rules)


def promote(version: Version) -> None:
    """Make a version the champion because a person says so."""
    with tracking.lock():
        before = _replace_champion(version)
        if before != version or registry.tags(version).get(DECISION_TAG) != PROMOTED:
            instead = f" in place of {before.uri}" if before and before != version else ""
            _revise(version, PROMOTED, f"A person made it the champion{instead}.")


def roll_back(name: str) -> Version:
    with tracking.lock():
        before = registry.holder(name, CHAMPION)
        version = registry.roll_back(name)
        assert before is not None
        _revise(version, PROMOTED, f"A person rolled back to it from {before.uri}.")
        _revise(before, ROLLED_BACK, f"A person made {version.uri} the champion again.")
    return version


def _replace_champion(version: Version) -> Version | None:
    """Move the alias to `version`, and return the version that had it."""
    before = registry.promote(version)
    if before and before != version:
        _revise(before, REPLACED, f"{version.uri} took its place as the champion.")
    return before


def _revise(version: Version, decision: str, reason: str) -> None:
    tags = registry.tags(version)
    verdict = tags.get(_VERDICT_TAG, tags.get(REASON_TAG, ""))
    registry.set_tag(version, _VERDICT_TAG, verdict)
    if verdict:
        reason += f' The verdict of its run: "{verdict}"'
    _describe(version, decision, reason)
    registry.set_tag(version, DECISION_TAG, decision)


def _describe(version: Version, decision: str, reason: str, card: str = "") -> None:
    """Head the card with the decision. The rest of it stays, since a person may have edited it."""
    card = _HEADING.sub("", registry.record_of(version).description or "") or card
    registry.describe(version, f"**{decision.capitalize()}.** {text(reason)}\n\n{card}")
    registry.set_tag(version, REASON_TAG, reason)
