"""Tables whose rows name images: manifests, workbooks, COCO's files and Parquet files of paths.

`csv_rows` and `json_rows` cut a text into rows, and `paths` finds the file that each row names.
With `known_rows`, a run passes over the rows of a large table that the last run has read.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tasks.data.sources.base import Reject, TableRow

RawRow = tuple[Any, Any]
"""A row's place, such as the number of its line, and its content, such as that line."""


@dataclass(frozen=True)
class Table:
    """A table that is read once. Finding where its rows end is cheap, and parsing them is not."""

    raw_rows: Iterator[RawRow]
    parse: Callable[[Any, Any], TableRow | Reject | None]
    """Turns a place and a content into a row, or into None if there is none, as in a blank line."""
    header: object = None
    """All that decides a row's fields beside its content, such as the names of the columns."""

    @classmethod
    def of(cls, rows: Iterable[TableRow | Reject]) -> "Table":
        """Make a table of rows that have been parsed already."""
        return cls(map(_as_raw, rows), _as_parsed)

    def __iter__(self) -> Iterator[TableRow | Reject]:
        """Parse the rows that have not been read yet."""
        for place, content in self.raw_rows:
            if row := self.parse(place, content):
                yield row


def _as_raw(row: TableRow | Reject) -> RawRow:
    """Put a sheet's name into each row's content, since it can say that the row is held out."""
    if isinstance(row, Reject):
        return row.where, row
    where, fields = row
    table_name = where.rpartition(":")[0]
    return where, (table_name, fields)


def _as_parsed(where: str, content: tuple[str, dict[str, Any]] | Reject) -> TableRow | Reject:
    return content if isinstance(content, Reject) else (where, content[1])
