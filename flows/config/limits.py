"""Limits on nesting and on aliases, which no real config comes near."""

from collections.abc import Iterable
from dataclasses import dataclass

import yaml

from infra.errors import UserError

MAX_DEPTH = 32
MAX_REPEATED = 100_000
"""What aliases may add to a document, counting one for each value and for each character."""


def check_depth(depth: int, where: str) -> None:
    """Refuse nesting so deep that parsers, which recurse, could run out of stack."""
    if depth > MAX_DEPTH:
        raise UserError(f"{where} is nested more than {MAX_DEPTH} levels deep. No setting is.")


@dataclass
class _Value:
    """The measures of a YAML value with its aliases expanded."""

    anchor: str | None
    size: int
    """One for each value in it and for each character."""
    height: int
    """The number of levels of collections in it."""


def check_yaml(events: Iterable[yaml.Event], where: str) -> None:
    """Measure what a document would expand to, from the parser's events and without building it."""
    anchored: dict[str | None, _Value] = {}
    unclosed: list[_Value] = []  # The collections around the present event, outermost first.
    repeated = 0
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append(_Value(event.anchor, size=1, height=1))
            check_depth(len(unclosed), where)
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            value = unclosed.pop()
        elif isinstance(event, yaml.ScalarEvent):
            value = _Value(event.anchor, size=1 + len(event.value), height=0)
        elif isinstance(event, yaml.AliasEvent):
            value = anchored.get(event.anchor, _Value(None, 0, 0))  # Loading names an unknown one.
            repeated += value.size
            is_circular = any(each.anchor == event.anchor for each in unclosed)
            if is_circular or repeated > MAX_REPEATED:
                raise UserError(
                    f"{where} has aliases that expand to more than {MAX_REPEATED:,} characters, "
                    f"reached at *{event.anchor}. Write the values out, or repeat less."
                )
            check_depth(len(unclosed) + value.height, where)
        else:
            continue
        anchored[value.anchor] = value
        if unclosed:
            parent = unclosed[-1]
            parent.size += value.size
            parent.height = max(parent.height, value.height + 1)
