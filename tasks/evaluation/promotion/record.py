"""What one night's decision must know of those before it. It is kept in the versions' tags.

Each comparison can err, so many would in the end promote a model that is no better, or let the
champion lose ground in steps that are each within the noise.
"""

import time
from typing import NamedTuple

from infra.tracking import registry
from infra.tracking.registry import Version

_TRY_TAG = "tessera.compared"
"""The number of the champion that a version was compared with, and the time in seconds."""
_LOST_TAG = "tessera.ground_lost"
_MONTH = 30 * 24 * 3600


class Record(NamedTuple):
    num_tries: int = 1
    """How many versions have been compared with this champion in the last month, with this one."""
    ground_lost: float = 0.0
    """The share by which the champion's loss on earlier data is above the best champion's."""

    @classmethod
    def of(cls, champion: Version) -> "Record":
        versions = registry.tags_of_versions(champion.name)
        tries = [map(int, tags[_TRY_TAG].split()) for tags in versions.values() if _TRY_TAG in tags]
        since = time.time() - _MONTH
        count = sum(rival == champion.number and when > since for rival, when in tries)
        return cls(count + 1, float(versions.get(champion, {}).get(_LOST_TAG, 0)))


def tags_after(champion: Version, ground_lost: float) -> dict[str, str]:
    """Return the tags of a version that has been compared with the champion."""
    return {_TRY_TAG: f"{champion.number} {time.time():.0f}", _LOST_TAG: f"{ground_lost:.6f}"}
