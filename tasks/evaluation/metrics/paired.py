"""Means with their standard errors, and how two models' scores on the same images differ."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

MIN_GAIN_KEPT = 0.5
"""The share of a rival's caption gain to keep. A better model may well have somewhat less."""


def standard_error(values: np.ndarray) -> float:
    return float(values.std(ddof=1) / len(values) ** 0.5) if len(values) > 1 else 0.0


class Losses(NamedTuple):
    """A model's image loss on each image, with its own caption and with another image's."""

    own: np.ndarray
    shuffled: np.ndarray

    @property
    def gains(self) -> np.ndarray:
        return self.shuffled - self.own

    def metrics(self) -> dict[str, float]:
        return {
            "image_loss": float(self.own.mean()),
            "image_loss_error": standard_error(self.own),
            "shuffled_loss": float(self.shuffled.mean()),
            "caption_gain": float(self.shuffled.mean() - self.own.mean()),
            "caption_gain_error": standard_error(self.gains),
        }


class Scores(NamedTuple):
    """How one model did on one measure."""

    values: np.ndarray
    """One for each image, or for each block of images. Lower is better."""
    gains: np.ndarray
    """For each image, how much better the model did with its own caption than with another."""


@dataclass(frozen=True)
class Difference:
    """Two models' scores on the same images. Only what exceeds the noise counts."""

    measure: str
    """What the scores are, in words."""
    ours: Scores
    theirs: Scores
    margin: float
    """How many standard errors are allowed for noise."""

    @property
    def lead(self) -> float:
        """By how much our mean is lower."""
        return float((self.theirs.values - self.ours.values).mean())

    @property
    def noise(self) -> float:
        return self.margin * standard_error(self.theirs.values - self.ours.values)

    @property
    def is_better(self) -> bool:
        return self.lead > self.noise

    @property
    def is_worse(self) -> bool:
        """Scores that are not numbers, as a model that has diverged gives, count as worse."""
        return not self.lead >= -self.noise

    @property
    def has_lost_captions(self) -> bool:
        """Whether the rival follows its captions, and our model does so far less."""
        rival_follows = self._is_positive(self.theirs.gains)
        shortfalls = MIN_GAIN_KEPT * self.theirs.gains - self.ours.gains
        return rival_follows and self._is_positive(shortfalls)

    def _is_positive(self, values: np.ndarray) -> bool:
        return bool(values.mean() > self.margin * standard_error(values))
