"""Tables, workbooks and lists whose rows give an image's path or URL, and its caption.

A file is proven to be a manifest if one of its first rows names an image. If none is proven, the
likely ones are read all the same, so that their rejects tell the user which columns they have.
"""

import contextlib
import itertools
from collections.abc import Generator, Iterator

from infra.errors import UserError
from tasks.data.config import DataConfig
from tasks.data.sources.base import IMAGE_SUFFIXES, Record, Reject, SourceFile, TableRow
from tasks.data.sources.csv_rows import csv_rows, workbook_rows
from tasks.data.sources.fields import caption_field, image_field
from tasks.data.sources.json_rows import json_rows
from tasks.data.sources.layouts.class_folders import may_hold_captions
from tasks.data.sources.listing import Listing
from tasks.data.sources.paths import locate_images, path_of
from tasks.data.sources.text import open_text

_KINDS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_TABLES = (*_KINDS, *(f"{each}.gz" for each in _KINDS), "/captions.txt", "/metadata.txt")
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_LISTS = (".txt", ".txt.gz", ".token", ".tab", ".lst", ".list")
_SAMPLED_ROWS = 20
_MANY_FILES = 200
_SMALLEST_AMONG_MANY = 2**12  # Bytes. Among many text files, the small ones are single captions.


def matches(listing: Listing, config: DataConfig) -> bool:
    """Return whether there is a table, even one whose columns the user will have to name."""
    return any(_unproven(listing, config)) or bool(_proven(listing, config))


def describes_the_images(listing: Listing, config: DataConfig, with_captions: bool) -> bool:
    """Return whether images lie here and a table names them."""
    return bool(listing.num_images and _proven(listing, config, with_captions, with_lists=False))


def scan(listing: Listing, config: DataConfig) -> Iterator[Record | Reject]:
    chosen = _proven(listing, config) or list(_unproven(listing, config))
    for file in chosen:
        yield from locate_images(_rows(listing, file, config), listing, file, config)
    for file in itertools.chain(_tables(listing), listing.files(*_WORKBOOKS)):
        if file not in chosen:
            listing.note(f"{file.name} was passed over: no captions were taken from it.")


def _proven(
    listing: Listing, config: DataConfig, with_captions: bool = False, with_lists: bool = True
) -> list[SourceFile]:
    """Return the files whose rows name images, and with `with_captions` give captions too.

    Workbooks and then lists count only if no table does, since they are often its draft.
    """

    def fits(file: SourceFile) -> bool:
        with contextlib.suppress(UserError):  # If nothing else fits, the file is named later.
            return _names_images(listing, file, config, with_captions=True)
        return False

    if config.caption_column:
        with_captions = True
    found = [
        file for file in _tables(listing) if _names_images(listing, file, config, with_captions)
    ]
    found = found or list(filter(fits, listing.files(*_WORKBOOKS)))
    if found or not (with_lists or config.image_column):
        return found
    smallest = _SMALLEST_AMONG_MANY if listing.count(*_LISTS) > _MANY_FILES else 0
    return [file for file in listing.files(*_LISTS) if (file.size or 0) >= smallest and fits(file)]


def _tables(listing: Listing) -> Iterator[SourceFile]:
    """Yield the files that may be tables. A list is one only if it is the whole source."""
    if listing.count() == 1:
        yield from listing.files(*_TABLES, *_LISTS)
        return
    for file in listing.files(*_TABLES):
        is_sidecar = file.has_suffix(".json", ".txt") and listing.has_image(file)
        if not is_sidecar:
            yield file


def _unproven(listing: Listing, config: DataConfig) -> Iterator[SourceFile]:
    """Yield the files that are likely to be meant as manifests, whatever their rows hold.

    Class folders often have a JSON file of settings, or a table far down, and those do not count.
    """
    if not listing.num_images or config.format == "manifest":
        yield from itertools.chain(_tables(listing), listing.files(*_WORKBOOKS))
        return
    for file in _tables(listing):
        name = file.basename.lower()
        on_top = "/" not in file.name
        if name.startswith(("caption", "metadata")) or (on_top and not name.endswith(".json")):
            yield file
        elif on_top:
            # A manifest that is damaged, or has unusual columns, must not pass for settings.
            with open_text(listing, file, config) as text:
                start = text.read(2**16).lower()
            if not start.strip() or any(f'{suffix}"' in start for suffix in IMAGE_SUFFIXES):
                yield file


def _names_images(
    listing: Listing, file: SourceFile, config: DataConfig, with_captions: bool
) -> bool:
    """Return whether one of a file's first rows names an image."""
    is_list = file.has_suffix(*_LISTS) and not f"/{file.name.lower()}".endswith(_TABLES)
    with contextlib.closing(_rows(listing, file, config)) as rows:
        for row in itertools.islice(rows, _SAMPLED_ROWS):
            if isinstance(row, Reject):
                continue
            _, fields = row
            field = image_field(fields, config)
            has_caption = caption_field(fields, config) or config.caption_template
            if not field or (with_captions and not has_caption):
                continue
            # Any JSON object or line can be read as a path with a caption, and a `target` is
            # often a class, so those take more proof.
            if not (is_list or file.has_suffix(".json") or field == "target"):
                return True
            path = path_of(fields, config)
            is_image = "://" in path or path.lower().endswith(IMAGE_SUFFIXES)
            if not is_list and (is_image or listing.has_image(file, path)):
                return True
            if listing.namesakes(path) or (is_image and not listing.num_images):
                return may_hold_captions(listing, file, config)
    return False


def _rows(
    listing: Listing, file: SourceFile, config: DataConfig
) -> Generator[TableRow | Reject, None, None]:
    """Yield a manifest's rows, with the reader that its suffix calls for."""
    if file.has_suffix(*_WORKBOOKS):
        yield from workbook_rows(file, config)
        return
    with open_text(listing, file, config) as text:
        is_json = "json" in file.name.lower().removesuffix(".gz").rpartition(".")[2]
        read_rows = json_rows if is_json else csv_rows
        yield from read_rows(text, file.name, config)
