"""What `tessera check` leaves in storage: parts as sharding writes them, and a list of those.

A check commits no shards and no history. Those count as data that a model may have learned from,
and would change which images a run can hold out. Later checks and the next run take the parts in
instead of decoding their files, and that run removes the list.
"""

import contextlib
from collections.abc import Sequence

from infra import storage
from infra.storage import fetch, integrity
from infra.storage.manifest import MANIFEST, DamagedError, Manifest

KIND = "shard-check"


class CheckedParts:
    """The list for one source and one set of image settings. `folder` is that of all shards."""

    def __init__(self, folder: str, key: str) -> None:
        self._root = storage.join(folder, "..")
        self._uri = storage.join(self._root, "checked", key)
        self._key = key

    def read(self) -> list[Manifest]:
        """Return the parts that are still intact, oldest first."""
        listed = _find(self._uri)
        paths = listed.details["sources"] if listed else {}
        uris = [storage.join(self._root, paths[name]) for name in sorted(paths)]
        parts = list(filter(None, fetch.concurrently(_find, uris)))
        damaged = integrity.damaged(file for part in parts for file in part.files.values())
        return [part for part in parts if damaged.keys().isdisjoint(part.files.values())]

    def write(self, parts: Sequence[Manifest]) -> None:
        """Replace the list. As its sources, `tessera gc` keeps the parts while it is recent."""
        integrity.trust([file for part in parts for file in part.files.values()])
        paths = {
            f"part-{number:07}": storage.relative(part.uri, self._root)
            for number, part in enumerate(parts)
        }
        Manifest(self._uri, KIND, self._key, details={"sources": paths}).commit()

    def remove(self) -> None:
        if storage.exists(storage.join(self._uri, MANIFEST)):
            storage.remove(self._uri)


def _find(uri: str) -> Manifest | None:
    with contextlib.suppress(DamagedError):
        return Manifest.find(uri)
    return None
