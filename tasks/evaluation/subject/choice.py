"""Which checkpoint is best, why, and what that says of the length of the run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tasks.evaluation.subject.measures import MARGIN, Measures, Readings, Scale, overfitting

Length = Literal["too short", "too long", "about right"]
_NOTICEABLE_RISE = 0.1
"""A likeness that gained this share in the second half of a run has not levelled off."""
_NOTICEABLE_FALL = 0.2


@dataclass(frozen=True)
class Choice:
    steps: Sequence[int]
    scale: Scale
    readings: Sequence[Readings]
    losses: np.ndarray | None = None
    """The mean held-out loss of the base, and then of each checkpoint."""

    @property
    def measures(self) -> list[Measures]:
        found = [self.scale.measures(each) for each in self.readings]
        if self.losses is None:
            return found
        shares = overfitting(self.losses).tolist()
        return [each._replace(overfitting=n) for each, n in zip(found, shares, strict=True)]

    @property
    def best(self) -> int:
        """The place of the checkpoint with the most merit.

        If no samples show any learning, it is the one with the lowest held-out loss, or the last.
        """
        measures = self.measures
        if any(each.has_learned and each.merit for each in measures):
            return int(np.argmax([each.merit for each in measures]))
        if self.losses is not None:
            return int(self.losses[1:].argmin())
        learned = [place for place, each in enumerate(measures) if each.has_learned]
        return learned[0] if learned else len(measures) - 1

    @property
    def step(self) -> int:
        return self.steps[self.best]

    @property
    def length(self) -> Length:
        measures = self.measures
        best = measures[self.best]
        if self.step == self.steps[-1]:
            halfway = self._halfway
            rise, error = self.scale.rise(self.readings[-1], self.readings[halfway])
            is_rising = rise > max(MARGIN * error, _NOTICEABLE_RISE * best.likeness)
            return "too short" if is_rising or not best.has_learned else "about right"
        has_fallen = measures[-1].merit <= (1 - _NOTICEABLE_FALL) * best.merit
        return "too long" if self.best <= self._halfway and has_fallen else "about right"

    @property
    def reason(self) -> str:
        """Say in one sentence why the best is the best."""
        measures = self.measures
        best = measures[self.best]
        start = f"Step {self.step:,} of {self.steps[-1]:,}"
        if not best.has_learned:
            why = "it is the last" if self.losses is None else "its held-out loss is the lowest"
            return f"{start} is chosen since {why}, though no samples have come nearer your images."
        likeness = f"its samples have come {min(best.likeness, 1):.0%} of the way to your images"
        others = []
        if self.best:
            others.append(f"step {self.steps[0]:,} {_fault(measures[0], best)}")
        if self.step != self.steps[-1]:
            others.append(f"step {self.steps[-1]:,} {_fault(measures[-1], best)}")
        whereas = f", whereas {' and '.join(others)}" if others else ""
        return f"{start} is chosen since {likeness}{whereas}."

    @property
    def advice(self) -> str:
        """Say what the length was, and what to do about it."""
        if self.length == "too short":
            is_rising = self.measures[-1].has_learned
            sign = "was still rising at its end" if is_rising else "never rose above the base's"
            return (
                f"The run was too short: the likeness {sign}. Raise dalle.train.epochs and "
                "dalle.train.steps to twice as much or more, or else dalle.train.lr."
            )
        if self.length == "too long":
            earlier = ", and an earlier one may be better still" if not self.best else ""
            return (
                f"The run was too long: it was best at step {self.step:,}{earlier}. Next time, "
                f"dalle.train.steps={2 * self.step} will do."
            )
        return "The run's length was about right."

    @property
    def _halfway(self) -> int:
        """The place of the last checkpoint in the first half of the run, or else of the first."""
        return max(0, sum(2 * step <= self.steps[-1] for step in self.steps) - 1)


def _fault(other: Measures, best: Measures) -> str:
    """Name the measure that costs another checkpoint the most, beside the best."""
    kept = {name: 1 - cost for name, cost in other.discounts.items()}
    kept = {name: share / (1 - best.discounts[name] or 1) for name, share in kept.items()}
    kept["likeness"] = other.likeness / best.likeness
    return {
        "likeness": f"has come {max(other.likeness, 0):.0%}",
        "prompt_following": (
            f"keeps {max(other.prompt_following, 0):.0%} of the base's way with new scenes"
        ),
        "copying": f"copies a training image in {other.copying:.0%} of its samples",
        "drift": f"has drifted {other.drift:.0%} of the way there without the trigger",
        "overfitting": "has a higher held-out loss",
    }[min(kept, key=kept.__getitem__)]
