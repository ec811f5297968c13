"""Reading the YAML and JSON that hold settings, within limits that no real config comes near."""

import json
import re
from dataclasses import dataclass
from typing import Any

import yaml

from infra import storage
from infra.errors import UserError

MAX_BYTES = 2**22
MAX_DEPTH = 32
MAX_REPEATED = 100_000
"""What aliases may add to a document, counting one for each value and for each character."""

_JSON_STRING_OR_BRACKET = re.compile(r'"(?:\\.|[^"\\])*+"?|([\[{])|([\]}])')


def read_file(url: str) -> bytes:
    """Read a config file. One that is too large is refused unread, since it is likely data."""
    fs, path = storage.filesystem(url)
    if (fs.size(path) or 0) > MAX_BYTES:
        raise UserError(
            f"{url} is over {MAX_BYTES // 2**20} MiB, which is too large for a config file. Data "
            "are given with --data."
        )
    return storage.read_bytes(url)


def load_yaml(content: str, where: str) -> Any:
    """Parse YAML, which error messages call `where`."""
    try:
        _check_yaml(content, where)
        return yaml.safe_load(content)
    except UserError:
        raise
    except (yaml.YAMLError, ValueError) as error:  # A date such as 2024-13-01 is a ValueError.
        raise UserError(f"{where} is not valid YAML: {error}") from None


def load_json(text: str, where: str) -> Any:
    """Parse JSON, which error messages call `where`."""
    depth = 0
    for opening, closing in _JSON_STRING_OR_BRACKET.findall(text):
        depth += len(opening) - len(closing)
        check_depth(depth, where)
    try:
        return json.loads(text)
    except ValueError as error:
        raise UserError(f"{where} is not valid JSON: {error}") from None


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


def _check_yaml(content: str, where: str) -> None:
    """Measure what a document would expand to, from the parser's events and without building it."""
    anchored: dict[str | None, _Value] = {}
    unclosed: list[_Value] = []  # The collections around the present event, outermost first.
    repeated = 0
    for event in yaml.parse(content, yaml.SafeLoader):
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
