"""Which folders of a storage root are needed, and removing the rest."""

import contextlib
import posixpath
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from infra import storage, tracking
from infra.errors import FullDiskError, UserError
from infra.storage import leases
from infra.storage.manifest import MANIFEST
from infra.tracking import registry
from tasks.artifacts.kinds import CLAIM, KINDS, folder_of, path_in_root
from tasks.artifacts.lineage import follow_storage
from tasks.maintenance.inventory import Folder, take_inventory


@dataclass
class _Plan:
    """What can be removed from a storage root, as it was at one moment."""

    sizes: dict[str, int]
    """The bytes in each folder or file that nothing needs."""
    manifests: dict[str, int]
    """The bytes in the manifest of each of those folders that has one."""
    finished_jobs: list[str]
    total_bytes: int
    runs: set[tuple[str, float]]
    """The name and the start of each run that was going."""
    notes: list[str]

    def steps(self) -> Iterator[tuple[str, str, int]]:
        """Yield each path to remove, the entry of `sizes` that it is part of, and its bytes.

        This may be cut short. So finished jobs go while their outputs still show that they are
        finished, and manifests go before files, which leaves no output without its parts.
        """
        for path in self.finished_jobs:
            yield path, path, self.sizes[path]
        for path, size in self.manifests.items():
            yield f"{path}/{MANIFEST}", path, size
        for path, size in self.sizes.items():
            if path not in self.finished_jobs:
                yield path, path, size - self.manifests.get(path, 0)


def collect(root: str, keep_days: float, remove: bool) -> dict[str, Any]:
    """List the paths that nothing needs, with their sizes, and remove them if asked to."""
    if keep_days < 0:
        raise UserError(f"The days to keep are 0 or more, not {keep_days}.")
    if not storage.exists(root):
        raise UserError(f"There is no storage at {root}.")
    plan = _remove_garbage(root, keep_days) if remove else _make_plan(root, keep_days)
    garbage_bytes = sum(plan.sizes.values())
    return {
        "storage": root,
        "removed": remove,
        "garbage": plan.sizes,
        "bytes": garbage_bytes,
        "bytes_kept": plan.total_bytes - garbage_bytes,
        "notes": plan.notes,
    }


def _remove_garbage(root: str, keep_days: float) -> _Plan:
    """Remove it under the collector's lease, and return what was removed.

    On a full disk even the lease cannot be written, and just enough is removed first to make room.
    """
    freed: Counter[str] = Counter()
    with contextlib.ExitStack() as stack:
        has_lease = _take_lease(root, stack)
        plan = _make_plan(root, keep_days)
        if not has_lease:
            for path, entry, size in plan.steps():
                # A run cannot write its lease either, unless something else has made room.
                if not _live_runs(root) <= plan.runs:
                    break
                storage.remove(storage.join(root, path))
                freed[entry] += size
                has_lease = _take_lease(root, stack)
                if has_lease:
                    break
            plan = _make_plan(root, keep_days)  # A run may have begun before the lease was taken.
        plan.total_bytes += freed.total()
        if has_lease or _take_lease(root, stack):
            for path, entry, size in plan.steps():
                storage.remove(storage.join(root, path))
                freed[entry] += size
        leases.remove_lapsed(root)
    # The registry's disk may still be full, which SQLite reports in several ways. Nothing is lost
    # by that, since the next run does this too.
    with contextlib.suppress(Exception):
        if tracking.exists():
            follow_storage(root)
    in_order = dict.fromkeys([*plan.sizes, *freed])
    plan.sizes = {path: freed[path] for path in in_order if path in freed}
    return plan


def _take_lease(root: str, stack: contextlib.ExitStack) -> bool:
    """Hold the collector's lease until `stack` closes. Return False if there is no room for it."""
    try:
        stack.enter_context(leases.holding(root, "collector"))
    except FullDiskError:
        return False
    return True


def _live_runs(root: str) -> set[tuple[str, float]]:
    return {(run.name, run.started) for run in leases.live(root, "run")}


def _make_plan(root: str, keep_days: float) -> _Plan:
    """Find the garbage. This writes nothing anywhere, so that it works on a full disk."""
    runs = _live_runs(root)
    folders = take_inventory(root)
    for folder in folders.values():
        if folder.damage:  # There is no telling what it needs.
            raise folder.damage
    with tracking.only_reading():
        registered = list(_registered_bundles())
        foreign = list(_foreign_bundles(folders))
    unknown = [each.path for each in folders.values() if each.kind is None]
    notes = []
    if foreign:
        notes.append(f"{len(foreign)} bundles are kept since another registry may have them.")
    if unknown:
        notes.append(f"{len(unknown)} outputs are kept since their kind is not known.")

    cutoff = min([time.time() - 86400 * keep_days, *(started for _, started in runs)])
    needed = _needed(root, folders, [*registered, *foreign, *unknown, *_recent(folders, cutoff)])
    garbage = [each for each in folders.values() if each.path not in needed]
    sizes: dict[str, int] = {}
    if runs:  # There is no telling which outputs they will find and use.
        names = ", ".join(sorted({name for name, _ in runs}))
        notes.append(f"Only finished jobs' folders can go while runs are going: {names}.")
        garbage = [each for each in garbage if _is_finished(each, folders)]
    else:
        sizes = _old_tables(root, folders, needed)
    order: list[object] = list(KINDS.values())  # They are listed, and removed, kind by kind.
    garbage.sort(key=lambda each: (order.index(each.kind), each.path))
    sizes |= {each.path: sum(each.sizes.values()) for each in garbage}
    manifests = {
        each.path: each.sizes[f"{each.path}/{MANIFEST}"] for each in garbage if each.manifest
    }
    total_bytes = sum(size for each in folders.values() for size in each.sizes.values())
    finished_jobs = [each.path for each in garbage if _is_finished(each, folders)]
    return _Plan(sizes, manifests, finished_jobs, total_bytes, runs, notes)


def _registered_bundles() -> Iterator[str]:
    """Yield the registered bundles' paths from the root, which hold even if it was moved."""
    bundles = registry.bundles() if tracking.exists() else {}
    return filter(None, map(path_in_root, bundles.values()))


def _foreign_bundles(folders: dict[str, Folder]) -> Iterator[str]:
    """Yield the bundles that another registry may have, since a team may share a bucket."""
    for folder in folders.values():
        if not folder.holds("bundle"):
            continue
        names = map(posixpath.basename, folder.sizes)
        runs = [name.removeprefix(CLAIM) for name in names if name.startswith(CLAIM)]
        if not runs or not tracking.exists() or not all(map(tracking.find_run, runs)):
            yield folder.path


def _recent(folders: dict[str, Folder], cutoff: float) -> Iterator[str]:
    """Yield the folders that were written to since `cutoff`, or whose job may be running.

    A job on a TPU slice outlives a killed flow, and so its lease. Its heartbeat shows it.
    """
    beating = min(cutoff, time.time() - leases.LAPSE_SECONDS)
    for folder in folders.values():
        may_run = folder.job and not _is_finished(folder, folders)
        if folder.modified >= (beating if may_run else cutoff):
            yield folder.path


def _is_finished(folder: Folder, folders: dict[str, Folder]) -> bool:
    """Tell whether this is the folder of a job whose output is complete."""
    output = folder.job and folders.get(f"{folder.job.kind}/{folder.job.key}")
    return bool(output and output.manifest)


def _needed(root: str, folders: dict[str, Folder], roots: Iterable[str]) -> set[str]:
    """Return the folders in `roots`, and all that they need in turn."""
    needed: set[str] = set()
    waiting = set(roots)
    while new := (waiting & folders.keys()) - needed:
        needed |= new
        waiting = {other for path in new for other in folders[path].needs(root)}
        waiting.update(_shortcuts(root, folders, needed))
    return needed


def _shortcuts(root: str, folders: dict[str, Folder], needed: set[str]) -> Iterator[str]:
    """Yield the folders that let a later run see that there is nothing to do, or little."""
    captions = {
        manifest.inputs["captions"]
        for path in needed
        if (manifest := folders[path].manifest) and manifest.kind == "tokens"
    }
    for folder in folders.values():
        if folder.manifest is None or folder.kind is None or folder.path in needed:
            continue
        if folder.holds("request"):
            helps = folder.manifest.inputs["captions"] in captions
        elif folder.kind.measures:
            sources = folder.manifest.details["sources"]
            helps = sources[folder.kind.measures] in needed and "rival" not in sources
        else:
            tars = map(folder_of, folder.files_named(root))
            helps = folder.holds("shard-source") and not needed.isdisjoint(tars)
        if helps:
            yield folder.path


def _old_tables(root: str, folders: dict[str, Folder], needed: set[str]) -> dict[str, int]:
    """Return the sizes of the files that needed histories no longer name.

    A source's history is written again in the same folder whenever the source changes.
    """
    sizes: dict[str, int] = {}
    for path in sorted(needed):
        folder = folders[path]
        if folder.holds("shard-source"):
            current = {*folder.files_named(root), f"{folder.path}/{MANIFEST}"}
            sizes |= {file: size for file, size in folder.sizes.items() if file not in current}
    return sizes
