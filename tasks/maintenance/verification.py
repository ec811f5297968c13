"""Checking a storage root and its registered models against their checksums, and mending them."""

import contextlib
import posixpath
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from infra import storage, tracking
from infra.errors import UserError
from infra.progress import console
from infra.storage import fetch, integrity, leases
from infra.storage.manifest import MANIFEST, DamagedError, File, Manifest
from infra.tracking import registry
from infra.tracking.registry import Version
from infra.tracking.serving_guard import guard_old_versions
from models.errors import ModelError
from tasks.artifacts.bundles import select
from tasks.artifacts.copies import restore
from tasks.artifacts.keys import from_json
from tasks.artifacts.kinds import KINDS, folder_of, kind_at, list_files, source
from tasks.artifacts.lineage import follow_storage
from tasks.artifacts.migrations.commit_keys import keying_for
from tasks.artifacts.outputs import discard, discard_damaged, without_optional
from tasks.data.config import DataConfig
from tasks.data.ingest.sharding import shard_dataset
from tasks.data.shards import ShardSet
from tasks.inference.publishing import registered
from tasks.stages.curate.config import CurateConfig
from tasks.stages.curate.curation import Curation
from tasks.stages.encode.encoding import Encoding
from tasks.stages.encode.on_ray import encode_on_ray

_LOST = "lost"


@dataclass
class _Report:
    """What a verification has found so far."""

    problems: dict[str, str] = field(default_factory=dict)
    """What is wrong with each damaged file, by its URL."""
    outcomes: dict[str, str] = field(default_factory=dict)
    """What the repair did about each."""
    checked: set[File] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)

    def record(self, files: Collection[File], outcome: str) -> None:
        self.outcomes |= {file.url: outcome for file in files}


def verify(root: str, repair: bool = False, only: str | None = None) -> dict[str, Any]:
    """Check every file that a manifest or a registered version names, or `only` one URL."""
    if not storage.exists(root):
        raise UserError(f"There is no storage at {root}.")
    report = _Report()
    with leases.running(root, "verify", console.print) if repair else contextlib.nullcontext():
        outputs = _read_manifests(root, report, repair, only)
        _verify_outputs(root, outputs, report, repair, only)
        versions = {} if only in report.problems else _versions_of(outputs)
        _verify_versions(versions, report, repair, only)
        if repair and only is None:
            follow_storage(root)
            if versions:  # They must ask for the password when they are served.
                names = {version.name for version in versions}
                guard_old_versions(tracking.client(), report.notes.append, names)
    rows = [
        {"url": url, "problem": problem, "outcome": report.outcomes.get(url)}
        for url, problem in sorted(report.problems.items())
    ]
    return {
        "storage": root,
        "files": len(report.checked),
        "bytes": sum(file.size for file in report.checked),
        "damaged": rows,
        "intact": all(row["outcome"] not in (None, _LOST) for row in rows),
        "notes": report.notes,
    }


def _verify_outputs(
    root: str, outputs: list[Manifest], report: _Report, repair: bool, only: str | None
) -> None:
    files = {file for each in outputs for file in each.files.values() if only in (None, file.url)}
    report.checked |= files
    problems = integrity.damaged(files, thorough=True)
    # A run that is going deletes its older checkpoints, which is no damage.
    harmed = [each for each in _outputs_with(outputs, problems) if Manifest.find(each.uri) == each]
    damaged = {file for each in harmed for file in each.files.values() if file in problems}
    report.problems |= {file.url: problems[file] for file in damaged}
    if repair:
        _repair(root, harmed, damaged, report)


def _versions_of(outputs: list[Manifest]) -> dict[Version, Manifest]:
    """Return the versions that were registered from this root, each with its bundle."""
    bundles = {each.key: each for each in outputs if each.kind == "bundle"}
    places = registry.bundles().items() if bundles else ()
    return {
        version: bundle
        for version, uri in places
        if (bundle := bundles.get(posixpath.basename(uri)))
    }


def _read_manifests(root: str, report: _Report, repair: bool, only: str | None) -> list[Manifest]:
    """Return the root's finished outputs, and report the manifests that cannot be read."""

    def read(path: str) -> Manifest | None:
        uri = storage.join(root, posixpath.dirname(path))
        try:
            return Manifest.find(uri)
        except DamagedError as error:
            # In a folder of no known kind, it may be another program's file.
            if kind_at(folder_of(path) or "") and only in (None, error.url):
                report.problems[error.url] = error.problem
                if repair:
                    discard(uri)
                    report.outcomes[error.url] = "set aside, for the next run to make again"
            return None

    paths = [path for path in list_files(root) if path.endswith(f"/{MANIFEST}") and folder_of(path)]
    return list(filter(None, fetch.concurrently(read, paths)))


def _outputs_with(outputs: list[Manifest], files: Collection[File]) -> Iterator[Manifest]:
    return (each for each in outputs if any(file in files for file in each.files.values()))


def _repair(root: str, outputs: list[Manifest], damaged: set[File], report: _Report) -> None:
    """Mend the damaged files, by the cheapest remedy first. Training is left for a run to do."""
    lost = restore(root, damaged)
    report.record(damaged - lost, "restored from a copy")
    for kind, remake in _REMEDIES.items():
        for output in outputs:
            if output.kind == kind and not lost.isdisjoint(output.files.values()):
                try:
                    remake(root, output)
                except (UserError, ModelError) as error:
                    report.notes.append(f"{output.uri} cannot be made again. {error}")
                    continue
                remaining = restore(root, integrity.damaged(lost))
                report.record(lost - remaining, "made again")
                lost = remaining
    report.record(lost, "dropped, since no model depends on it")
    current = filter(None, (Manifest.find(each.uri) for each in outputs))  # Some are new by now.
    for output in _outputs_with(list(current), lost):
        missed = lost.intersection(output.files.values())
        is_own = any(posixpath.dirname(file.url) == output.uri for file in missed)
        if is_own and output.kind in KINDS and KINDS[output.kind].is_disposable:
            discard(output.uri)
        elif not without_optional(output, lost):  # Its manifest stays, since lineage reads it.
            report.record(missed, _LOST)


def _shard_again(root: str, shards: Manifest) -> None:
    """Shard the source again. The same images give the same tars, to restore from."""
    config = from_json(DataConfig, shards.details["config"])
    shard_dataset(config, root, views="views" in shards.settings)


def _curate_again(root: str, curated: Manifest) -> None:
    if (shards := source(curated, "shards")) is None:
        raise UserError("Its shards are gone.")
    data = from_json(DataConfig, curated.details["config"])
    with keying_for(root):
        curation = Curation.of(data, from_json(CurateConfig, curated.details["curate"]))
        curation.run(root, None if "views" in shards.settings else ShardSet(shards))


def _encode_again(root: str, tokens: Manifest) -> None:
    shards = source(tokens, "shards")
    vae = source(tokens, "vae")
    if shards is None or vae is None:
        raise UserError("Its shards or its VAE are gone.")
    encoding = Encoding(ShardSet(shards), vae, root, "mirrored" in tokens.inputs)
    discard_damaged([order.output.uri for order in encoding.orders.values()])
    encode_on_ray(encoding)


_REMEDIES = {"shards": _shard_again, "curated": _curate_again, "tokens": _encode_again}


def _verify_versions(
    versions: dict[Version, Manifest], report: _Report, repair: bool, only: str | None
) -> None:
    """Check the copy of its bundle that MLflow keeps for each version."""
    for version, bundle in versions.items():
        folder = registered.folder_of_version(version)
        if folder is None:
            report.notes.append(
                f"{version.uri} is not checked: only MLflow's server has its files."
            )
            continue
        if only and not only.startswith(f"{folder}/"):
            continue
        is_whole_model = registry.find(version.name, bundle.key) == version
        files = bundle.files if is_whole_model else select(bundle.files, "vae")
        report.checked.update(registered.registered_files(folder, files))
        problems = registered.problems_of(folder, files, thorough=True)
        report.problems |= problems
        if problems and repair:
            try:
                registered.rewrite(folder, files, bundle.details["sampling"])
                report.outcomes |= dict.fromkeys(problems, "restored from a copy")
            except DamagedError:
                report.outcomes |= dict.fromkeys(problems, _LOST)
