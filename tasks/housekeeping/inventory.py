"""What lies in a storage root, as the folders that are kept or removed whole."""

import datetime
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from infra import fetch, storage
from infra.manifest import MANIFEST, Manifest
from tasks.jobs.job import Job

KINDS = (
    *("jobs", "requests", "comparison", "scores", "samples", "evaluation", "bundles", "dalle"),
    *("tokenizers", "tokens", "codes", "vae", "imported"),
    *("shards/sources", "shards", "shards/parts", "shards/known"),
)
"""Each before those that it may depend on."""
_KEY = "[0-9a-f]{24}"
# Whatever has another form of name is not ours, or is too small to matter, and is never touched.
_FOLDER = re.compile(
    rf"(jobs/[a-z]+-{_KEY}|({'|'.join(KINDS)})/{_KEY})(?=/)|shards/known/known-[0-9a-f]+\.npy$"
)


@dataclass
class Folder:
    path: str
    """From the root."""
    sizes: dict[str, int] = field(default_factory=dict)
    """Of its files, by their paths from the root."""
    modified: float = 0.0
    manifest: Manifest | None = None
    job: Job | None = None

    @property
    def kind(self) -> str:
        return posixpath.dirname(self.path)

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
            paths += [storage.relative(details["origin"], root)] if "origin" in details else []
        return filter(None, (folder_of(f"{path}/") for path in paths))


def folder_of(path: str) -> str | None:
    match = _FOLDER.match(path)
    return match and match[0]


def take_inventory(root: str) -> dict[str, Folder]:
    fs, start = storage.filesystem(root)
    found: dict[str, Folder] = {}
    for top in dict.fromkeys(kind.partition("/")[0] for kind in KINDS):
        with storage.attempting("list", root):
            listing = fs.find(posixpath.join(start, top), detail=True)
        for name, info in listing.items():
            if own := folder_of(path := storage.relative(name, start)):
                folder = found.setdefault(own, Folder(own))
                folder.sizes[path] = info["size"]
                folder.modified = max(folder.modified, _modified(info))

    def read(folder: Folder) -> None:
        if f"{folder.path}/{MANIFEST}" in folder.sizes:
            folder.manifest = Manifest.find(storage.join(root, folder.path))
        elif f"{folder.path}/job.json" in folder.sizes:
            folder.job = Job.read(storage.join(root, folder.path, "job.json"))

    list(fetch.concurrently(read, found.values()))
    return found


def _modified(info: Mapping[str, Any]) -> float:
    """A file system that does not say has only new files."""
    when = info.get("mtime") or info.get("LastModified") or datetime.datetime.now()
    return when.timestamp() if isinstance(when, datetime.datetime) else float(when)
