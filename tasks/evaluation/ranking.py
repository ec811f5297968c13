"""Which of several models is the best, by the comparison that promotion uses."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from tasks.evaluation.difference import Risks
from tasks.evaluation.measurement import Measurement
from tasks.evaluation.pairing import LOSS, IncomparableError, Pairing


@dataclass(frozen=True)
class Findings:
    best: str | None
    """The label of the best model. There is none if some of them cannot be compared."""
    sentences: list[str]
    is_close: bool = False
    """Whether a second look at the losses could change which is the best."""


def findings(models: Sequence[Measurement], risks: Risks) -> Findings:
    """Rank the models that can be compared with each other, and say why the others cannot."""
    groups: list[list[Measurement]] = []
    obstacles: list[str] = []
    for model in models:
        for group in groups:
            try:
                Pairing.of(group[0], model, risks)
            except IncomparableError as why:
                obstacles.append(str(why))
            else:
                group.append(model)
                break
        else:
            groups.append([model])
    ranked = [_rank(group, risks) for group in groups]
    if len(groups) == 1:
        return ranked[0]
    sentences = [sentence for each in ranked for sentence in each.sentences]
    kinds = "; ".join(_listed(group) for group in groups)
    sentences.append(f"None is the best, since these cannot be compared: {kinds}. {obstacles[0]}")
    return Findings(None, sentences)


def _rank(models: Sequence[Measurement], risks: Risks) -> Findings:
    pairings = {
        (ours.label, theirs.label): Pairing.of(ours, theirs, risks)
        for ours, theirs in itertools.permutations(models, 2)
    }
    by_loss = all(each.differences[0].measure == LOSS for each in pairings.values())

    def standing(model: Measurement) -> tuple[bool, int, float]:
        """Lower is better. The mean settles only what the pairings leave open."""
        own = [each for (label, _), each in pairings.items() if label == model.label]
        differences = [each for pairing in own for each in pairing.differences]
        scores = model.losses if by_loss or not model.distances else model.distances
        return (
            any(each.has_lost_captions for each in differences),
            sum(each.is_worse for each in own),
            float(scores.values.mean()),
        )

    best, *others = sorted(models, key=standing)
    if not others:
        return Findings(best.label, [])
    sentences = [
        f"{best.label} is the best. {pairings[best.label, others[0].label].in_words('images')}"
    ]
    level = [each for each in others if not pairings[each.label, best.label].is_worse]
    if level:
        sentences.append(f"{_listed(level)} {'is' if len(level) == 1 else 'are'} within noise.")
    for each in others:
        if any(found.has_lost_captions for found in pairings[each.label, best.label].differences):
            sentences.append(f"{each.label} follows its captions far less.")
    return Findings(
        best.label, sentences, any(pairings[best.label, each.label].is_close for each in others)
    )


def _listed(models: Sequence[Measurement]) -> str:
    *first, last = (each.label for each in models)
    return f"{', '.join(first)} and {last}" if first else last
