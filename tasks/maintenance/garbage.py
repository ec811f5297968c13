"""Finding what nothing needs, in a storage root and among MLflow's files, and removing it."""

import contextlib
import posixpath
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from infra import storage, tracking
from infra.errors import FullDiskError, InterruptedRunError, StorageError, UserError
from infra.storage import leases
from infra.storage.manifest import MANIFEST
from infra.tracking import logged_models
from tasks.artifacts.kinds import CLAIM, KINDS, root_of
from tasks.artifacts.lineage import follow_storage
from tasks.maintenance import deletion
from tasks.maintenance.deletion import Registered
from tasks.maintenance.inventory import Folder, take_inventory
from tasks.maintenance.needs import Needs
from tasks.maintenance.retention import Retention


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
            manifest = f"{path}/{MANIFEST}"
            yield manifest, path if path in self.sizes else manifest, size
        for path, size in self.sizes.items():
            if path not in self.finished_jobs and not path.endswith(f"/{MANIFEST}"):
                yield path, path, size - self.manifests.get(path, 0)


def collect(
    root: str, keep_days: float, remove: bool, retention: Retention | None = None
) -> dict[str, Any]:
    """List what nothing needs, with its sizes, and remove it if asked to.

    No version is deleted unless there is a rule of `retention`.
    """
    if keep_days < 0:
        raise UserError(f"The days to keep are 0 or more, not {keep_days}.")
    if not storage.exists(root):
        raise UserError(f"There is no storage at {root}.")
    going = retention.expired(root, keep_days) if retention else []
    notes = []
    if going and _live_runs(root):  # One may be training from such a version, or measuring it.
        notes.append(f"{len(going):,} old versions are kept until no run is going.")
        going = []
    with tracking.only_reading():
        models = _unused_models(going, notes, only_theirs=False)
    if remove:
        plan = _remove_garbage(root, keep_days, going)
        _remove_models(models, notes)
    else:
        plan = _make_plan(root, keep_days, going, will_detach=True)
    garbage_bytes = sum(plan.sizes.values())
    return {
        "storage": root,
        "removed": remove,
        "versions": [each.version.uri for each in going],
        "garbage": plan.sizes,
        "bytes": garbage_bytes,
        "bytes_kept": plan.total_bytes - garbage_bytes,
        "mlflow_models": list(models),
        "mlflow_bytes": sum(models.values()),
        "notes": [*plan.notes, *notes],
    }


def delete_versions(uris: Sequence[str], force: bool = False) -> dict[str, Any]:
    """Delete versions, with MLflow's files and whatever in storage only they need."""
    going = deletion.choose(uris, force)
    notes = [
        f"{each.version.uri} was where `models rollback` would have returned to."
        for each in going
        if each.is_rollback_target
    ]
    models = _unused_models(going, notes, only_theirs=True)
    roots = {each: root_of(each.bundle) or "" for each in going}
    num_bytes = 0
    for root in dict.fromkeys(roots.values()):
        own = [each for each in going if roots[each] == root]
        if root and storage.exists(root):
            plan = _remove_garbage(root, None, own)
            num_bytes += sum(plan.sizes.values())
            notes += plan.notes
        else:
            deletion.delete(own)
            notes.append(f"There is no storage at {root}. If it has moved, run `tessera gc` there.")
    _remove_models(models, notes)
    deleted = [each.version.uri for each in going]
    return {"deleted": deleted, "bytes": num_bytes + sum(models.values()), "notes": notes}


def _unused_models(
    going: Collection[Registered], notes: list[str], only_theirs: bool
) -> dict[str, int]:
    """Return the bytes in each logged model that no version has or will have, by its ID."""
    if not tracking.exists():
        return {}
    try:
        models = logged_models.unused({each.version for each in going}, only_theirs)
        return {each.model_id: logged_models.size(each) for each in models}
    except StorageError as error:  # The storage may well be in reach when MLflow's bucket is not.
        notes.append(f"MLflow's files of deleted versions stay for now. {error}")
        return {}


def _remove_models(models: dict[str, int], notes: list[str]) -> None:
    """Remove logged models, and leave in `models` only those that are gone."""
    for model_id in list(models):
        try:
            logged_models.remove(model_id, run_folders=KINDS)
        except StorageError as error:
            notes.append(f"{error} A later `tessera gc --remove` tries again.")
            del models[model_id]


def _remove_garbage(root: str, keep_days: float | None, going: Collection[Registered]) -> _Plan:
    """Delete the versions and remove the garbage under the collector's lease. Return what went.

    On a full disk even the lease cannot be written, and just enough is removed first to make room.
    """
    freed: Counter[str] = Counter()
    with contextlib.ExitStack() as stack:
        has_lease = _take_lease(root, stack)
        if not has_lease:
            plan = _make_plan(root, keep_days)
            for path, entry, size in plan.steps():
                # A run cannot write its lease either, unless something else has made room.
                if not _live_runs(root) <= plan.runs:
                    break
                storage.remove(storage.join(root, path))
                freed[entry] += size
                has_lease = _take_lease(root, stack)
                if has_lease:
                    break
        has_lease = has_lease or _take_lease(root, stack)
        if going and not has_lease:
            raise FullDiskError(f"{root} has no room for a lease. Try `tessera gc --remove` first.")
        if going and keep_days is not None and _live_runs(root):  # Only the lease keeps runs out.
            raise InterruptedRunError("A run has just begun, so no version was deleted. Try later.")
        folders = _sound_inventory(root)
        if has_lease and _prepare(root, folders, going):
            folders = _sound_inventory(root)
        deletion.delete(going)
        # This plan is made anew, since a run may have begun before the lease was taken.
        plan = _make_plan(root, keep_days, going, folders=folders)
        plan.total_bytes += freed.total()
        if has_lease:
            for path, entry, size in plan.steps():
                storage.remove(storage.join(root, path))
                freed[entry] += size
        leases.remove_lapsed(root)
    # The registry's disk may still be full, which SQLite reports in several ways. Nothing is lost
    # by that, since the next run does this too.
    with contextlib.suppress(Exception):
        if tracking.exists():
            follow_storage(root)
            deletion.point_vaes_at(deletion.registered_versions(), folders)
    in_order = dict.fromkeys([*plan.sizes, *freed])
    plan.sizes = {path: freed[path] for path in in_order if path in freed}
    return plan


def _prepare(root: str, folders: dict[str, Folder], going: Collection[Registered]) -> bool:
    """Detach the children of deleted versions, and return whether there were any."""
    with tracking.only_reading():
        children = _children(Needs(root, folders), _staying(going), going)
    deletion.detach(root, children)
    return bool(children)


def _children(
    needs: Needs, staying: Collection[Registered], going: Collection[Registered]
) -> set[str]:
    """Find the generators to detach. What another registry may have is left as it is."""
    children = deletion.children_to_detach(needs.folders, staying, going)
    if not children:
        return children
    foreign = {needs.folders[path].source("dalle") for path in _foreign_bundles(needs.folders)}
    return children - (foreign - deletion.generators_of(staying, needs.folders))


def _staying(going: Collection[Registered]) -> list[Registered]:
    versions = {each.version for each in going}
    return [each for each in deletion.registered_versions() if each.version not in versions]


def _take_lease(root: str, stack: contextlib.ExitStack) -> bool:
    """Hold the collector's lease until `stack` closes. Return False if there is no room for it."""
    try:
        stack.enter_context(leases.holding(root, "collector"))
    except FullDiskError:
        return False
    return True


def _live_runs(root: str) -> set[tuple[str, float]]:
    return {(run.name, run.started) for run in leases.live(root, "run")}


def _sound_inventory(root: str) -> dict[str, Folder]:
    folders = take_inventory(root)
    for folder in folders.values():
        if folder.damage:  # There is no telling what it needs.
            raise folder.damage
    return folders


def _make_plan(
    root: str,
    keep_days: float | None,
    going: Collection[Registered] = (),
    folders: dict[str, Folder] | None = None,
    will_detach: bool = False,
) -> _Plan:
    """Find the garbage. This writes nothing anywhere, so that it works on a full disk.

    Args:
        root: The storage root.
        keep_days: Keep what is newer. With None, keep all but what goes with the versions.
        going: The versions that count as deleted.
        folders: The root's inventory, if it has just been taken.
        will_detach: Plan as if the children of deleted versions had been detached.
    """
    runs = _live_runs(root)
    folders = _sound_inventory(root) if folders is None else folders
    before = Needs(root, folders)
    with tracking.only_reading():
        staying = _staying(going)
        foreign = list(_foreign_bundles(folders))
        detached = _children(before, staying, going) if will_detach else set()
    unknown = [each.path for each in folders.values() if each.kind is None]
    notes = []
    if foreign:
        notes.append(f"{len(foreign)} bundles are kept since another registry may have them.")
    if unknown:
        notes.append(f"{len(unknown)} outputs are kept since their kind is not known.")

    # A VAE's version keeps its own training, and not the first model that used it.
    bundles = [each.path for each in staying if not each.is_vae]
    roots = [*bundles, *deletion.vaes_of(staying, folders), *foreign, *unknown]
    released = deletion.without_parent(folders, staying, detached)
    needs = Needs(root, folders, released - before.of(foreign))
    cutoff = 0.0 if keep_days is None else time.time() - 86400 * keep_days
    recent = set(_recent(needs, min([cutoff, *(started for _, started in runs)])))
    if going:  # What is theirs alone goes with them, however new it is.
        theirs = before.of([*roots, *(each.path for each in going if not each.is_vae)])
        theirs |= before.holders_of(theirs) | set(_imports_of(going, folders))
        recent -= needs.with_by_products(theirs - needs.of(roots))
    needed = needs.of([*roots, *recent])
    garbage = [each for each in folders.values() if each.path not in needed]
    notes += _weights_that_stay(going, needs, needed)
    sizes: dict[str, int] = {}
    if runs:  # There is no telling which outputs they will find and use.
        names = ", ".join(sorted({name for name, _ in runs}))
        notes.append(f"Only finished jobs' folders can go while runs are going: {names}.")
        garbage = [each for each in garbage if needs.is_finished_job(each)]
    elif keep_days is not None:
        sizes = _old_tables(root, folders, needed)
    order: list[object] = list(KINDS.values())  # They are listed, and removed, kind by kind.
    garbage.sort(key=lambda each: (order.index(each.kind), each.path))
    borrowed = needs.files_of(needed)
    for each in garbage:
        if borrowed.isdisjoint(each.sizes):
            sizes[each.path] = sum(each.sizes.values())
        else:
            sizes |= {file: size for file, size in each.sizes.items() if file not in borrowed}
    manifests = {
        each.path: each.sizes[f"{each.path}/{MANIFEST}"] for each in garbage if each.manifest
    }
    total_bytes = sum(size for each in folders.values() for size in each.sizes.values())
    finished_jobs = [each.path for each in garbage if needs.is_finished_job(each)]
    return _Plan(sizes, manifests, finished_jobs, total_bytes, runs, notes)


def _imports_of(versions: Collection[Registered], folders: dict[str, Folder]) -> Iterator[str]:
    uris = {each.version.uri for each in versions}
    for folder in folders.values():
        if folder.manifest and folder.manifest.details.get("origin") in uris:
            yield folder.path


def _weights_that_stay(
    going: Collection[Registered], needs: Needs, needed: set[str]
) -> Iterator[str]:
    """Say of each deleted version if its generator's weights are not freed."""
    manifests = filter(None, (needs.folders[path].manifest for path in needed))
    kept = {file.sha256 for each in manifests for file in each.files.values()} if going else ()
    for each in going:
        bundle = needs.folders[each.path].manifest if each.path in needs.folders else None
        files = bundle.files.items() if bundle and not each.is_vae else ()
        own = [f for n, f in files if n.startswith("transformer") and n.endswith(".safetensors")]
        if own and all(file.sha256 in kept for file in own):
            yield (
                f"The weights of {each.version.uri} stay, since another model has them or was just "
                "trained from them. `tessera gc` frees them once that is no longer needed."
            )


def _foreign_bundles(folders: dict[str, Folder]) -> Iterator[str]:
    """Yield the bundles that another registry may have, since a team may share a bucket."""
    for folder in folders.values():
        if not folder.holds("bundle"):
            continue
        names = map(posixpath.basename, folder.sizes)
        claims = [name.removeprefix(CLAIM) for name in names if name.startswith(CLAIM)]
        if not claims or not tracking.exists() or not all(map(_is_our_claim, claims)):
            yield folder.path


def _is_our_claim(claim: str) -> bool:
    mark = tracking.registry_mark()
    return claim.endswith(mark) and bool(tracking.find_run(claim.removesuffix(mark)))


def _recent(needs: Needs, cutoff: float) -> Iterator[str]:
    """Yield the folders that were written to since `cutoff`, or whose job may be running.

    A job on a TPU slice outlives a killed flow, and so its lease. Its heartbeat shows it.
    """
    beating = min(cutoff, time.time() - leases.LAPSE_SECONDS)
    for folder in needs.folders.values():
        may_run = folder.job and not needs.is_finished_job(folder)
        if folder.modified >= (beating if may_run else cutoff):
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
