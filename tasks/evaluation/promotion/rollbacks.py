"""Keeping the descendants of a version that a person rejected from taking its place."""

from infra.tracking.registry import Version
from infra.tracking.standings import rolled_back
from tasks.artifacts.lineage import Generation, ancestry


def rejected_ancestor(model: str, champion: Version, root: str) -> Version | None:
    """The rolled-back version whose weights the model has or descends from, if there is one.

    The champion's own weights and ancestors do not count. A person thus lifts a rollback by
    promoting that version or a descendant, and a rollback of sampling settings alone blocks no
    retraining.
    """
    rejected = {
        name: version
        for version, weights in rolled_back(champion.name).items()
        for name in [*_names(next(ancestry(version.uri, root))), weights]
        if name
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


def _names(generation: Generation) -> list[str]:
    """A model is known by its URI, and by its weights if they can be found.

    The same weights may have been reached under another name, or as a folder.
    """
    return list(filter(None, [generation.model, generation.weights]))
