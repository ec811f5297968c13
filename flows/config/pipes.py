"""Deciding whether a run may use `pipe:` sources, which are shell commands.

A config file may come from anywhere, and anyone may fill in Prefect's form. A command therefore
runs only if that very source was typed on the command line.
"""

import contextlib
import contextvars
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from infra.storage.fetch import PIPE
from tasks.data.config import DataConfig, SourceConfig

# This is no parameter of a flow, since the form would let anyone set it.
_is_command_line = contextvars.ContextVar("is_command_line", default=False)


@contextlib.contextmanager
def from_the_command_line() -> Iterator[None]:
    """Vouch that the `data` and the `overrides` of the flows called inside were typed."""
    token = _is_command_line.set(True)
    try:
        yield
    finally:
        _is_command_line.reset(token)


def typed_sources(data: str | None, overrides: Mapping[str, Any]) -> frozenset[str]:
    """Return the sources in a flow's `data` and in its overrides, which are parsed and valid."""
    values = [
        overrides.get(group, {}).get(key)
        for group in ("data", "vae")
        for key in ("source", "eval_source")
    ]
    return frozenset(_texts([data, *values]))


def may_run_pipes(data: DataConfig, typed: Collection[str]) -> bool:
    """Say whether every source that is a command, or expands to one, was typed."""
    from tasks.data.sources.listing import expand

    if not _is_command_line.get():
        return False
    others = [each for each in _texts([data.source, data.eval_source]) if each not in typed]
    return not any(entry.startswith(PIPE) for each in others for entry in expand(each))


def _texts(source: Any) -> Iterator[str]:
    """Yield the paths in a source, which is a text, an entry with a path, or a list of those."""
    if isinstance(source, list | tuple):
        for each in source:
            yield from _texts(each)
    elif isinstance(source, SourceConfig):
        yield source.path
    elif isinstance(source, Mapping):
        yield source["path"]
    elif source:
        yield str(source)
