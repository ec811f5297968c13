"""What lies in a storage root, as the folders that are kept or removed whole."""

import contextlib
import datetime
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from infra import storage
from infra.storage import fetch
from infra.storage.manifest import MANIFEST, DamagedError, File, Manifest
from tasks.artifacts.kinds import Kind, folder_of, kind_at, list_files
from tasks.evaluation.held_out.training_history import removed_tars
from tasks.jobs.job import Job


@dataclass
class Folder:
    """An output, a job's folder, or what is left of either."""

    path: str
    """Its path from the storage root."""
    sizes: dict[str, int] = field(default_factory=dict)
    """The size of each of its files, by the file's path from the root."""
    modified: float = 0.0
    manifest: Manifest | None = None
    job: Job | None = None
    damage: DamagedError | None = None
    """What is wrong with its manifest, if that cannot be read."""
    old_tars: list[File] = field(default_factory=list)
    """For a training history, the tars with the images that have since left the data."""

    @property
    def kind(self) -> Kind | None:
        """The kind of folder. It is None for an output that another version of Tessera made."""
        return kind_at(self.path)

    def holds(self, kind: str) -> bool:
        """Tell whether it is a finished output of this kind."""
        return self.manifest is not None and self.manifest.kind == kind

    def files_named(self, root: str) -> list[str]:
        """Return the paths of the files that its manifest names, which may lie in other folders."""
        files = self.manifest.files.values() if self.manifest else ()
        return [storage.relative(file.url, root) for file in files]

    def source(self, name: str) -> str | None:
        """Return the path of an output that this one was made from."""
        return self.manifest.details.get("sources", {}).get(name) if self.manifest else None


def take_inventory(root: str) -> dict[str, Folder]:
    """List the root's folders by their paths, each with its manifest or its job's description."""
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
            if folder.manifest and folder.holds("exposure"):
                with contextlib.suppress(DamagedError):  # The next run makes it again.
                    folder.old_tars = removed_tars(folder.manifest, root)
        elif f"{folder.path}/job.json" in folder.sizes:
            # A run writes the description anew, and a job without one is as good as abandoned.
            with contextlib.suppress(ValueError, TypeError, KeyError):
                folder.job = Job.read(storage.join(root, folder.path, "job.json"))

    list(fetch.concurrently(read, found.values()))
    # A folder of no known kind and with no manifest of ours is somebody else's.
    return {path: each for path, each in found.items() if each.kind or each.manifest}


def _modified(info: Mapping[str, Any]) -> float:
    """Return when a file was written. If its file system does not say, it counts as new."""
    when = info.get("mtime") or info.get("LastModified") or datetime.datetime.now()
    return when.timestamp() if isinstance(when, datetime.datetime) else float(when)
