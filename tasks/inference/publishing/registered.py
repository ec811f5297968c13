"""Checking and restoring the copy of a model that MLflow keeps for a registered version."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from infra import storage
from infra.errors import UserError
from infra.storage import integrity
from infra.storage.manifest import File
from infra.tracking import registry
from infra.tracking.registry import Version
from tasks.artifacts.bundles import BUNDLE_IN_MODEL, write_bundle
from tasks.artifacts.stored_models import find_model

_DESCRIPTION = "MLmodel"
_BUCKETS = ("gs://", "s3://")


def folder_of_version(version: Version) -> str | None:
    """Return where a version's files are, or None if only MLflow's server reaches them."""
    folder = registry.location(version)
    return folder if folder.startswith(("/", *_BUCKETS)) else None


def registered_files(folder: str, files: Mapping[str, File]) -> list[File]:
    """Return a bundle's files as they should lie in a registered model's folder."""
    return [
        dataclasses.replace(file, url=storage.join(folder, BUNDLE_IN_MODEL, name))
        for name, file in files.items()
    ]


def share_files(version: Version, files: Mapping[str, File]) -> None:
    """Replace a new version's copies of these files by hard links, where they are on one disk.

    MLflow needs a folder that holds the whole model, and a link gives it that without taking room.
    Tessera never writes into a stored file, and deleting one of the names leaves the other whole.
    """
    folder = folder_of_version(version)
    if folder is None or not storage.is_local(folder):
        return
    for file, copy in zip(files.values(), registered_files(folder, files), strict=True):
        if storage.is_local(file.url):
            # The copy stays if they are on two disks, or on a file system that has no links.
            with contextlib.suppress(OSError), storage.replacing(Path(copy.url)) as link:
                link.hardlink_to(storage.absolute(file.url))


def problems_of(folder: str, files: Mapping[str, File], thorough: bool = False) -> dict[str, str]:
    """Return what is wrong with a registered model that should hold these files, by URL."""
    expected = registered_files(folder, files)
    damaged = integrity.damaged(expected, thorough=thorough)
    problems = {file.url: problem for file, problem in damaged.items()}
    description = storage.join(folder, _DESCRIPTION)
    if not storage.exists(description):
        problems[description] = "is missing"
    bundle = storage.join(folder, BUNDLE_IN_MODEL)
    try:
        is_listed = set(find_model(bundle).files.values()) == set(expected)
    except UserError:
        is_listed = False
    if not is_listed:
        problems[storage.join(bundle, "bundle.json")] = "is missing or damaged"
    return problems


def rewrite(folder: str, files: Mapping[str, File], sampling: Mapping[str, Any]) -> None:
    """Write a model's bundle again. Its code is replaced only if the whole model is gone."""
    from tasks.inference.publishing.packaging import save_model

    with tempfile.TemporaryDirectory() as temporary:
        model = Path(temporary)
        if storage.exists(storage.join(folder, _DESCRIPTION)):
            write_bundle(files, sampling, model / BUNDLE_IN_MODEL)
        else:
            model = save_model(files, sampling, model)
        paths = [path for path in model.rglob("*") if path.is_file()]
        # The description goes last, since it is what marks the model as whole.
        for path in sorted(paths, key=lambda path: path.name == _DESCRIPTION):
            storage.upload(path, storage.join(folder, path.relative_to(model).as_posix()))


def restore_version(
    version: Version, files: Mapping[str, File], sampling: Mapping[str, Any]
) -> bool:
    """Mend a version that lies on this machine from its files in storage, and say if it had to."""
    folder = folder_of_version(version)
    if folder is None or not storage.is_local(folder) or not problems_of(folder, files):
        return False
    rewrite(folder, files, sampling)
    return True
