"""Work that is done in parts, so that a run which was killed or given more data does only the rest.

A part's name is a hash of everything that decides its content, and the file that marks it as
finished is written last. Making a part twice is therefore harmless, and a part that is found can be
used as it is. `complete_parts` makes the missing parts of any layout. `OutputFolder` and
`commit_part` are the layout of parts under a storage root.

Accelerator hosts import this module, so it knows nothing of Ray. The caller says where workers run.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

from infra import storage
from infra.storage import fetch
from infra.storage.manifest import DamagedError, Manifest, store
from tasks.artifacts.kinds import output_uri

Part = TypeVar("Part")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Completed(Generic[Result]):
    results: list[Result]
    """One for each part, in the order of the parts."""
    num_made: int
    """How many this run made. The others were stored already."""


def complete_parts(
    parts: Iterable[Part],
    make_worker: Callable[[], Callable[[Part], Result]],
    *,
    spread: Callable[..., Iterator[Result]],
    find: Callable[[Part], Result | None] = lambda _: None,
    on_result: Callable[[Result], None] = lambda _: None,
) -> Completed[Result]:
    """Have workers make the parts that are not stored. If all are, no worker is started.

    Args:
        parts: What to make. It is read only a little ahead of the workers.
        make_worker: Runs once in each worker's process. The worker stores a part and describes it.
        spread: Runs the workers. It is a function of `infra.runtime.mapping`, such as
            `functools.partial(map_shards, use_gpu=True)`.
        find: Describes a stored part as its worker did, or returns None. It runs in this process,
            and is not needed if `parts` holds only missing ones.
        on_result: Is told of each part as soon as it is found or made, which may be out of order.
    """
    results: dict[int, Result] = {}
    missing_numbers: list[int] = []

    def missing_parts() -> Iterator[Part]:
        for number, part in enumerate(parts):
            stored = find(part)
            if stored is None:
                missing_numbers.append(number)
                yield part
            else:
                results[number] = stored
                on_result(stored)

    missing = missing_parts()
    if first := list(itertools.islice(missing, 1)):
        made = spread(make_worker, itertools.chain(first, missing))
        try:
            for position, result in enumerate(made):
                results[missing_numbers[position]] = result
                on_result(result)
        finally:
            # This ends the workers' processes at once if `on_result` raises.
            if hasattr(made, "close"):
                made.close()
    return Completed([results[number] for number in sorted(results)], len(missing_numbers))


class OutputFolder:
    """The outputs of one kind under a storage root. A part is a small output of its own."""

    def __init__(self, root: str, kind: str) -> None:
        self._kind = kind
        self._uri = output_uri(root, kind)

    def describe(self, key: str, inputs: dict[str, str], prefix: str = "") -> Manifest:
        """Return the manifest of an output that has no files yet.

        `prefix` replaces the start of the key, so that one listing finds a group of parts.
        """
        key = prefix + key[len(prefix) :]
        return Manifest(storage.join(self._uri, key), self._kind, key, inputs)

    def begun(self, prefixes: Collection[str] = ("",)) -> list[str]:
        """List the URIs of the outputs, finished or not, whose keys have one of these prefixes."""
        wanted = set(prefixes)
        lengths = set(map(len, wanted))
        return [
            storage.join(self._uri, key)
            for key in sorted(storage.list_names(self._uri))
            if any(key[:length] in wanted for length in lengths)
        ]

    def finished(self, prefixes: Collection[str] = ("",)) -> list[Manifest]:
        """Read those that are finished, many at a time. Their files are not checked."""
        return list(filter(None, fetch.concurrently(find_readable, self.begun(prefixes))))


def find_readable(uri: str) -> Manifest | None:
    """Return the output at `uri`, or None if it is unfinished or its manifest is damaged."""
    try:
        return Manifest.find(uri)
    except DamagedError:
        return None


def commit_part(part: Manifest, contents: Mapping[str, bytes | Path], **metrics: float) -> Manifest:
    """Store a part's files, and then the manifest that marks it as finished."""
    files = {name: store(part.uri, name, content) for name, content in contents.items()}
    return replace(part, files=files, metrics=metrics).commit()
