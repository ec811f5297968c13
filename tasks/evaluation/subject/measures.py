"""From the judges' readings of each sample to a checkpoint's measures and its merit.

Every measure is a share of something that the base or the training images set, so none needs a
threshold that would suit only one kind of subject.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tasks.evaluation.metrics.paired import pseudo_values, standard_error

MARGIN = 2
"""The standard errors by which a change must show to be taken as real."""
_DIVERGED = 1e9
_LEAST_GAP = 0.05
"""A base whose images are already like the subject leaves no gap to measure against."""


@dataclass(frozen=True)
class Readings:
    """What the judges made of one model's samples. Each array is [prompts, seeds]."""

    likeness: np.ndarray
    """For the prompts that ask for the subject: the mean cosine with the training images."""
    untriggered_likeness: np.ndarray
    following: np.ndarray
    """For the scenes: how much better a sample fits its own than the others."""
    copies: np.ndarray
    """Whether a sample of the subject is a copy of a training image."""

    def without_seed(self, seed: int) -> "Readings":
        return Readings(*(np.delete(each, seed, 1) for each in vars(self).values()))


class Measures(NamedTuple):
    likeness: float
    """0 is the base's, and 1 is as like the training images as those are like each other."""
    likeness_error: float
    prompt_following: float
    """1 is the base's, and at 0 a sample fits its scene no better than the others."""
    drift: float
    """The likeness, on the same scale, of what is drawn without the trigger."""
    copying: float
    overfitting: float = 0.0
    """The share of the best checkpoint's fall in held-out loss that this one lacks."""

    @property
    def discounts(self) -> dict[str, float]:
        """The share of its merit that each fault costs.

        Drift spoils only other prompts, and a held-out loss often rises while samples still
        improve, so those two count half.
        """
        faults = {
            "prompt_following": (1 - self.prompt_following, 1),
            "copying": (self.copying, 1),
            "drift": (self.drift, 0.5),
            "overfitting": (self.overfitting, 0.5),
        }
        return {name: weight * _within_0_and_1(size) for name, (size, weight) in faults.items()}

    @property
    def soundness(self) -> float:
        """The share of its likeness that its faults leave."""
        return math.prod(1 - each for each in self.discounts.values())

    @property
    def merit(self) -> float:
        return _within_0_and_1(self.likeness) * self.soundness

    @property
    def has_learned(self) -> bool:
        return self.likeness > MARGIN * self.likeness_error


@dataclass(frozen=True)
class Scale:
    """What sets the 0 and the 1 of the measures."""

    base: Readings
    real_likeness: float
    """The mean cosine of the training images with each other."""

    @property
    def can_judge_scenes(self) -> bool:
        """Whether the base follows the scenes. If it does not, no checkpoint can lose that."""
        following = self.base.following
        return bool(following.mean() > MARGIN * standard_error(following.ravel()))

    def rise(self, later: Readings, earlier: Readings) -> tuple[float, float]:
        """Return by how much the likeness has risen, and the standard error of that."""
        rises = (later.likeness - earlier.likeness).ravel() / self._gap
        return float(rises.mean()), standard_error(rises)

    def measures(self, readings: Readings, can_judge_scenes: bool | None = None) -> Measures:
        base = self.base
        following = 1.0
        if self.can_judge_scenes if can_judge_scenes is None else can_judge_scenes:
            following = float(readings.following.mean() / base.following.mean())
        drift = (readings.untriggered_likeness - base.untriggered_likeness).mean() / self._gap
        copying = float(readings.copies.mean())
        return Measures(*self.rise(readings, base), following, float(drift), copying)

    def merit_by_seed(self, readings: Readings) -> np.ndarray:
        """Return a value for each seed. Their mean is the merit, and their spread its noise."""
        num_seeds = readings.likeness.shape[1]
        without = np.empty(num_seeds)
        for seed in range(num_seeds):
            scale = replace(self, base=self.base.without_seed(seed))
            without[seed] = scale.measures(readings.without_seed(seed), self.can_judge_scenes).merit
        return pseudo_values(self.measures(readings).merit, without)

    @property
    def _gap(self) -> float:
        return max(self.real_likeness - float(self.base.likeness.mean()), _LEAST_GAP)


def overfitting(losses: np.ndarray) -> np.ndarray:
    """Return `Measures.overfitting` for each checkpoint, from its mean loss. The base's is first.

    A rise of under a hundredth of the base's loss never counts as the whole fall.
    """
    base = losses[0]
    tuned = finite(losses)[1:]
    fall = max(base - tuned.min(), 0.01 * base)
    return np.minimum((tuned - tuned.min()) / fall, 1)


def finite(losses: np.ndarray) -> np.ndarray:
    """Give a model that has diverged a loss that is worse than any other, but still a number."""
    return np.nan_to_num(losses, nan=_DIVERGED, posinf=_DIVERGED)


def _within_0_and_1(value: float) -> float:
    return min(max(value, 0.0), 1.0)
