"""What lies in a storage root, as the folders that are kept or removed whole."""

import contextlib
import datetime
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from infra import storage
from infra.storage import fetch
from infra.storage.manifest import MANIFEST, DamagedError, Manifest
from tasks.artifacts.kinds import Kind, folder_of, kind_at, list_files, path_in_root
from tasks.jobs.job import Job


@dataclass
class Folder:
    path: str
    """From the root."""
    sizes: dict[str, int] = field(default_factory=dict)
    """Of its files, by their paths from the root."""
    modified: float = 0.0
    manifest: Manifest | None = None
    job: Job | None = None
    damage: DamagedError | None = None
    """What is wrong with its manifest, if that cannot be read."""

    @property
    def kind(self) -> Kind | None:
        """None for an output that another version of Tessera made."""
        return kind_at(self.path)

    def holds(self, kind: str) -> bool:
        """Whether it is a finished output of this kind."""
        return self.manifest is not None and self.manifest.kind == kind

    def files_named(self, root: str) -> list[str]:
        files = self.manifest.files.values() if self.manifest else ()
        return [storage.relative(file.url, root) for file in files]

    def needs(self, root: str) -> Iterator[str]:
        """The folders that hold its files, and those that it was made from."""
        paths = self.files_named(root)
        if self.job:  # Its checkpoints name files in its output, finished or not.
            uris = [self.job.output, *self.job.sources.values()]
            paths += [storage.relative(uri, self.job.root) for uri in uris]
        if self.manifest:
            details = self.manifest.details
            paths += details.get("sources", {}).values()
            paths += [f"shards/{details['output']}"] if "output" in details else []
            paths += filter(None, [path_in_root(details.get("origin", ""))])
        return filter(None, (folder_of(f"{path}/") for path in paths))


def take_inventory(root: str) -> dict[str, Folder]:
    found: dict[str, Folder] = {}
    for path, info in list_files(root).items():
        if own := folder_of(path):
            folder = found.setdefault(own, Folder(own))
            folder.sizes[path] = info["size"]
            folder.modified = max(folder.modified, _modified(info))

    def read(folder: Folder) -> None:
        if f"{folder.path}/{MANIFEST}" in folder.sizes:
            try:
                folder.manifest = Manifest.find(storage.join(root, folder.path))
            except DamagedError as error:
                folder.damage = error
        elif f"{folder.path}/job.json" in folder.sizes:
            # A run writes the description anew, and a job without one is as good as abandoned.
            with contextlib.suppress(ValueError, TypeError, KeyError):
                folder.job = Job.read(storage.join(root, folder.path, "job.json"))

    list(fetch.concurrently(read, found.values()))
    # A folder of no known kind and with no manifest of ours is somebody else's.
    return {path: each for path, each in found.items() if each.kind or each.manifest}


def _modified(info: Mapping[str, Any]) -> float:
    """A file system that does not say has only new files."""
    when = info.get("mtime") or info.get("LastModified") or datetime.datetime.now()
    return when.timestamp() if isinstance(when, datetime.datetime) else float(when)
