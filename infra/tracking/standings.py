"""What each version's card and tags say of it, kept true whoever moves the champion's alias.

MLflow records no history of an alias. A move that Tessera did not make therefore shows only as a
difference between who has the alias and whose tags say that it was promoted.
"""

import contextlib
import json
import re
from collections.abc import Mapping

from infra import tracking
from infra.errors import UserError
from infra.markup import text
from infra.storage.manifest import Manifest
from infra.tracking import registry
from infra.tracking.registry import BUNDLE_TAG, CHAMPION, DECISION_TAG, REASON_TAG, Version

PROMOTED = "promoted"
HELD_BACK = "held back"
REPLACED = "replaced"
ROLLED_BACK = "rolled back"
_VERDICT_TAG = "tessera.verdict"
"""The reason for a run's decision on a version, kept when a later one takes its place."""
_REJECTED_TAG = "tessera.rolled_back"
"""On the registered model, so that a rollback outlasts the version that was rolled back."""
_ALIAS_REMOVED = "A person took the alias away, which left no champion."
_HEADING = re.compile(
    rf"\A\*\*({PROMOTED}|{HELD_BACK}|{REPLACED}|{ROLLED_BACK})\.\*\*.*?(\n\n|\Z)", re.I | re.S
)


def describe(version: Version, decision: str, reason: str, card: str = "") -> None:
    """Head the card with the decision. The rest of it stays, since a person may have edited it."""
    card = _HEADING.sub("", registry.record_of(version).description or "") or card
    registry.describe(version, f"**{decision.capitalize()}.** {text(reason)}\n\n{card}")
    registry.set_tag(version, REASON_TAG, reason)


def revise(version: Version, decision: str, reason: str) -> None:
    """Put a later decision in place of that of the version's run, which it goes on to quote."""
    tags = registry.tags(version)
    verdict = tags.get(_VERDICT_TAG, tags.get(REASON_TAG, ""))
    registry.set_tag(version, _VERDICT_TAG, verdict)
    if verdict:
        reason += f' The verdict of its run: "{verdict}"'
    describe(version, decision, reason)
    registry.set_tag(version, DECISION_TAG, decision)


def mark_replaced(version: Version, champion: Version) -> None:
    revise(version, REPLACED, f"{champion.uri} took its place as the champion.")


def mark_promoted_by_hand(version: Version, before: Version | None) -> None:
    instead = f" in place of {before.uri}" if before and before != version else ""
    revise(version, PROMOTED, f"A person made it the champion{instead}.")


def follow_alias(name: str, seconds: float = -1) -> None:
    """Bring a model's cards and tags up to date, if a person has moved its alias in MLflow.

    It writes nothing otherwise. It raises `TimeoutError` if the registry is locked for `seconds`.
    """
    if _unrecorded_move(name) is None:
        return
    with tracking.lock().acquire(timeout=seconds):
        if (move := _unrecorded_move(name)) is None:  # Another process came first.
            return
        before, champion = move
        if champion is None:
            assert before is not None
            revise(before, REPLACED, _ALIAS_REMOVED)
            return
        if before and before != champion:
            registry.set_tag(champion, registry.REPLACED_TAG, str(before.number))
            mark_replaced(before, champion)
        registry.drop_challenger_alias(champion)
        remember_rollbacks(name)
        mark_promoted_by_hand(champion, before)  # This comes last, since it ends the difference.


def _unrecorded_move(name: str) -> tuple[Version | None, Version | None] | None:
    """Return the champion according to the tags and according to the alias, if they differ."""
    champion = registry.holder(name, CHAMPION)
    if champion:
        own = registry.tags(champion)
        is_being_decided = REASON_TAG in own and DECISION_TAG not in own  # By a run, not a person.
        if own.get(DECISION_TAG) == PROMOTED or is_being_decided:
            return None
    versions = registry.tags_of_versions(name)
    promoted = [each for each, tags in versions.items() if tags.get(DECISION_TAG) == PROMOTED]
    if champion and not promoted:  # The alias may have been removed first, and given anew later.
        reasons = {each: tags.get(REASON_TAG, "") for each, tags in versions.items()}
        promoted = [each for each, reason in reasons.items() if reason.startswith(_ALIAS_REMOVED)]
    before = max(promoted, key=lambda each: each.number, default=None)
    if before and not champion and registry.record_of(before).source.startswith("models:"):
        return None  # It is a copy, which has the tags of another model's champion.
    was_judged = champion is not None and DECISION_TAG in versions.get(champion, {})
    return (before, champion) if before or was_judged else None


def rolled_back(name: str) -> dict[Version, str | None]:
    """Return the versions that a person went back from, whether or not they have been deleted.

    Each has the digest of its weights, if that is known. A person may also go back with `models
    promote`, or by moving the alias in MLflow. That leaves a former champion that is newer than the
    present one, which no run does unless it judges a version that was held back again.
    """
    champion = registry.holder(name, CHAMPION)
    versions = registry.tags_of_versions(name)
    stored = json.loads(registry.model_tags(name).get(_REJECTED_TAG, "{}"))
    remembered = {Version(name, int(number)): weights for number, weights in stored.items()}
    found = {each: weights for each, weights in remembered.items() if each not in versions}
    for version, tags in versions.items():
        decision = tags.get(DECISION_TAG)
        is_newer = champion is not None and version.number > champion.number
        was_left = is_newer and decision in (PROMOTED, REPLACED)
        if version != champion and (decision == ROLLED_BACK or was_left):
            found[version] = remembered.get(version) or _weights_digest(tags)
    return found


def remember_rollbacks(name: str) -> None:
    """Note them with the model. Call this after moving the alias, and before deleting a version."""
    found = {str(version.number): weights for version, weights in rolled_back(name).items()}
    if found != json.loads(registry.model_tags(name).get(_REJECTED_TAG, "{}")):
        tracking.client().set_registered_model_tag(name, _REJECTED_TAG, json.dumps(found))


def _weights_digest(tags: Mapping[str, str]) -> str | None:
    with contextlib.suppress(OSError, UserError):  # A rollback must work without the storage.
        if BUNDLE_TAG in tags and (bundle := Manifest.find(tags[BUNDLE_TAG])):
            return bundle.inputs.get("model")
    return None
