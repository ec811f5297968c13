"""Reading the rows of a JSON or JSON Lines file of any size, whichever of the two it is called.

The usual slips of people and of Python's `json` are mended on the way.
"""

import contextlib
import functools
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from typing import IO, Any, NamedTuple

import ijson

from tasks.data.config import DataConfig
from tasks.data.sources.base import MALFORMED, TOO_LARGE, Reject, TableRow
from tasks.data.sources.fields import caption_field, image_field
from tasks.data.sources.tables import Table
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
_PIECE_CHARACTERS = 2**16
# The collections that `members` steps into, each as the parser's events that lead to it. Depth 0
# has the first of them, depth 1 the first two, and depth 2 all three.
_ENTERED = (("start_array",), ("start_map",), ("start_map", "start_array"))
_NESTING = {"start_array": 1, "start_map": 1, "end_array": -1, "end_map": -1}


class Member(NamedTuple):
    """One value of a JSON document."""

    line: int
    key: str | None
    """The key in the outer object under which it lies, if there is one."""
    value: Any
    is_item: bool
    """Whether it is an item of a list."""


def json_rows(text: IO[str], name: str, config: DataConfig) -> Table:
    """Give a row for each line, each item of a list, or each entry of a mapping from paths."""
    has_a_row_per_line = _has_a_row_per_line(text, name)
    text.seek(0)
    if has_a_row_per_line:
        lines = enumerate(bounded_lines(text, config.max_record_bytes), 1)
        return Table(lines, functools.partial(_line_row, name, config), "JSON Lines")
    return Table.of(
        row if isinstance(row, Reject) else (row[0], _flattened(row[1], config))
        for row in _document_rows(text, name, config)
    )


def members(text: IO[str], name: str, config: DataConfig, depth: int) -> Iterator[Member | Reject]:
    """Yield a document's values one at a time, and a reject if it breaks off.

    An outer list gives its items. An outer object is whole at depth 0 and gives its entries at
    depth 1. At depth 2, an entry that is a list gives its items.
    """
    text.seek(0)
    entered: list[str] = []  # The events that opened the collections around the present value.
    key = None
    builder = None  # It gathers the present value, which is whole when `nesting` is back at 0.
    nesting = 0
    first_line = 0
    line = 1
    num_characters = 0
    try:
        for line, size, events in _events(text):
            num_characters += size
            if num_characters > config.max_record_bytes + _PIECE_CHARACTERS:
                raise ijson.JSONError("a value is malformed or over data.max_record_bytes")
            for event, value in events:
                if builder is None:
                    if event == "map_key":
                        key = value
                        continue
                    if event.startswith("end"):
                        entered.pop()
                        continue
                    if (*entered, event) in _ENTERED[: depth + 1]:
                        entered.append(event)
                        continue
                    builder = ijson.ObjectBuilder()
                    first_line = line
                builder.event(event, float(value) if type(value) is Decimal else value)
                nesting += _NESTING.get(event, 0)
                if nesting == 0:
                    outer_key = key if "start_map" in entered else None
                    yield Member(first_line, outer_key, builder.value, "start_array" in entered)
                    builder = None
                    num_characters = 0
    except ijson.JSONError as error:
        problem = str(error).partition("\n")[0].rstrip(".")
        detail = f"not valid JSON ({problem}), so the rest of the file was not read"
        yield Reject(f"{name}:{first_line if builder else line}", MALFORMED, detail)


def survey(text: IO[str], config: DataConfig) -> Iterator[Member]:
    """Yield the first entries of an outer object. An entry that is a list gives its first item."""
    found = (each for each in members(text, "", config, 2) if isinstance(each, Member))
    keyed = itertools.takewhile(lambda each: each.key is not None, found)
    firsts = (next(same) for _, same in itertools.groupby(keyed, lambda each: each.key))
    return itertools.islice(firsts, _SURVEYED_KEYS)


def _events(text: IO[str]) -> Iterator[tuple[int, int, list[tuple[str, Any]]]]:
    """Yield a line's number, its length and the parser's events for it.

    The parser gets a line at a time, since its events do not say where they came from.
    """
    events = ijson.sendable_list()
    line = 1
    parser = ijson.basic_parse_coro(events, multiple_values=True)
    for piece, following in itertools.pairwise(_pieces(text)):
        if piece.endswith(",\n") and following.lstrip().startswith(("]", "}")):
            piece = piece[:-2] + "\n"  # JSON allows no comma after the last item.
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
        line += piece.count("\n")


def _pieces(text: IO[str]) -> Iterator[str]:
    """Yield the lines, and then an empty one. A long line comes in pieces that end in commas."""
    rest = ""
    while True:
        more = text.readline(_PIECE_CHARACTERS)
        piece = rest + more
        rest = ""
        if len(more) == _PIECE_CHARACTERS and not more.endswith("\n") and "," in piece:
            piece, comma, rest = piece.rpartition(",")
            piece += comma
        yield piece
        if not piece:
            return


def _has_a_row_per_line(text: IO[str], name: str) -> bool:
    """Return whether a file is JSON Lines. Its first lines count for more than its name."""
    start = text.read(_PIECE_CHARACTERS)
    lines = [line.strip() for line in start.split("\n") if line.strip()]
    if lines and (lines[0] == "{" or re.match(r"\[\s*(\{|$)", start.lstrip())):
        return False
    if not lines or not name.lower().removesuffix(".gz").endswith(".json"):
        return True
    return len(lines) > 1 and lines[0].endswith("}") and lines[1].startswith("{")


def _line_row(
    name: str, config: DataConfig, number: int, line: str | None
) -> TableRow | Reject | None:
    """Parse one line of JSON Lines. A blank one is no row."""
    where = f"{name}:{number}"
    if line is None:
        return Reject(where, TOO_LARGE, "the line is over data.max_record_bytes")
    line = line.strip(" \t\n\xa0\x1a\0")
    if not line:
        return None
    try:
        value = _parse_line(line.removesuffix(","))
    except (ValueError, RecursionError) as error:
        return Reject(where, MALFORMED, f"not valid JSON ({getattr(error, 'msg', error)})")
    return _row(where, _flattened(value, config) if isinstance(value, dict) else value)


def _parse_line(line: str) -> Any:
    """Parse a line as it is, or else with quotes put around a bare path."""
    with contextlib.suppress(ValueError):
        return _DECODER.decode(line)
    return _DECODER.decode(_BARE_PATH.sub(r'\1"\2"\3', line, count=1))


def _document_rows(text: IO[str], name: str, config: DataConfig) -> Iterator[TableRow | Reject]:
    """Yield the rows of one JSON document, whose first entries show where they lie."""

    def is_row(each: Member) -> bool:
        return each.is_item and type(each.value) is dict and bool(image_field(each.value, config))

    firsts = list(survey(text, config))
    if _is_a_data_frame(firsts, config):
        yield from _data_frame_rows(text, name, config)
        return
    depth = 1  # {"a.jpg": "a cat", ...}
    for first in firsts:
        if is_row(first):
            depth = 2  # {"images": [{"file": "a.jpg", ...}, ...], "licenses": [...]}
            break
        if image_field([first.key or ""], config) and isinstance(first.value, str):
            depth = 0  # {"file": "a.jpg", "caption": "a cat"}
    holds_rows: dict[str, bool] = {}  # A list's first item decides this for the whole list.
    for each in members(text, name, config, depth):
        if isinstance(each, Reject):
            yield each
        elif each.key is not None and depth == 1:
            yield f"{name}:{each.line}", _keyed_row(each.key, each.value, config)
        elif each.key is None or holds_rows.setdefault(each.key, is_row(each)):
            yield _row(f"{name}:{each.line}", each.value)


def _is_a_data_frame(firsts: list[Member], config: DataConfig) -> bool:
    """Return whether a document's entries are whole columns, as pandas writes them."""
    by_key = {each.key or "": each for each in firsts}
    if "columns" in by_key and "data" in by_key:
        return type(by_key["data"].value) is list
    key = image_field(by_key, config) or caption_field(by_key, config)
    if key is None:
        return False
    if any(not each.is_item and type(each.value) is not dict for each in firsts):
        return False
    column = by_key[key]
    if column.is_item:  # {"file": ["a.jpg", ...], "text": [...]}
        return type(column.value) in (str, int)
    # {"file": {"0": "a.jpg", ...}, "text": {...}}, and not the fields of an image called `file`.
    cell = next(iter(column.value.values()), None)
    return type(cell) in (str, int) and not caption_field(column.value, config)


def _data_frame_rows(text: IO[str], name: str, config: DataConfig) -> Iterator[TableRow | Reject]:
    """Yield the rows of a document of columns, or of one with `columns` and `data`."""
    entries = {}
    for each in members(text, name, config, 1):
        if isinstance(each, Reject):
            yield each
        elif type(each.value) in (dict, list):
            entries[str(each.key)] = each.value
    rows: dict[Any, dict[str, Any]] = defaultdict(dict)
    if "columns" in entries and "data" in entries:
        for index, cells in zip(
            entries.get("index") or itertools.count(), entries["data"], strict=False
        ):
            rows[len(rows), str(index)] = dict(zip(entries["columns"], cells, strict=False))
    else:
        for column, cells in entries.items():
            for index, cell in cells.items() if type(cells) is dict else enumerate(cells):
                rows[0, str(index)][column] = cell
    for (_, index), fields in rows.items():  # The index may be the images' paths.
        yield f"{name}:row {index}", _keyed_row(index, fields, config)


def _flattened(row: dict[str, Any], config: DataConfig) -> dict[str, Any]:
    """Turn a task of Label Studio into a row of its data and its answers. Other rows stay."""
    if type(row.get("data")) is not dict or type(row.get("annotations")) is not list:
        return row
    answers: dict[str, list[Any]] = defaultdict(list)
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        finished = (each for each in row["annotations"] if not each.get("was_cancelled"))
        for result in (result for each in finished for result in each["result"]):
            name = result["from_name"]
            value = result["value"]
            if "x" in value:  # It is about a box, and not the whole image.
                continue
            if "choices" in value:
                answers["label"] += value["choices"]
            elif "text" in value:
                answers[name if caption_field([name], config) else f"{name}_caption"] += value[
                    "text"
                ]
    if not row["annotations"] and not caption_field(row["data"], config):
        answers["caption"] = []  # The task has not been done yet.
    return row["data"] | dict(answers)


def _keyed_row(key: str, value: Any, config: DataConfig) -> dict[str, Any]:
    """Make a row of an entry whose key is a path, and whose value is a caption or fields."""
    fields = value if isinstance(value, dict) else {config.caption_column or "caption": value}
    return fields if image_field(fields, config) else {config.image_column or "file": key} | fields


def _row(where: str, value: Any) -> TableRow | Reject:
    is_object = isinstance(value, dict)
    return (where, value) if is_object else Reject(where, MALFORMED, "a row must be a JSON object")
