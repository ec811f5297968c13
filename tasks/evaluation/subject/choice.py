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
        """The place of the checkpoint with the most merit, or of the later of two equal ones.

        If no samples show any learning, a held-out loss is the better guide.
        """
        if self.losses is not None and not self._has_learned:
            return int(self.losses[1:].argmin())
        merits = [each.merit for each in self.measures]
        return max(reversed(range(len(merits))), key=merits.__getitem__)

    @property
    def step(self) -> int:
        return self.steps[self.best]

    @property
    def length(self) -> Length:
        measures = self.measures
        last = measures[-1]
        if not self._has_learned:
            return "too short"
        surpassed_by = [last.merit < (1 - _NOTICEABLE_FALL) * each.merit for each in measures]
        if any(surpassed_by):
            return "too long" if any(surpassed_by[: self._halfway + 1]) else "about right"
        rise, error = self.scale.rise(self.readings[-1], self.readings[self._halfway])
        is_rising = rise > max(MARGIN * error, _NOTICEABLE_RISE * last.likeness)
        return "too short" if is_rising else "about right"

    @property
    def reason(self) -> str:
        """Say in one sentence why the best is the best."""
        measures = self.measures
        best = measures[self.best]
        start = f"Step {self.step:,} of {self.steps[-1]:,} is chosen"
        if not self._has_learned or best.likeness <= 0:
            why = "merit" if self.losses is None or self._has_learned else "held-out loss"
            return f"{start} for its {why}, though it is not surely more like your images."
        likeness = f"its samples have come {min(best.likeness, 1):.0%} of the way to your images"
        others = []
        if self.best:
            others.append(f"step {self.steps[0]:,} {_fault(measures[0], best)}")
        if self.step != self.steps[-1]:
            others.append(f"step {self.steps[-1]:,} {_fault(measures[-1], best)}")
        whereas = f", whereas {' and '.join(others)}" if others else ""
        return f"{start} since {likeness}{whereas}."

    @property
    def advice(self) -> str:
        """Say what the length was, and what to do about it."""
        if self.length == "too short":
            sign = "was still rising" if self._has_learned else "never rose above the base's"
            return (
                f"The run was too short: the likeness {sign}. Raise dalle.train.epochs and "
                "dalle.train.steps to twice as much or more, or else dalle.train.lr."
            )
        if self.length == "too long":
            earlier = ", and an earlier one may be better still" if not self.best else ""
            return (
                f"The run was too long: it was best at step {self.step:,}{earlier}. Next time, "
                f"dalle.train.steps={self.steps[self.best + 1]} will do."
            )
        return "The run's length was about right."

    @property
    def _has_learned(self) -> bool:
        return any(each.has_learned for each in self.measures)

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
            f"follows new scenes {max(other.prompt_following, 0):.0%} as well as the base"
        ),
        "copying": f"copies a training image in {other.copying:.0%} of its samples",
        "drift": f"has drifted {other.drift:.0%} of the way there without the trigger",
        "overfitting": "has a higher held-out loss",
    }[min(kept, key=kept.__getitem__)]
