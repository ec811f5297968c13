"""The rows of a JSON or JSON Lines file, whichever it is called."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import IO, Any, NamedTuple

import ijson

from tasks.data.config import DataConfig
from tasks.data.sources.base import MALFORMED, TOO_LARGE, Reject, TableRow
from tasks.data.sources.fields import image_field
from tasks.data.sources.text import bounded_lines

# DALLE-mtf's README shows its example with the path outside quotes.
_BARE_PATH = re.compile(r'("image_path"\s*:\s*)([^\s"\[{][^",}]*?)(\s*[,}])')
# Python writes these for an empty cell, though JSON has no such values.
_NOT_A_NUMBER = re.compile(r'(?<!\\)": ?(NaN|-?Infinity)(?=\s*([,}]|$))')
# A caption that was cut inside an emoji ends in half of a pair of escapes.
_SURROGATES = re.compile(r"(?i)(?<!\\)(?:(\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f]..)")
_LAST_COMMA = re.compile(r",(?=\s*[\]}]\s*$)")
_DECODER = json.JSONDecoder(strict=False)  # People type tabs inside strings.
_SURVEYED_KEYS = 50
_OPENED = (("start_array",), ("start_map",), ("start_map", "start_array"))  # By depth.


class Member(NamedTuple):
    line: int
    key: str | None
    value: Any
    is_item: bool


def json_rows(text: IO[str], name: str, config: DataConfig) -> Iterator[TableRow | Reject]:
    """(place, fields) for each row of a list, of a mapping from paths, or of a line."""
    by_line = _has_a_row_per_line(text, name)
    text.seek(0)
    return (_lines if by_line else _document)(text, name, config)


def members(text: IO[str], name: str, config: DataConfig, depth: int) -> Iterator[Member | Reject]:
    """The values of a document of any size, one at a time, and a reject if it breaks off.

    An outer list gives its items. An outer object is whole at depth 0 and gives its entries at
    depth 1. At depth 2, an entry that is a list gives its items.
    """
    text.seek(0)
    above: list[str] = []
    key = None
    builder = None
    nesting = 0
    start = 0
    line = 1
    held = 0
    try:
        for line, size, events in _events(text):
            if (held := held + size) > config.max_record_bytes + 2**16:
                raise ijson.JSONError("a value is malformed or over data.max_record_bytes")
            for event, value in events:
                if builder is None:
                    if event == "map_key":
                        key = value
                        continue
                    if event.startswith("end"):
                        above.pop()
                        continue
                    if (*above, event) in _OPENED[: depth + 1]:
                        above.append(event)
                        continue
                    builder = ijson.ObjectBuilder()
                    start = line
                builder.event(event, float(value) if type(value) is Decimal else value)
                if not (nesting := nesting + (event[:3] == "sta") - (event[:3] == "end")):
                    own = key if above[:1] == ["start_map"] else None
                    yield Member(start, own, builder.value, above[-1:] == ["start_array"])
                    builder = None
                    held = 0
    except ijson.JSONError as error:
        problem = str(error).partition("\n")[0].rstrip(".")
        detail = f"not valid JSON ({problem}), so the rest of the file was not read"
        yield Reject(f"{name}:{start if builder else line}", MALFORMED, detail)


def survey(text: IO[str], config: DataConfig) -> Iterator[Member]:
    """The first entries of an outer object, of which a list gives one item."""
    found = (each for each in members(text, "", config, 2) if isinstance(each, Member))
    keyed = itertools.takewhile(lambda each: each.key is not None, found)
    firsts = (next(same) for _, same in itertools.groupby(keyed, lambda each: each.key))
    return itertools.islice(firsts, _SURVEYED_KEYS)


def _events(text: IO[str]) -> Iterator[tuple[int, int, list[tuple[str, Any]]]]:
    """The parser gets a line at a time, so that each event has its line."""
    events = ijson.sendable_list()
    line = 1
    parser = ijson.basic_parse_coro(events, multiple_values=True)
    for piece, following in itertools.pairwise(_pieces(text)):
        if piece.endswith(",\n") and following.lstrip().startswith(("]", "}")):
            piece = piece[:-2] + "\n"
        mended = _LAST_COMMA.sub("", _NOT_A_NUMBER.sub('":null', piece.replace("\t", " ")))
        try:
            parser.send(_SURROGATES.sub(r"\1", mended).encode())
            if not following:
                parser.close()
        except (ijson.JSONError, UnicodeDecodeError) as error:
            yield line, 0, events  # Those before the fault are good.
            raise ijson.JSONError(error) from None
        yield line, len(piece), events
        events.clear()
        line += piece.endswith("\n")


def _pieces(text: IO[str]) -> Iterator[str]:
    """Lines, of which a long one is cut after commas, and then an empty one."""
    rest = ""
    while piece := rest + (more := text.readline(2**16)):
        end = piece.rfind(",") + 1 if len(more) == 2**16 and not more.endswith("\n") else 0
        yield piece[: end or None]
        rest = piece[end:] if end else ""
    yield ""


def _has_a_row_per_line(text: IO[str], name: str) -> bool:
    start = text.read(2**16)
    lines = [line.strip() for line in start.split("\n") if line.strip()]
    if lines and (lines[0] == "{" or re.match(r"\[\s*(\{|$)", start.lstrip())):
        return False
    if not lines or not name.lower().removesuffix(".gz").endswith(".json"):
        return True
    return len(lines) > 1 and lines[0].endswith("}") and lines[1].startswith("{")


def _lines(text: IO[str], name: str, config: DataConfig) -> Iterator[TableRow | Reject]:
    for number, line in enumerate(bounded_lines(text, config.max_record_bytes), 1):
        where = f"{name}:{number}"
        if line is None:
            yield Reject(where, TOO_LARGE, "the line is over data.max_record_bytes")
        elif line := line.strip(" \t\n\xa0\x1a\0"):
            try:
                yield _row(where, _parse_line(line.removesuffix(",")))
            except (ValueError, RecursionError) as error:
                yield Reject(where, MALFORMED, f"not valid JSON ({getattr(error, 'msg', error)})")


def _parse_line(line: str) -> Any:
    with contextlib.suppress(ValueError):
        return _DECODER.decode(line)
    return _DECODER.decode(_BARE_PATH.sub(r'\1"\2"\3', line, count=1))


def _document(text: IO[str], name: str, config: DataConfig) -> Iterator[TableRow | Reject]:
    def is_row(each: Member) -> bool:
        return each.is_item and type(each.value) is dict and bool(image_field(each.value, config))

    depth = 1
    lists: dict[str, bool] = {}
    for first in survey(text, config):
        if is_row(first):
            depth = 2
            break
        if image_field([first.key or ""], config) and isinstance(first.value, str):
            depth = 0
    for each in members(text, name, config, depth):
        if isinstance(each, Reject):
            yield each
        elif each.key is not None and depth == 1:
            yield f"{name}:{each.line}", _keyed_row(each.key, each.value, config)
        elif each.key is None or lists.setdefault(each.key, is_row(each)):
            yield _row(f"{name}:{each.line}", each.value)


def _keyed_row(key: str, value: Any, config: DataConfig) -> dict[str, Any]:
    fields = value if isinstance(value, dict) else {config.caption_column or "caption": value}
    return fields if image_field(fields, config) else {config.image_column or "file": key} | fields


def _row(where: str, value: Any) -> TableRow | Reject:
    is_object = isinstance(value, dict)
    return (where, value) if is_object else Reject(where, MALFORMED, "a row must be a JSON object")
