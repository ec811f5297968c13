"""How two models' scores on the same images differ, and how sure that is."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy import special

from tasks.evaluation.metrics.paired import Scores, standard_error

MIN_GAIN_KEPT = 0.5
"""The share of a rival's caption gain to keep. A better model may well have somewhat less."""
COLLAPSE = 0.05
"""A class whose loss has surely risen, and by this share, has collapsed."""
_POWER = 0.8
_FEWEST_IN_A_CLASS = 3

Outcome = Literal["better", "worse", "the same", "unsure"]


class Risks(NamedTuple):
    """The chances that a model which is only as good as its rival is called better, or worse."""

    better: float
    worse: float

    @classmethod
    def of(cls, margin: float, num_tries: int = 1) -> "Risks":
        """A first try takes the risk of `margin` standard errors, and later ones less and less.

        Any number of tries together take twice the risk of the first.
        """
        risk = float(special.ndtr(-margin))
        return cls(2 * risk / (num_tries * (num_tries + 1)), risk)


class WorseClass(NamedTuple):
    name: str
    num_images: int
    rise: float
    """As a share of the rival's loss on them."""


@dataclass(frozen=True)
class Difference:
    """Only what exceeds the noise counts. Amounts are shares of the rival's mean score."""

    measure: str
    """What the scores are, in words."""
    ours: Scores
    theirs: Scores
    risks: Risks
    tolerance: float
    """A difference that is surely smaller than this is too small to matter."""
    share: float = 1.0
    """The part of the risks that this look at the scores may take, if there can be another."""

    @property
    def lead(self) -> float:
        """By how much our mean is lower."""
        return float(self._leads.mean())

    @property
    def interval(self) -> tuple[float, float]:
        """The least and the most that the lead can be, but for the risks."""
        return (
            self.lead - _noise(self._leads, self.share * self.risks.better),
            self.lead + _noise(self._leads, self.share * self.risks.worse),
        )

    @property
    def outcome(self) -> Outcome:
        """Scores that are not numbers, as a model that has diverged gives, count as worse."""
        least, most = self.interval
        if least > 0:
            return "better"
        if not most >= 0:
            return "worse"
        return "the same" if max(-least, most) <= self.tolerance else "unsure"

    @property
    def images_needed(self) -> int:
        """About how many images would find a lead of the tolerance four times in five."""
        margin = special.ndtri(_POWER) - special.ndtri(self.share * self.risks.better)
        count = len(self.ours.gains)
        needed = count * (margin * standard_error(self._leads) / self.tolerance) ** 2
        # Few images also say little of their own noise, so more are needed in any case.
        return int(float(f"{max(needed, 1.5 * count):.2g}"))

    @property
    def has_lost_captions(self) -> bool:
        """Whether the rival follows its captions, and our model does so far less."""
        shortfalls = MIN_GAIN_KEPT * self.theirs.gains - self.ours.gains
        return all(
            each.mean() > _noise(each, self.risks.worse) for each in (self.theirs.gains, shortfalls)
        )

    def worse_classes(self, classes: Mapping[str, np.ndarray]) -> list[WorseClass]:
        """List those on which we surely do worse, the worst first. Each is given by its places."""
        found = self._worse_classes(
            {name: places for name, places in classes.items() if len(places) >= _FEWEST_IN_A_CLASS}
        )
        return sorted(found, key=lambda each: -each.rise)

    def _worse_classes(self, classes: Mapping[str, np.ndarray]) -> Iterator[WorseClass]:
        if not classes:
            return
        rises = self.ours.values - self.theirs.values
        # A few images say little of their own spread, so it is taken as at least the usual one.
        freedoms = [len(places) - 1 for places in classes.values()]
        variances = [rises[places].var(ddof=1) for places in classes.values()]
        usual = np.average(variances, weights=freedoms)
        margin = -special.stdtrit(sum(freedoms), self.risks.worse / len(classes))
        for (name, places), variance in zip(classes.items(), variances, strict=True):
            rise = rises[places].mean()
            if rise > margin * math.sqrt(max(variance, usual) / len(places)):
                yield WorseClass(name, len(places), rise / self.theirs.values[places].mean())

    @property
    def _leads(self) -> np.ndarray:
        return (self.theirs.values - self.ours.values) / (abs(self.theirs.values.mean()) or 1)


def _noise(values: np.ndarray, risk: float) -> float:
    """Return how far chance takes the mean of such values, with this risk, by Student's t."""
    error = standard_error(values)
    return error and -float(special.stdtrit(len(values) - 1, max(risk, 1e-300))) * error
