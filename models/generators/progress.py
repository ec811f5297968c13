"""Following a model's work as it goes, and cancelling it between two steps.

The loops of a drawing are nested: batches, then perhaps windows, then tokens or steps of denoising.
Each says only how its own work divides, and the shares multiply. Without `watch`, nothing is done.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol, TypeVar

Item = TypeVar("Item", covariant=True)


class _Countable(Protocol[Item]):
    """A list, a range or a tensor."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Item]: ...


@dataclass
class _Watcher:
    on_progress: Callable[[float], None]
    done: float = 0.0
    current_share: float = 1.0
    """How much of the whole work the innermost part that has begun is."""


_watcher: ContextVar[_Watcher | None] = ContextVar("watcher", default=None)


@contextlib.contextmanager
def watch(on_progress: Callable[[float], None]) -> Iterator[None]:
    """Report on one call to a model that this thread makes inside the block.

    `on_progress` is given the share that is done, from 0 to 1, at the start and after every token
    or step. To cancel, it raises any exception. The call then raises that, and the model stays fit
    for the next one.
    """
    on_progress(0.0)
    token = _watcher.set(_Watcher(on_progress))
    try:
        yield
    finally:
        _watcher.reset(token)


@contextlib.contextmanager
def part(share: float) -> Iterator[None]:
    """Count the block as this share of the part that it lies in."""
    watcher = _watcher.get()
    if watcher is None:
        yield
        return
    outer_share = watcher.current_share
    done_after = watcher.done + share * outer_share
    watcher.current_share = share * outer_share
    try:
        yield
    finally:
        watcher.current_share = outer_share
    watcher.done = done_after
    watcher.on_progress(min(1.0, round(done_after, 9)))


def track(items: _Countable[Item]) -> Iterable[Item]:
    """Count each turn of a loop over these as an equal part."""
    return items if _watcher.get() is None else _in_equal_parts(items)


def _in_equal_parts(items: _Countable[Item]) -> Iterator[Item]:
    for item in items:
        with part(1 / len(items)):
            yield item
