"""Means with their standard errors, and a model's scores on single images."""

from typing import NamedTuple

import numpy as np


def standard_error(values: np.ndarray) -> float:
    return float(values.std(ddof=1) / len(values) ** 0.5) if len(values) > 1 else 0.0


def pseudo_values(estimate: float, without: np.ndarray) -> np.ndarray:
    """Return the jackknife's pseudo-values, from an estimate and those that each lack one sample.

    They are centred on the estimate, and their spread is its noise.
    """
    return estimate + (len(without) - 1) * (without.mean() - without)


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
    """One for each image. Lower is better."""
    gains: np.ndarray
    """For each image, how much better the model did with its own caption than with another."""
