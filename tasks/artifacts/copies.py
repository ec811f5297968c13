"""Putting a damaged file back from an intact copy of it.

Files are named after their content, and many are stored more than once. A model's weights, for
one, are also in its last checkpoint, in the registry, and among the imports of its children.
"""

import collections
import dataclasses
import posixpath
from collections.abc import Collection, Iterable, Iterator

from infra import storage
from infra.storage import integrity
from infra.storage.manifest import File
from infra.tracking import registry
from tasks.artifacts.bundles import BUNDLE_IN_MODEL
from tasks.artifacts.kinds import list_files
from tasks.artifacts.parts import OutputFolder


def restore_damaged(root: str, files: Iterable[File]) -> set[File]:
    """Check files, restore the damaged ones, and return those that have no intact copy."""
    return restore(root, integrity.damaged(files))


def restore(root: str, files: Collection[File]) -> set[File]:
    """Overwrite each file with an intact copy, and return those that have none."""
    if not files:
        return set()
    by_hash = collections.defaultdict(list)
    for path in list_files(root):
        # A stored file is called NAME-HASH.SUFFIX, with the first 16 digits of its SHA-256.
        short_hash = posixpath.splitext(path)[0].rpartition("-")[2]
        by_hash[short_hash].append(storage.join(root, path))
    lost = {file for file in files if not _restore_from(by_hash[file.sha256[:16]], file)}
    for url, file in _registered_copies(root, set(lost)):
        if file in lost and _restore_from([url], file):
            lost.remove(file)
    return lost


def _restore_from(urls: Iterable[str], file: File) -> bool:
    for url in urls:
        copy = dataclasses.replace(file, url=url)
        if url != file.url and not integrity.damaged([copy], thorough=True):
            storage.copy(url, file.url)
            return True
    return False


def _registered_copies(root: str, files: Collection[File]) -> Iterator[tuple[str, File]]:
    """Yield each registered copy of these files. The registry is asked only if a bundle has one."""
    if not files:
        return
    for bundle in OutputFolder(root, "bundle").finished():
        names = {each.sha256: name for name, each in bundle.files.items()}
        if not (wanted := [file for file in files if file.sha256 in names]):
            continue
        for version, uri in registry.bundles().items():
            if posixpath.basename(uri) == bundle.key:
                model = registry.download(version) / BUNDLE_IN_MODEL
                yield from ((str(model / names[file.sha256]), file) for file in wanted)
