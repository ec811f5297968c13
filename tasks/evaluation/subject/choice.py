"""Which checkpoint is best, why, and what that says of the length of the run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tasks.evaluation.subject.measures import MARGIN, Measures, Readings, Scale, finite, overfitting

Length = Literal["too short", "too long", "about right", "ruined"]
_NOISE = 0.1
"""Merits that differ by less than this share count as equal."""
_NOTICEABLE = 0.2
"""The share by which a run must gain or lose after its first half, for its length to be wrong."""


@dataclass(frozen=True)
class Choice:
    steps: Sequence[int]
    scale: Scale
    readings: Sequence[Readings]
    losses: np.ndarray | None = None
    """The mean held-out loss of the base, and then of each checkpoint."""
    has_tuned_parent: bool = False

    @property
    def measures(self) -> list[Measures]:
        found = [self.scale.measures(each) for each in self.readings]
        if self.losses is None:
            return found
        shares = overfitting(self.losses).tolist()
        return [each._replace(overfitting=n) for each, n in zip(found, shares, strict=True)]

    @property
    def best(self) -> int:
        """The place of a checkpoint that has about the most merit.

        Among those, a held-out loss decides. Without one, further training that gains nothing can
        only cost what the measures miss, so the first is taken. But a tuned parent gives them all
        its own merit, and only the last has learned the new images.
        """
        merits = np.array([each.merit for each in self.measures])
        tied = np.flatnonzero(merits >= (1 - _NOISE) * merits.max())
        if self.losses is not None:
            tied = tied if self._has_learned else np.arange(len(merits))
            return int(tied[finite(self.losses)[1:][tied].argmin()])
        if self._is_ruined:
            return int(np.argmax([each.likeness for each in self.measures]))
        return int(tied[0] if self._has_learned and not self.has_tuned_parent else tied[-1])

    @property
    def step(self) -> int:
        return self.steps[self.best]

    @property
    def length(self) -> Length:
        measures = self.measures
        best = measures[self.best]
        last = measures[-1]
        if self._is_ruined:
            return "ruined"
        if not self._has_learned and (self.losses is None or self.step == self.steps[-1]):
            return "too short"
        if self.best <= self._halfway and self.step != self.steps[-1]:
            has_lost_merit = last.merit < (1 - _NOTICEABLE) * best.merit
            has_more_faults = last.soundness < (1 - _NOTICEABLE) * best.soundness
            return "too long" if has_lost_merit or has_more_faults else "about right"
        rise, error = self.scale.rise(self.readings[-1], self.readings[self._halfway])
        by_halfway = max(each.merit for each in measures[: self._halfway + 1])
        has_gained = rise > MARGIN * error and last.merit > (1 + _NOTICEABLE) * by_halfway
        is_near_best = last.merit >= (1 - _NOISE) * best.merit
        return "too short" if has_gained and is_near_best else "about right"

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
        if self.length == "ruined":
            return "The run made the model worse than its base. Lower dalle.train.lr to a third."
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
    def _is_ruined(self) -> bool:
        """Whether no checkpoint has gained anything, and the last has surely lost."""
        if self._has_learned:
            return False
        if self.losses is not None:
            base, *tuned = finite(self.losses)
            return bool(min(tuned) >= base and tuned[-1] > (1 + _NOISE / 10) * base)
        last = self.measures[-1]
        return last.likeness < -max(MARGIN * last.likeness_error, _NOISE / 2)

    @property
    def _halfway(self) -> int:
        """The place of the last checkpoint in the first half of the run, or else of the first."""
        return max(0, sum(2 * step <= self.steps[-1] for step in self.steps) - 1)


def _fault(other: Measures, best: Measures) -> str:
    """Name the measure that costs another checkpoint the most, beside the best."""
    kept = {name: 1 - cost for name, cost in other.discounts.items()}
    kept = {name: share / (1 - best.discounts[name] or 1) for name, share in kept.items()}
    kept["likeness"] = other.likeness / best.likeness
    worst = min(kept, key=kept.__getitem__)
    if kept[worst] > 1 - _NOISE / 2:
        return "is no better"
    return {
        "likeness": f"has come {max(other.likeness, 0):.0%}",
        "prompt_following": (
            f"follows new scenes {max(other.prompt_following, 0):.0%} as well as the base"
        ),
        "copying": f"copies a training image in {other.copying:.0%} of its samples",
        "drift": f"has drifted {other.drift:.0%} of the way there without the trigger",
        "overfitting": "has a higher held-out loss",
    }[worst]
