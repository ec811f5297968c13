"""Sparing the denoiser some steps, by carrying on the line through its last two predictions.

Which steps are spared depends on their number alone, so no image depends on its batch.
"""

import numpy as np
from torch import Tensor


def computed_steps(num_steps: int, spared_share: float) -> set[int]:
    """Choose the steps at which the denoiser runs: the first two, and others evenly to the last."""
    count = max(3, round(num_steps * (1 - spared_share)))
    return {0, *np.linspace(1, num_steps - 1, count - 1).round().astype(int).tolist()}


class Predictions:
    """The denoiser's last two predictions, with their times."""

    def __init__(self) -> None:
        self._known: list[tuple[float, Tensor]] = []

    def add(self, time: float, predicted: Tensor) -> None:
        # A scheduler of the second order visits a time twice, and two such points give no line.
        earlier = [each for each in self._known if each[0] != time]
        self._known = [*earlier[-1:], (time, predicted)]

    def at(self, time: float) -> Tensor:
        first_time, first = self._known[0]
        last_time, last = self._known[-1]
        if first_time == last_time:
            return last
        return first.lerp(last, (time - first_time) / (last_time - first_time))
