"""JSONL, JSON, CSV and TSV files whose rows give an image's path or URL, and its caption."""

import contextlib
import itertools
import posixpath
from collections.abc import Generator, Iterator

from tasks.data.config import DataConfig
from tasks.data.sources.base import (
    IMAGE_SUFFIXES,
    Listing,
    Record,
    Reject,
    SourceFile,
    names_picture,
)
from tasks.data.sources.csv_rows import csv_rows
from tasks.data.sources.fields import image_field
from tasks.data.sources.json_rows import Row, json_rows
from tasks.data.sources.paths import locate_images
from tasks.data.sources.text import open_text

_KINDS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_SUFFIXES = (*_KINDS, *(f"{each}.gz" for each in _KINDS), "/captions.txt", "/metadata.txt")
_SAMPLED_ROWS = 20
_SAMPLED_CHARACTERS = 2**16


def matches(listing: Listing) -> bool:
    """Whether there is a table, even one whose columns will have to be named by the user."""
    is_sure = any(_is_surely_a_table(listing, file) for file in _tables(listing))
    return is_sure or describes_the_images(listing)


def describes_the_images(listing: Listing) -> bool:
    """Whether images lie here and a table names them. Then nothing else in the folder counts."""
    return listing.count(*IMAGE_SUFFIXES) > 0 and any(
        _names_images(listing, file, DataConfig()) for file in _tables(listing)
    )


def scan(listing: Listing, config: DataConfig) -> Iterator[Record | Reject]:
    tables = list(_tables(listing))
    chosen = [file for file in tables if _names_images(listing, file, config)]
    chosen = chosen or [file for file in tables if _is_surely_a_table(listing, file)]
    for file in tables:
        if file in chosen:
            yield from locate_images(_rows(listing, file, config), listing, file, config)
        else:
            listing.note(f"{file.name} was passed over: no column of it names images.")


def _tables(listing: Listing) -> Iterator[SourceFile]:
    alone = listing.count() == 1
    for file in listing.files(*_SUFFIXES, *([".txt"] if alone else [])):
        stem, suffix = posixpath.splitext(posixpath.basename(file.name))
        # A JSON or text file that is named after a picture is that picture's own.
        if (
            alone
            or suffix.lower() not in (".json", ".txt")
            or not names_picture(listing, file, stem)
        ):
            yield file


def _is_surely_a_table(listing: Listing, file: SourceFile) -> bool:
    """Class folders often have a JSON file of settings, or a table far down, among them."""
    if not listing.count(*IMAGE_SUFFIXES):
        return True
    name = posixpath.basename(file.name).lower()
    if name.startswith(("caption", "metadata")):
        return True
    if "/" in file.name or not name.endswith(".json"):
        return "/" not in file.name
    # A manifest that is damaged, or has unusual columns, must not pass for settings.
    with open_text(listing, file, DataConfig()) as text:
        start = text.read(_SAMPLED_CHARACTERS).lower()
    return not start.strip() or any(f'{suffix}"' in start for suffix in IMAGE_SUFFIXES)


def _names_images(listing: Listing, file: SourceFile, config: DataConfig) -> bool:
    with contextlib.closing(_rows(listing, file, config)) as rows:
        for row in itertools.islice(rows, _SAMPLED_ROWS):
            if isinstance(row, Reject) or not (field := image_field(row[1], config)):
                continue
            # Any JSON object can be read as paths with captions, so that takes more proof.
            value = str(row[1][field])
            if not file.name.lower().endswith(".json") or value.lower().endswith(IMAGE_SUFFIXES):
                return True
            if "://" in value or names_picture(listing, file, value):
                return True
    return False


def _rows(
    listing: Listing, file: SourceFile, config: DataConfig
) -> Generator[Row | Reject, None, None]:
    with open_text(listing, file, config) as text:
        is_json = "json" in file.name.lower().removesuffix(".gz").rpartition(".")[2]
        yield from (json_rows if is_json else csv_rows)(text, file.name, config)
