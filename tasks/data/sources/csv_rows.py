"""The rows of a table with commas, semicolons, tabs or bars between its cells."""

import ast
import contextlib
import csv
import itertools
import json
import re
import warnings
from collections import deque
from collections.abc import Iterator
from typing import IO, Any

from infra import fetch
from tasks.data.config import DataConfig
from tasks.data.sources.base import IMAGE_SUFFIXES, MALFORMED, TOO_LARGE, Reject
from tasks.data.sources.fields import caption_field, image_field
from tasks.data.sources.json_rows import Row
from tasks.data.sources.text import bounded_lines

_DELIMITERS = ",\t;|"
_LINES_ABOVE_HEADER = 50
_LINES_IN_A_CELL = 200
_LIST = re.compile(r"""\[\s*(["'].*["']\s*,?\s*)?\]""", re.DOTALL)

Line = tuple[int, str | None]


def csv_rows(text: IO[str], name: str, config: DataConfig) -> Iterator[Row | Reject]:
    """(place, fields) for each row below the header."""
    csv.field_size_limit(max(csv.field_size_limit(), min(config.max_record_bytes, 2**31 - 1)))
    lines = enumerate(bounded_lines(text, config.max_record_bytes), 1)
    top = list(itertools.islice(lines, _LINES_ABOVE_HEADER))
    start, delimiter, header = _find_header([line or "" for _, line in top], config)
    caption = caption_field(header, config)
    for number, cells in _records(itertools.chain(top[start:], lines), delimiter):
        where = f"{name}:{number}"
        if isinstance(cells, Reject):
            yield Reject(where, cells.reason, cells.detail)
            continue
        while cells and not cells[-1].strip():
            cells.pop()
        if not cells or [cell.strip() for cell in cells] == header:
            continue
        if len(cells) > len(header):
            if header[-1] != caption:
                detail = f"{len(cells)} cells under {len(header)} names: quote text that has"
                yield Reject(where, MALFORMED, f"{detail} a {delimiter!r} in it")
                continue
            cells[len(header) - 1 :] = [delimiter.join(cells[len(header) - 1 :])]
        fields: dict[str, Any] = {}
        for key, cell in itertools.zip_longest(header, cells, fillvalue=""):
            value = _list_or_text(cell) if key == caption else cell
            fields[key] = [fields[key], value] if key in fields else value
        yield where, fields


def _find_header(lines: list[str], config: DataConfig) -> tuple[int, str, list[str]]:
    """The number of lines up to the first row, the delimiter, and the columns' names."""
    best: tuple[tuple[int, ...], int, str, list[str]] = ((0,), 0, ",", [""])
    for number, line in enumerate(lines):
        splits = {each: _names(line, each) for each in _DELIMITERS}
        for delimiter, cells in splits.items():
            if any(map(_looks_like_an_image, cells)) and len(cells) > 1:
                if best[0][0]:
                    return best[1:]
                if len(cells) == 2 and best[0] < (0, 2):  # No header: a path and a caption.
                    names = [config.image_column or "file", config.caption_column or "caption"]
                    return number, delimiter, names[:: 1 if _looks_like_an_image(cells[0]) else -1]
                continue
            known = bool(image_field(cells, config)) + bool(caption_field(cells, config))
            if (score := (known, sum(map(bool, cells)))) > best[0] and cells:
                best = score, number + 1, delimiter, cells
        if best[0][0] == 2:
            break
    return best[1:]


def _names(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _looks_like_an_image(cell: str) -> bool:
    cell = cell.strip().lower()
    return cell.endswith(IMAGE_SUFFIXES) or (fetch.is_web(cell) and len(cell.split()) == 1)


def _records(lines: Iterator[Line], delimiter: str) -> Iterator[tuple[int, list[str] | Reject]]:
    """A stray quote spoils its own line, where `csv` alone would swallow the rows after it."""
    returned: deque[Line] = deque()

    def take() -> Line | None:
        return returned.popleft() if returned else next(lines, None)

    def continued(first: str, taken: list[Line]) -> Iterator[str]:
        yield first
        while len(taken) < _LINES_IN_A_CELL and (line := take()):
            taken.append(line)
            if line[1] is None or _is_a_row(line[1], delimiter):
                return
            yield line[1]

    while line := take():
        number, text = line
        if text is None:
            yield number, Reject("", TOO_LARGE, "the line is over data.max_record_bytes")
        elif '"' not in text:
            yield number, text.rstrip("\n\x1a").split(delimiter)
        else:
            taken: list[Line] = []
            feed = continued(text, taken)
            try:
                cells = next(csv.reader(feed, delimiter=delimiter, strict=True))
            except csv.Error:
                returned.extendleft(reversed(taken))
                yield number, _loosely(text, delimiter)
            else:
                # `a.png, "a cat, asleep"` is quoted too, though the standard says it is not.
                spaced = not taken and any(cell.startswith(' "') for cell in cells)
                yield number, _loosely(text, delimiter) if spaced else cells


def _is_a_row(line: str, delimiter: str) -> bool:
    """Whether a line that an open quote would take in names a picture of its own."""
    cells = line.partition('"')[0].split(delimiter)
    return delimiter in line and any(
        cell.strip().lower().endswith(IMAGE_SUFFIXES) for cell in cells
    )


def _loosely(line: str, delimiter: str) -> list[str] | Reject:
    """Quotes count only around a whole cell, with any spaces outside them."""
    gap = re.escape(delimiter)
    cell = re.compile(rf' *"((?:[^"]|"")*)" *(?:{gap}|$)|([^{gap}]*)(?:{gap}|$)')
    cells = []
    for match in cell.finditer(line.rstrip("\n")):
        quoted, bare = match.groups()
        if bare and bare.lstrip().startswith('"') and bare.count('"') % 2 and delimiter != "\t":
            return Reject("", MALFORMED, "a quote is opened and not closed")
        cells.append(bare if quoted is None else quoted.replace('""', '"'))
    return cells


def _list_or_text(cell: str) -> Any:
    """A list of captions is written into a cell as JSON or as Python prints it."""
    if _LIST.fullmatch(cell.strip()):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(cell)
        errors = (ValueError, SyntaxError, RecursionError, MemoryError)
        with contextlib.suppress(*errors), warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(cell.strip())
    return cell
