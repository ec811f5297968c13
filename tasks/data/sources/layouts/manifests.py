"""Tables, workbooks and lists whose rows give an image's path or URL, and its caption.

A file is proven to be a manifest if one of its first rows names an image, and those rows give it a
`Standing`. Of the proven files, those that stand highest are read. If none is proven, the likely
ones are read all the same, so that their rejects tell the user which columns they have.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from infra.errors import UserError
from tasks.data.config import DataConfig
from tasks.data.sources.base import IMAGE_SUFFIXES, NOTICE, Record, Reject, SourceFile
from tasks.data.sources.fields import Standing, image_field, row_standing
from tasks.data.sources.layouts.class_folders import may_hold_captions
from tasks.data.sources.layouts.sidecars import is_sidecar
from tasks.data.sources.listing import Listing
from tasks.data.sources.tables import Table
from tasks.data.sources.tables.csv_rows import csv_rows, workbook_rows
from tasks.data.sources.tables.json_rows import json_rows
from tasks.data.sources.tables.paths import locate_images, path_of
from tasks.data.sources.text import open_text

_KINDS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_TABLES = (*_KINDS, *(f"{each}.gz" for each in _KINDS), "/captions.txt", "/metadata.txt")
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_LISTS = (".txt", ".txt.gz", ".token", ".tab", ".lst", ".list")
_SAMPLED_ROWS = 20
_MANY_FILES = 200
_SMALLEST_AMONG_MANY = 2**12  # Bytes. Among many text files, the small ones are single captions.


def matches(listing: Listing, config: DataConfig) -> bool:
    """Return whether there is a table of words, even one whose columns the user has to name."""
    proven = _proven(listing, config)
    if any(proven.values()) or (proven and not listing.num_images):
        return True
    return any(file not in proven for file in _unproven(listing, config))


def has_captions_for_the_images(listing: Listing, config: DataConfig) -> bool:
    """Return whether images lie here, and a table gives them captions or has the user's column."""
    proven = _proven(listing, config, with_lists=False) if listing.num_images else {}
    return Standing.CAPTIONS in proven.values() or bool(proven and config.image_column)


def without_captions(listing: Listing, config: DataConfig) -> list[SourceFile]:
    """Return the tables that name the images and hold only numbers, file names or credits."""
    return [file for file, standing in _proven(listing, config).items() if not standing]


def beside_caption_files(listing: Listing, config: DataConfig) -> Iterator[SourceFile]:
    """Yield the tables of a folder of caption files, without the files that may be those."""
    for file in _tables_and_workbooks(listing):
        if not file.has_suffix(".json", ".txt") or _standing(listing, file, config) is not None:
            yield file


def scan(listing: Listing, config: DataConfig) -> Iterator[Record | Reject]:
    proven = _proven(listing, config)
    highest = max(proven.values(), default=None)
    # Tables of one name, in different folders, are parts of one whole.
    names = {file.basename for file, standing in proven.items() if standing == highest}
    chosen = [file for file in proven if file.basename in names]
    if not highest:
        chosen = [file for file in _unproven(listing, config) if file not in proven] or chosen
    for file in chosen:
        with _open_table(listing, file, config) as table:
            yield from locate_images(table, listing, file, config)
    listing.pass_over(
        "tables", (file for file in _tables_and_workbooks(listing) if file not in chosen)
    )


def _proven(
    listing: Listing, config: DataConfig, with_lists: bool = True
) -> dict[SourceFile, Standing]:
    """Return the files whose rows name images, each with its standing.

    Workbooks and then lists count only if they stand above every table, since they are often its
    draft.
    """
    found = {
        file: standing
        for file in _tables(listing)
        if (standing := _standing(listing, file, config)) is not None
    }
    smallest = _SMALLEST_AMONG_MANY if listing.count(*_LISTS) > _MANY_FILES else 0
    lists = (file for file in listing.files(*_LISTS) if (file.size or 0) >= smallest)
    for drafts in (listing.files(*_WORKBOOKS), lists if with_lists or config.image_column else ()):
        to_beat = max([Standing.LABELS, *found.values()])
        for file in drafts if to_beat < Standing.CAPTIONS else ():
            with contextlib.suppress(UserError):  # If nothing else fits, the file is named later.
                if (standing := _standing(listing, file, config)) and standing > to_beat:
                    found[file] = standing
    return found


def _tables_and_workbooks(listing: Listing) -> Iterator[SourceFile]:
    return itertools.chain(_tables(listing), listing.files(*_WORKBOOKS))


def _tables(listing: Listing) -> Iterator[SourceFile]:
    """Yield the files that may be tables. A list is one only if it is the whole source."""
    if listing.count() == 1:
        yield from listing.files(*_TABLES, *_LISTS)
        return
    for file in listing.files(*_TABLES):
        if not is_sidecar(listing, file):
            yield file


def _unproven(listing: Listing, config: DataConfig) -> Iterator[SourceFile]:
    """Yield the files that are likely to be meant as manifests, whatever their rows hold.

    Class folders often have a JSON file of settings, or a table far down, and those do not count.
    """
    if not listing.num_images or config.format == "manifest":
        yield from _tables_and_workbooks(listing)
        return
    for file in _tables(listing):
        name = file.basename.lower()
        if NOTICE.search(name):
            continue
        on_top = "/" not in file.name
        if name.startswith(("caption", "metadata")) or (on_top and not name.endswith(".json")):
            yield file
        elif on_top:
            # A manifest that is damaged, or has unusual columns, must not pass for settings.
            with open_text(listing, file, config) as text:
                start = text.read(2**16).lower()
            if not start.strip() or any(f'{suffix}"' in start for suffix in IMAGE_SUFFIXES):
                yield file


def _standing(listing: Listing, file: SourceFile, config: DataConfig) -> Standing | None:
    """Return the best that a file's first rows offer, or None if none of them names an image."""
    with _open_table(listing, file, config) as table:
        first = [row[1] for row in itertools.islice(table, _SAMPLED_ROWS) if isinstance(row, tuple)]
    if not any(_names_an_image(listing, file, fields, config) for fields in first):
        return None
    best = max(row_standing(fields, config) for fields in first)
    if NOTICE.search(file.name) and not (config.caption_column or config.caption_template):
        return Standing.TITLES if best == Standing.CAPTIONS else Standing.NOTHING
    return best


def _names_an_image(
    listing: Listing, file: SourceFile, fields: dict[str, Any], config: DataConfig
) -> bool:
    """Return whether a row of a file names an image."""
    field = image_field(fields, config)
    if not field:
        return False
    # Any JSON object or line can be read as a path with a caption, and a `target` is often a
    # class, so those take more proof.
    is_list = file.has_suffix(*_LISTS) and not f"/{file.name.lower()}".endswith(_TABLES)
    if not (is_list or file.has_suffix(".json") or field == "target"):
        return True
    path = path_of(fields, config)
    is_image = "://" in path or path.lower().endswith(IMAGE_SUFFIXES)
    if not is_list and (is_image or listing.has_image(file, path)):
        return True
    is_here = listing.namesakes(path) or (is_image and not listing.num_images)
    return bool(is_here) and may_hold_captions(listing, file, config)


@contextlib.contextmanager
def _open_table(listing: Listing, file: SourceFile, config: DataConfig) -> Iterator[Table]:
    """Open a manifest, with the reader that its suffix calls for."""
    if file.has_suffix(*_WORKBOOKS):
        yield Table.of(workbook_rows(file, config))
        return
    with open_text(listing, file, config) as text:
        is_json = "json" in file.name.lower().removesuffix(".gz").rpartition(".")[2]
        read_rows = json_rows if is_json else csv_rows
        yield read_rows(text, file.name, config)
