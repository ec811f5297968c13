"""Finding a stage's output intact, or clearing the way for the stage to make it again."""

import dataclasses
from collections.abc import Callable, Collection

from infra import storage
from infra.storage import fetch, integrity
from infra.storage.manifest import MANIFEST, DamagedError, File, Manifest
from tasks.artifacts.copies import restore
from tasks.artifacts.kinds import KINDS, root_of

_FILES_NAMED = 3


def find_intact(
    uri: str, warn: Callable[[str], None] = lambda _: None
) -> tuple[Manifest | None, bool]:
    """Return the output at `uri`, and whether anything had or has to be done for it.

    Damaged files are restored from copies. If one has no copy, the output is discarded and None is
    returned, so the caller must go on to make it.
    """
    try:
        output = Manifest.find(uri)
    except DamagedError as error:
        warn(f"{error.url} {error.problem}. Making it again.")
        discard(uri)
        return None, True
    if output is None:
        return None, True
    if not (problems := integrity.damaged(output.files.values())):
        return output, False
    lost = restore(root_of(uri) or uri, problems)
    usable = without_optional(output, lost)
    found = [f"{file.url} {problem}." for file, problem in problems.items()]
    if len(found) > _FILES_NAMED:
        found[_FILES_NAMED:] = [f"{len(found) - _FILES_NAMED:,} more files are damaged."]
    remedy = "Going on without it." if lost else "Restored from a copy."
    warn(" ".join([*found, remedy if usable else "Making it again."]))
    if usable is None:
        discard(uri)
    return usable, True


def without_optional(output: Manifest, lost: Collection[File]) -> Manifest | None:
    """Commit the output without the lost files, or return None if it cannot do without them."""
    names = {name for name, file in output.files.items() if file in lost}
    if not names:
        return output
    if output.kind not in KINDS or not names.issubset(KINDS[output.kind].optional_files):
        return None
    files = {name: file for name, file in output.files.items() if name not in names}
    return dataclasses.replace(output, files=files).commit()


def discard_damaged(uris: Collection[str]) -> list[Manifest]:
    """Discard those of many small outputs that are not intact, and return the others."""

    def read(uri: str) -> Manifest | None:
        try:
            return Manifest.find(uri)
        except DamagedError:
            discard(uri)
            return None

    outputs = list(filter(None, fetch.concurrently(read, uris)))
    damaged = integrity.damaged(file for each in outputs for file in each.files.values())
    intact = []
    for output in outputs:
        if damaged.keys().isdisjoint(output.files.values()):
            intact.append(output)
        else:
            discard(output.uri)
    return intact


def discard(uri: str) -> None:
    """Make an output count as unfinished. Its files stay, and its manifest is kept aside."""
    url = storage.join(uri, MANIFEST)
    if (content := storage.read_if_there(url)) is not None:
        storage.write_bytes(f"{url}.discarded", content)
        storage.remove(url)
