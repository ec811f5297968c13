"""Reading the rows of a workbook, a list, or a table with commas, semicolons, tabs or bars.

People make these files by hand, so nothing is assumed: the delimiter and the header's line are
guessed from the first lines, and a bad line is rejected without spoiling those after it.
"""

import ast
import contextlib
import csv
import itertools
import json
import re
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

import python_calamine

from infra.errors import UserError
from tasks.data.config import DataConfig
from tasks.data.sources.base import IMAGE_NAME, MALFORMED, TOO_LARGE, Reject, SourceFile, TableRow
from tasks.data.sources.fields import caption_field, image_field
from tasks.data.sources.tables import Table
from tasks.data.sources.text import bounded_lines

# A space stands for a list of `path caption` or `path : caption`. Of equals, the first is taken.
_DELIMITERS = "\t,;| "
_ROWS_ABOVE_HEADER = 50
_PATH_AND_CAPTION = re.compile(rf"({IMAGE_NAME})(?:\s*:\s*|\s+)(.+)", re.IGNORECASE)
_IMAGE = re.compile(rf"\s*({IMAGE_NAME}|https?://\S+)\s*", re.IGNORECASE)
_LIST = re.compile(r"""\[\s*(["'].*["']\s*,?\s*)?\]""", re.DOTALL)

Line = tuple[int, str | None]  # A line's number, and its text unless it is too long.
Cells = tuple[int, list[str] | Reject]  # The number of a row's first line, and the row's cells.


class _Header(NamedTuple):
    """A guess at a table's header."""

    score: tuple[int, ...]
    """How well the first rows make a table under this guess. Higher is better."""
    line: int
    names: list[str]


def csv_rows(text: IO[str], name: str, config: DataConfig) -> Table:
    """Give each row below the header, with the delimiter that makes the best table."""
    # The limit belongs to the whole process, so it is never lowered. It must fit a C int.
    csv.field_size_limit(max(csv.field_size_limit(), min(config.max_record_bytes, 2**31 - 1)))
    lines = enumerate(bounded_lines(text, config.max_record_bytes), 1)
    top = list(itertools.islice(lines, _ROWS_ABOVE_HEADER))
    headers = {
        each: _find_header(_split_lines(iter(top), each), each, config) for each in _DELIMITERS
    }
    delimiter = max(headers, key=lambda each: headers[each].score)
    rows = _split_lines(itertools.chain(top, lines), delimiter)
    return _named_rows(rows, name, delimiter, headers[delimiter], config)


def workbook_rows(file: SourceFile, config: DataConfig) -> Iterator[TableRow | Reject]:
    """Yield the rows of the visible sheets that have a column of images, or else of them all."""
    try:
        with file.open() as stream:
            book = python_calamine.CalamineWorkbook.from_filelike(stream)
        sheets = {
            sheet.name: book.get_sheet_by_name(sheet.name).to_python(skip_empty_area=False)
            for sheet in book.sheets_metadata
            if sheet.visible == python_calamine.SheetVisibleEnum.Visible
        }
    except python_calamine.CalamineError as error:
        raise UserError(f"Cannot read the workbook {file.name} ({error}). Save it again.") from None

    def rows(name: str) -> Iterator[Cells]:
        for number, row in enumerate(sheets[name], 1):  # A workbook holds 7 as 7.0.
            yield number, [str(c).removesuffix(".0") if type(c) is float else str(c) for c in row]

    headers = {name: _find_header(rows(name), "\t", config) for name in sheets}
    with_images = [name for name in sheets if image_field(headers[name].names, config)]
    for name in with_images or sheets:
        yield from _named_rows(rows(name), f"{file.name}:{name}", "", headers[name], config)


def _find_header(rows: Iterable[Cells], delimiter: str, config: DataConfig) -> _Header:
    """Find the header among the first rows, where a title or notes may lie above it."""
    # A header ranks by how many of the image's and the caption's columns it names, then by width.
    best = _Header((0, 0), 0, [""])
    image_rows = []
    num_clean_paths = 0
    for number, row in itertools.islice(rows, _ROWS_ABOVE_HEADER):
        cells = [] if isinstance(row, Reject) else _trimmed([each.strip() for each in row])
        paths = list(filter(_IMAGE.fullmatch, cells))
        if len(cells) > 1 and paths:
            image_rows.append((number, cells))
            # With the wrong delimiter, part of a caption and the right one end up in the path.
            if delimiter == "\t" or not re.search(r"[\t,;|]", paths[0]):
                num_clean_paths += 1
            continue
        num_known = bool(image_field(cells, config)) + bool(caption_field(cells, config))
        score = num_known, sum(map(bool, cells))
        # The first line that names both columns stays. Below the data, only such a line counts.
        if score > best.score and best.score[0] < 2 and (num_known == 2 or not image_rows):
            best = _Header(score, number, cells)

    pair = next((row for _, row in image_rows if sum(map(bool, row)) == 2), None)
    if pair and best.score < (0, 2):  # There is no header, only a path and a caption.
        path = config.image_column or "file"
        caption = config.caption_column or "caption"
        names = [cell and (path if _IMAGE.fullmatch(cell) else caption) for cell in pair]
        best = best._replace(line=image_rows[0][0] - 1, names=names)
    names_both = best.score[0] == 2
    return best._replace(score=(names_both, num_clean_paths, *best.score))


def _named_rows(
    rows: Iterable[Cells], file_name: str, delimiter: str, header: _Header, config: DataConfig
) -> Table:
    """Give the rows below the header, with their cells under its names."""
    names = header.names
    caption = caption_field(names, config)

    def parse(number: int, cells: list[str] | Reject) -> TableRow | Reject | None:
        where = f"{file_name}:{number}"
        if isinstance(cells, Reject):
            return Reject(where, cells.reason, cells.detail)
        # Files that were joined repeat their header.
        if not _trimmed(cells) or [cell.strip() for cell in cells] == names:
            return None
        if len(cells) > len(names) and delimiter:
            if names[-1] != caption:
                detail = f"{len(cells)} cells under {len(names)} names: quote text that has"
                return Reject(where, MALFORMED, f"{detail} a {delimiter!r} in it")
            # A caption in the last column may hold the delimiter without quotes.
            cells[len(names) - 1 :] = [delimiter.join(cells[len(names) - 1 :])]
        fields: dict[str, Any] = {}
        for name, cell in itertools.zip_longest(names, cells, fillvalue=""):
            value = _list_or_text(cell) if name == caption else cell
            fields[name] = [fields[name], value] if name in fields else value
        return where, fields

    below_header = itertools.dropwhile(lambda row: row[0] <= header.line, rows)
    return Table(below_header, parse, (delimiter, names))


def _trimmed(cells: list[str]) -> list[str]:
    """Remove the empty cells from a row's end, in place, and return the row."""
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _split_lines(lines: Iterator[Line], delimiter: str) -> Iterator[Cells]:
    """Split lines into cells, of which a quoted one may span several lines.

    Whatever `csv` accepts stands. Where it fails, the lines that it took are put back, so that a
    stray quote spoils only its own line.
    """
    put_back: deque[Line] = deque()

    def take() -> Line | None:
        return put_back.popleft() if put_back else next(lines, None)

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
            listed = _PATH_AND_CAPTION.match(text)
            yield number, list(listed.groups()) if listed else [text]
        elif '"' not in text:
            yield number, text.rstrip("\n\x1a").split(delimiter)  # DOS ends a file with \x1a.
        else:
            taken: list[Line] = []
            try:
                cells = next(csv.reader(continued(text, taken), delimiter=delimiter, strict=True))
            except csv.Error:
                put_back.extendleft(reversed(taken))
                yield number, _split_loosely(text, delimiter)
            else:
                # `a.png, "a cat, asleep"` is quoted too, though the standard says it is not.
                spaced = not taken and any(cell.startswith(' "') for cell in cells)
                yield number, _split_loosely(text, delimiter) if spaced else cells


def _split_loosely(line: str, delimiter: str) -> list[str] | Reject:
    """Split a line, heeding only the quotes around a whole cell, with any spaces outside them."""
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
    """Parse a cell that holds a list of captions, as JSON or as Python prints it."""
    if _LIST.fullmatch(cell.strip()):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(cell)
        errors = (ValueError, SyntaxError, RecursionError, MemoryError)
        with contextlib.suppress(*errors), warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(cell.strip())
    return cell
