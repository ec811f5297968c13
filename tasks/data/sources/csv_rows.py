"""The rows of a workbook, a list, or a table with commas, semicolons, tabs or bars."""

import ast
import contextlib
import csv
import itertools
import json
import re
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from typing import IO, Any

import python_calamine

from infra.errors import UserError
from tasks.data.config import DataConfig
from tasks.data.sources.base import IMAGE_NAME, MALFORMED, TOO_LARGE, Reject, SourceFile, TableRow
from tasks.data.sources.fields import caption_field, image_field
from tasks.data.sources.text import bounded_lines

# A space stands for a list of `path caption` or `path : caption`. Of equals, the first is taken.
_DELIMITERS = "\t,;| "
_ROWS_ABOVE_HEADER = 50
_LISTED = re.compile(rf"({IMAGE_NAME})(?:\s*:\s*|\s+)(.+)", re.IGNORECASE)
_IMAGE = re.compile(rf"\s*({IMAGE_NAME}|https?://\S+)\s*", re.IGNORECASE)
_LIST = re.compile(r"""\[\s*(["'].*["']\s*,?\s*)?\]""", re.DOTALL)

Line = tuple[int, str | None]
Cells = tuple[int, list[str] | Reject]


def csv_rows(text: IO[str], name: str, config: DataConfig) -> Iterator[TableRow | Reject]:
    """(place, fields) for each row below the header."""
    csv.field_size_limit(max(csv.field_size_limit(), min(config.max_record_bytes, 2**31 - 1)))
    lines = enumerate(bounded_lines(text, config.max_record_bytes), 1)
    top = list(itertools.islice(lines, _ROWS_ABOVE_HEADER))
    layouts = {each: _layout(_records(iter(top), each), each, config) for each in _DELIMITERS}
    delimiter = max(layouts, key=lambda each: layouts[each][0])
    records = _records(itertools.chain(top, lines), delimiter)
    return _named(records, name, delimiter, *layouts[delimiter][1:], config)


def workbook_rows(file: SourceFile, config: DataConfig) -> Iterator[TableRow | Reject]:
    """The rows of each visible sheet that has a column of images, or failing that of them all."""
    try:
        with file.open() as stream:
            book = python_calamine.CalamineWorkbook.from_filelike(stream)
        shown = python_calamine.SheetVisibleEnum.Visible
        names = [sheet.name for sheet in book.sheets_metadata if sheet.visible == shown]
        sheets = {n: book.get_sheet_by_name(n).to_python(skip_empty_area=False) for n in names}
    except python_calamine.CalamineError as error:
        raise UserError(f"Cannot read the workbook {file.name} ({error}). Save it again.") from None

    def records(name: str) -> Iterator[Cells]:
        for number, row in enumerate(sheets[name], 1):  # A workbook holds 7 as 7.0.
            yield number, [str(c).removesuffix(".0") if type(c) is float else str(c) for c in row]

    layouts = {name: _layout(records(name), "\t", config)[1:] for name in names}
    for name in [name for name in names if image_field(layouts[name][1], config)] or names:
        yield from _named(records(name), f"{file.name}:{name}", "", *layouts[name], config)


def _layout(
    records: Iterable[Cells], delimiter: str, config: DataConfig
) -> tuple[tuple[int, ...], int, list[str]]:
    """How well the first records make a table, the line of its header, and its columns' names."""
    best: tuple[int, int, int, list[str]] = 0, 0, 0, [""]
    rows = []
    num_clean = 0
    for number, record in itertools.islice(records, _ROWS_ABOVE_HEADER):
        cells = [] if isinstance(record, Reject) else _trimmed([each.strip() for each in record])
        if len(cells) > 1 and (paths := list(filter(_IMAGE.fullmatch, cells))):
            rows.append((number, cells))
            # With the wrong delimiter, part of a caption and the right one end up in the path.
            num_clean += delimiter == "\t" or not re.search(r"[\t,;|]", paths[0])
            continue
        known = bool(image_field(cells, config)) + bool(caption_field(cells, config))
        if (known, sum(map(bool, cells))) > best[:2] and best[0] < 2 and (known == 2 or not rows):
            best = known, sum(map(bool, cells)), number, cells
    known, width, number, header = best
    pair = next((row for _, row in rows if sum(map(bool, row)) == 2), None)
    if pair and best[:2] < (0, 2):  # There is no header, only a path and a caption.
        path = config.image_column or "file"
        caption = config.caption_column or "caption"
        header = [cell and (path if _IMAGE.fullmatch(cell) else caption) for cell in pair]
        number = rows[0][0] - 1
    return (known == 2, num_clean, known, width), number, header


def _named(
    records: Iterable[Cells],
    name: str,
    delimiter: str,
    top: int,
    header: list[str],
    config: DataConfig,
) -> Iterator[TableRow | Reject]:
    caption = caption_field(header, config)
    for number, cells in itertools.dropwhile(lambda record: record[0] <= top, records):
        where = f"{name}:{number}"
        if isinstance(cells, Reject):
            yield Reject(where, cells.reason, cells.detail)
            continue
        if not _trimmed(cells) or [cell.strip() for cell in cells] == header:
            continue
        if len(cells) > len(header) and delimiter:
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


def _trimmed(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _records(lines: Iterator[Line], delimiter: str) -> Iterator[Cells]:
    """Whatever `csv` accepts stands. Where it fails, a stray quote spoils only its own line."""
    returned: deque[Line] = deque()

    def take() -> Line | None:
        return returned.popleft() if returned else next(lines, None)

    def continued(first: str, taken: list[Line]) -> Iterator[str]:
        yield first
        while line := take():
            taken.append(line)
            if line[1] is None:
                return
            yield line[1]

    while line := take():
        number, text = line
        if text is None:
            yield number, Reject("", TOO_LARGE, "the line is over data.max_record_bytes")
        elif delimiter == " ":
            listed = _LISTED.match(text)
            yield number, list(listed.groups()) if listed else [text]
        elif '"' not in text:
            yield number, text.rstrip("\n\x1a").split(delimiter)
        else:
            taken: list[Line] = []
            try:
                cells = next(csv.reader(continued(text, taken), delimiter=delimiter, strict=True))
            except csv.Error:
                returned.extendleft(reversed(taken))
                yield number, _loosely(text, delimiter)
            else:
                # `a.png, "a cat, asleep"` is quoted too, though the standard says it is not.
                spaced = not taken and any(cell.startswith(' "') for cell in cells)
                yield number, _loosely(text, delimiter) if spaced else cells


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
