"""What one night's decision must know of those before it. It is kept in the versions' tags.

Each comparison can err, so many would in the end promote a model that is no better, or let the
champion lose ground in steps that are each within the noise.
"""

import json
import time
from collections.abc import Mapping
from typing import NamedTuple

from infra.tracking import registry
from infra.tracking.registry import Version

_TRY_TAG = "tessera.compared"
"""The number of the champion that a version was compared with, and the time in seconds."""
_TRIES_TAG = "tessera.tries"
"""The same times by version, on the champion. They still count when those versions are deleted."""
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
        own = versions.get(champion, {})
        times = _recent_tries(own)
        for version, tags in versions.items():
            if _TRY_TAG in tags:
                rival, when = map(int, tags[_TRY_TAG].split())
                if rival == champion.number and _is_recent(when):
                    times[str(version.number)] = when
        return cls(len(times) + 1, float(own.get(_LOST_TAG, 0)))


def tags_after(champion: Version, ground_lost: float) -> dict[str, str]:
    """Return the tags of a version that has been compared with the champion."""
    return {_TRY_TAG: f"{champion.number} {time.time():.0f}", _LOST_TAG: f"{ground_lost:.6f}"}


def count_try(version: Version) -> None:
    """Note a version's recent comparison, if it had one, with the champion that it was against."""
    if not (compared := registry.tags(version).get(_TRY_TAG)):
        return
    number, when = map(int, compared.split())
    rival = Version(version.name, number)
    if _is_recent(when) and (found := registry.look_up(rival.uri)):
        times = _recent_tries(found.tags) | {str(version.number): when}
        registry.set_tag(rival, _TRIES_TAG, json.dumps(times))


def _recent_tries(tags: Mapping[str, str]) -> dict[str, int]:
    times = json.loads(tags.get(_TRIES_TAG, "{}"))
    return {number: when for number, when in times.items() if _is_recent(when)}


def _is_recent(when: int) -> bool:
    return when > time.time() - _MONTH
