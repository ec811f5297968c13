"""The rows of a JSON or JSON Lines file, whichever it is called."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import IO, Any

from tasks.data.config import DataConfig
from tasks.data.sources.base import MALFORMED, TOO_LARGE, Reject
from tasks.data.sources.fields import image_field
from tasks.data.sources.json_stream import DECODER, JsonError, JsonStream
from tasks.data.sources.text import bounded_lines

Row = tuple[str, dict[str, Any]]

# DALLE-mtf's README shows its example with the path outside quotes.
_BARE_PATH = re.compile(r'("image_path"\s*:\s*)([^\s"\[{][^",}]*?)(\s*[,}])')
_SURVEYED_KEYS = 50


def json_rows(text: IO[str], name: str, config: DataConfig) -> Iterator[Row | Reject]:
    """(place, fields) for each row of a list, of a mapping from paths, or of a line."""
    by_line = _has_a_row_per_line(text, name, config)
    text.seek(0)
    if by_line:
        yield from _lines(text, name, config)
        return
    try:
        yield from _document(text, name, config)
    except JsonError as error:
        yield unreadable_rest(name, error)


def unreadable_rest(name: str, error: JsonError) -> Reject:
    detail = f"not valid JSON ({error}), so the rest of the file was not read"
    return Reject(f"{name}:{error.line}", MALFORMED, detail)


def survey(text: IO[str], config: DataConfig) -> dict[str, Any]:
    """The first keys of a top-level object with their values, of which a list keeps one item."""
    stream = JsonStream(text, config.max_record_bytes)
    found: dict[str, Any] = {}
    with contextlib.suppress(JsonError):
        for key in itertools.islice(stream.keys(), _SURVEYED_KEYS):
            if stream.peek() == "[":
                found[key] = first = []
                for _ in stream.items():
                    first.append(stream.value())
                    del first[1:]
            else:
                found[key] = stream.value()
    text.seek(0)
    return found


def _has_a_row_per_line(text: IO[str], name: str, config: DataConfig) -> bool:
    start = text.read(2**16)
    lines = [line.strip() for line in start.split("\n") if line.strip()]
    if lines and (lines[0] == "{" or re.match(r"\[\s*(\{|$)", start.lstrip())):
        return False
    if not name.lower().removesuffix(".gz").endswith(".json"):
        return True
    return len(lines) > 1 and lines[0].endswith("}") and lines[1].startswith("{")


def _lines(text: IO[str], name: str, config: DataConfig) -> Iterator[Row | Reject]:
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
    try:
        return DECODER.decode(line)
    except ValueError:
        return DECODER.decode(_BARE_PATH.sub(r'\1"\2"\3', line, count=1))


def _document(text: IO[str], name: str, config: DataConfig) -> Iterator[Row | Reject]:
    top = survey(text, config)
    lists = {
        key
        for key, value in top.items()
        if isinstance(value, list) and value and isinstance(value[0], dict)
        if image_field(value[0], config)
    }
    is_one_row = not lists and isinstance(top.get(image_field(top, config) or ""), str)
    stream = JsonStream(text, config.max_record_bytes)
    while opening := stream.peek():
        if opening == "[":
            yield from (_row(f"{name}:{line}", stream.value()) for line in stream.items())
        elif opening != "{" or is_one_row:
            yield _row(f"{name}:{stream.line}", stream.value())
        else:
            for key in stream.keys():  # noqa: SIM118
                if key in lists:
                    yield from (_row(f"{name}:{line}", stream.value()) for line in stream.items())
                elif lists:
                    stream.skip()
                else:
                    yield f"{name}:{stream.line}", _keyed_row(key, stream.value(), config)


def _keyed_row(key: str, value: Any, config: DataConfig) -> dict[str, Any]:
    fields = value if isinstance(value, dict) else {config.caption_column or "caption": value}
    return fields if image_field(fields, config) else {config.image_column or "file": key} | fields


def _row(where: str, value: Any) -> Row | Reject:
    if isinstance(value, dict):
        return where, value
    return Reject(where, MALFORMED, "a row must be a JSON object")
