"""Keeping the descendants of a version that a person rejected from taking its place."""

from collections.abc import Iterator

from infra.tracking import registry
from infra.tracking.registry import DECISION_TAG, Version
from tasks.artifacts.bundles import content_digest, select
from tasks.artifacts.lineage import Generation, ancestry
from tasks.evaluation.promotion.decisions import PROMOTED, REPLACED, ROLLED_BACK


def rejected_ancestor(model: str, champion: Version, root: str) -> Version | None:
    """The rolled-back version whose weights the model has or descends from, if there is one.

    The champion's own weights and ancestors do not count. A person thus lifts a rollback by
    promoting that version or a descendant, and a rollback of sampling settings alone blocks no
    retraining.
    """
    rejected = {
        name: version
        for version in _rolled_back(champion)
        for name in _names(next(ancestry(version.uri, root)))
    }
    if not rejected:
        return None
    accepted = {name for each in ancestry(champion.uri, root) for name in _names(each)}
    for each in ancestry(model, root):
        names = _names(each)
        if accepted.intersection(names):
            return None
        if found := [rejected[name] for name in names if name in rejected]:
            return found[0]
    return None


def _rolled_back(champion: Version) -> Iterator[Version]:
    """A person may also go back with `models promote`, or by moving the alias in MLflow.

    That leaves a former champion that is newer than the present one, which no run does unless it
    judges a version that was held back again.
    """
    for version, tags in registry.tags_of_versions(champion.name).items():
        decision = tags.get(DECISION_TAG)
        was_left = version.number > champion.number and decision in (PROMOTED, REPLACED)
        if version != champion and (decision == ROLLED_BACK or was_left):
            yield version


def _names(generation: Generation) -> list[str]:
    """A model is known by its URI, and by its weights if they can be found.

    The same weights may have been reached under another name, or as a folder.
    """
    if generation.dalle is None:
        return [generation.model]
    return [generation.model, content_digest(select(generation.dalle.files))]
