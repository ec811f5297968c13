"""Telling by our own clock alone how long something elsewhere has not changed."""

import time


class Silence:
    def __init__(self) -> None:
        self._last: dict[object, tuple[object, float]] = {}

    def seconds(self, name: object, value: object) -> float:
        """Since `value` was first seen under that name."""
        if name not in self._last or self._last[name][0] != value:
            self._last[name] = value, time.monotonic()
        return time.monotonic() - self._last[name][1]
