"""What the folders of a storage root need of each other.

A folder is usually needed whole, with all that it was made from. Imports are the exception, since
each night's model starts from an import of the last one, and that chain must not keep a year of
weights. An import needs just the files that it names. It is itself needed whole only by what was
trained from it, unless it is of a published model, which would have to be fetched again.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from infra import storage
from tasks.artifacts.kinds import KINDS, folder_of, kind_at, path_in_root
from tasks.artifacts.published import is_published
from tasks.maintenance.inventory import Folder

_IMPORTED = KINDS["imported"]


@dataclass(frozen=True)
class Needs:
    root: str
    folders: dict[str, Folder]
    without_parent: Collection[str] = ()
    """The generators that no longer need the weights from which their training started."""

    def of(self, paths: Iterable[str]) -> set[str]:
        """Return these folders, and all that they need whole in turn."""
        needed: set[str] = set()
        waiting = set(paths)
        while new := (waiting & self.folders.keys()) - needed:
            needed |= new
            waiting = {other for path in new for other in self._whole(self.folders[path])}
            waiting.update(self._shortcuts(needed))
        return needed

    def files_of(self, paths: Iterable[str]) -> set[str]:
        """Return the files that these folders name, wherever they lie."""
        return {file for path in paths for file in self.folders[path].files_named(self.root)}

    def holders_of(self, paths: Iterable[str]) -> set[str]:
        """Return the folders in which those files lie."""
        return set(filter(None, map(folder_of, self.files_of(paths))))

    def with_by_products(self, paths: set[str]) -> set[str]:
        """Add the measurements, imports and finished jobs that are of no use without these."""
        found = set(paths)
        candidates = {
            path: {*self._whole(folder), *self.holders_of([path])}
            for path, folder in self.folders.items()
            if self.is_finished_job(folder)
            or (folder.manifest and folder.kind and folder.kind.is_disposable)
            or folder.holds("imported")
        }
        while new := {p for p, own in candidates.items() if not own.isdisjoint(found)} - found:
            found |= new
        return found

    def is_finished_job(self, folder: Folder) -> bool:
        """Tell whether this is the folder of a job whose output is complete."""
        output = folder.job and self.folders.get(f"{folder.job.kind}/{folder.job.key}")
        return bool(output and output.manifest)

    def _whole(self, folder: Folder) -> Iterator[str]:
        """Yield the folders that hold a folder's files, and those that it was made from."""
        paths = []
        if job := folder.job:  # Its checkpoints name files in its output, finished or not.
            sources = [] if self.is_finished_job(folder) else job.sources.values()
            paths += [storage.relative(uri, job.root) for uri in (job.output, *sources)]
        if folder.manifest:
            details = folder.manifest.details
            is_released = folder.path in self.without_parent
            named = details.get("sources", {}).items()
            paths += [path for name, path in named if not (is_released and name == "parent")]
            paths += [storage.relative(tar.url, self.root) for tar in folder.old_tars]
            if "output" in details:  # A source's history names the shards that it last made.
                paths.append(f"shards/{details['output']}")
            others = [path_in_root(details.get("origin", ""))]
            if not folder.holds("imported"):
                others += self.holders_of([folder.path])
            paths += [path for path in others if path and not self._only_lends_files(path)]
        return filter(None, (folder_of(f"{path}/") for path in paths))

    def _only_lends_files(self, path: str) -> bool:
        """Tell whether this is the import of an unpublished model, or what is left of one."""
        if kind_at(path) is not _IMPORTED or path not in self.folders:
            return False
        manifest = self.folders[path].manifest
        return manifest is None or not is_published(manifest.details["origin"])

    def _shortcuts(self, needed: set[str]) -> Iterator[str]:
        """Yield the folders that let a later run see that there is nothing to do, or little."""
        captions = {
            manifest.inputs["captions"]
            for path in needed
            if (manifest := self.folders[path].manifest) and manifest.kind == "tokens"
        }
        for folder in self.folders.values():
            if folder.manifest is None or folder.kind is None or folder.path in needed:
                continue
            if folder.holds("request"):
                has_parent = folder.source("parent") is None or folder.source("parent") in needed
                helps = has_parent and folder.manifest.inputs["captions"] in captions
            elif folder.kind.measures:
                helps = folder.source(folder.kind.measures) in needed and not folder.source("rival")
            elif folder.holds("shard-source"):
                helps = not needed.isdisjoint(self.holders_of([folder.path]))
            else:
                helps = False
            if helps:
                yield folder.path
