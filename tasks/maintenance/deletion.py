"""Deleting versions from the registry, after saving what the others need to know of them.

Every step before the deletion only adds, and every step after it is found again by `tessera gc`.
A kill at any moment therefore leaves each version either whole or deleted.
"""

import posixpath
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from infra import storage, tracking
from infra.errors import UserError
from infra.storage.manifest import Manifest
from infra.tracking import registry, standings
from infra.tracking.paging import all_versions
from infra.tracking.registry import BUNDLE_TAG, CHAMPION, REPLACED_TAG, Version
from models.config import ADAPTERS
from tasks.artifacts.bundles import content_digest, select, vae_digest
from tasks.artifacts.kinds import path_in_root
from tasks.artifacts.lineage import ANCESTORS, record_ancestors
from tasks.evaluation.held_out.training_history import history_of
from tasks.evaluation.promotion.record import count_try
from tasks.maintenance.inventory import Folder


@dataclass(frozen=True)
class Registered:
    """A version that Tessera registered, as it was at one moment."""

    version: Version
    key: str
    bundle: str
    """Where its bundle lay in storage."""
    created: float
    aliases: tuple[str, ...]
    is_rollback_target: bool

    @property
    def path(self) -> str:
        """Its bundle's path from the storage root, which holds even if that was moved."""
        return path_in_root(self.bundle) or ""

    @property
    def is_vae(self) -> bool:
        """A VAE's version names the bundle of the first whole model that had it."""
        return self.version.name.endswith("-vae") and self.key != posixpath.basename(self.bundle)

    @property
    def is_protected(self) -> bool:
        return bool(self.aliases) or self.is_rollback_target


def registered_versions() -> list[Registered]:
    """List the versions that Tessera registered, by name and then newest first."""
    if not tracking.exists():
        return []
    with tracking.naming_an_outage():
        records = {Version.of(each): each for each in all_versions(tracking.client(), None)}
    aliases = registry.aliases()
    champions = [Version(name, own[CHAMPION]) for name, own in aliases.items() if CHAMPION in own]
    targets = {
        Version(each.name, int(records[each].tags[REPLACED_TAG]))
        for each in champions
        if each in records and REPLACED_TAG in records[each].tags
    }
    found = [
        Registered(
            version,
            record.tags.get(tracking.KEY_TAG, ""),
            record.tags[BUNDLE_TAG],
            record.creation_timestamp / 1000,
            tuple(a for a, at in aliases.get(version.name, {}).items() if at == version.number),
            version in targets,
        )
        for version, record in records.items()
        if BUNDLE_TAG in record.tags
    ]
    return sorted(found, key=lambda each: (each.version.name, -each.version.number))


def choose(uris: Iterable[str], force: bool) -> list[Registered]:
    """Find the versions that a person has named, and refuse them all if one is in use."""
    asked = {registry.resolve(uri) for uri in uris}
    for name in {version.name for version in asked}:
        standings.follow_alias(name)
    found = [each for each in registered_versions() if each.version in asked]
    if others := asked.difference(each.version for each in found):
        raise UserError(f"Tessera did not register {others.pop().uri}. Delete it in MLflow.")
    for each in found:
        if each.aliases and not force:
            raise UserError(
                f"{each.version.uri} is @{' and @'.join(each.aliases)}, so nothing was deleted. "
                "Give the alias to another version first, or add --force."
            )
    return found


def vae_key(bundle: str) -> str | None:
    """Return the key under which a bundle's VAE is registered."""
    found = Manifest.find(bundle)
    return vae_digest(found) if found else None


def generators_of(versions: Iterable[Registered], folders: dict[str, Folder]) -> set[str]:
    """Return the paths of the trainings that made these versions."""
    bundles = (folders[each.path] for each in versions if each.path in folders and not each.is_vae)
    paths = {path for bundle in bundles if (path := bundle.source("dalle")) in folders}
    # A checkpoint that was chosen among several names the training that it is from.
    trainings = {folders[path].source("training") for path in paths if path}
    return {path for path in paths | trainings if path in folders and path}


def children_to_detach(
    folders: dict[str, Folder], staying: Collection[Registered], going: Collection[Registered]
) -> set[str]:
    """Find the generators whose parent is deleted or is about to be, and that do not say so yet."""
    bundles = [folders[each.path].manifest for each in going if each.path in folders]
    weights = {content_digest(select(bundle.files)) for bundle in bundles if bundle}
    going_uris = {each.version.uri for each in going}
    staying_uris = {each.version.uri for each in staying}
    ours = generators_of(staying, folders)
    going_too = generators_of(going, folders) - ours
    found = set()
    for path, folder in folders.items():
        if not (folder.manifest and folder.holds("dalle")) or ANCESTORS in folder.manifest.details:
            continue
        parent = folders.get(folder.source("parent") or "")
        if path in going_too or parent is None or parent.manifest is None:
            continue
        origin = parent.manifest.details["origin"]
        is_going = origin in going_uris or folder.manifest.inputs["parent"] in weights
        # Of a generator that is not ours, the parent may be in another registry.
        may_be_gone = path in ours and registry.is_registry_uri(origin)
        is_gone = may_be_gone and origin not in staying_uris and not registry.look_up(origin)
        if is_going or is_gone:
            found.add(path)
    return found


def detach(root: str, paths: Iterable[str]) -> None:
    """Store with each generator what comparisons and lineage would read from its ancestors."""
    for path in sorted(paths):
        dalle = Manifest.load(storage.join(root, path))
        history_of(dalle.uri, root, is_last_chance=True)
        record_ancestors(dalle)


def without_parent(
    folders: dict[str, Folder], staying: Iterable[Registered], detached: Collection[str]
) -> set[str]:
    """Find the generators that can do without the weights of their deleted parent.

    Adapters cannot. Neither can the newest version or one with an alias, since a night with no
    change to the data finds that there is nothing to do by way of that parent.
    """
    whole = [each for each in staying if not each.is_vae]
    newest = {each.version.name: each for each in reversed(whole)}
    in_use = [each for each in whole if each.aliases or each in newest.values()]
    found = set()
    for path in generators_of(whole, folders) - generators_of(in_use, folders):
        manifest = folders[path].manifest
        is_detached = manifest and (path in detached or ANCESTORS in manifest.details)
        if manifest and is_detached and not select(manifest.files, ADAPTERS):
            found.add(path)
    return found


def vaes_of(versions: Iterable[Registered], folders: dict[str, Folder]) -> list[str]:
    """Return the paths of the trainings that made the VAEs among these versions.

    A run that reuses a VAE has an output with the same weights. Keeping those would keep the
    shards of every night.
    """
    keys = {each.key for each in versions if each.is_vae}
    trainings = [
        each for each in folders.values() if each.holds("vae") and not each.source("reuse")
    ]
    return [each.path for each in trainings if each.manifest and vae_digest(each.manifest) in keys]


def point_vaes_at(staying: Collection[Registered], folders: dict[str, Folder]) -> None:
    """Give each VAE's version whose bundle is going that of a model which stays, if one has it."""
    whole = [each for each in staying if not each.is_vae]
    in_use = {each.bundle for each in whole}
    for vae in staying:
        if not vae.is_vae or vae.bundle in in_use:
            continue
        for each in whole:
            bundle = folders[each.path].manifest if each.path in folders else None
            if bundle and bundle.uri == each.bundle and vae_digest(bundle) == vae.key:
                registry.set_tag(vae.version, BUNDLE_TAG, each.bundle)
                break


def delete(versions: Collection[Registered]) -> None:
    """Take versions out of the registry. Their files are then garbage."""
    if not versions:
        return
    with tracking.lock(), tracking.naming_an_outage():
        for name in {each.version.name for each in versions}:
            standings.follow_alias(name)
            standings.remember_rollbacks(name)
        if changed := set(versions).difference(registered_versions()):
            uris = ", ".join(sorted(each.version.uri for each in changed))
            raise UserError(f"{uris} changed meanwhile, so nothing was deleted. Run it again.")
        # Children go before their parents, so that whatever a kill leaves has its ancestors.
        for each in sorted(versions, key=lambda each: -each.created):
            count_try(each.version)
            tracking.client().delete_model_version(each.version.name, str(each.version.number))
