"""Telling by our own clock alone how long something elsewhere has not changed."""

import time


class ChangeTimer:
    """Remembers, for each name, the last value that it was shown and when that first appeared."""

    def __init__(self) -> None:
        self._values: dict[object, object] = {}
        self._changed_at: dict[object, float] = {}

    def seconds_unchanged(self, name: object, value: object = None) -> float:
        """Return how long `name` has had this value. Without one, time it from the first call."""
        if name not in self._values or self._values[name] != value:
            self._values[name] = value
            self._changed_at[name] = time.monotonic()
        return time.monotonic() - self._changed_at[name]
