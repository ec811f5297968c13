"""COCO's caption files as a source. The images lie in a folder or a zip nearby."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator

from tasks.data.config import DataConfig
from tasks.data.scratch import scratch_database
from tasks.data.sources.base import MALFORMED, NO_IMAGE, Record, Reject, SourceFile, TableRow
from tasks.data.sources.fields import row_standing
from tasks.data.sources.listing import Listing
from tasks.data.sources.tables import Table
from tasks.data.sources.tables.json_rows import members, survey
from tasks.data.sources.tables.paths import locate_images
from tasks.data.sources.text import open_text

# The two lists of a caption file, and the field of each on which they are joined.
_ID_FIELDS = {"images": "id", "annotations": "image_id"}
_OTHER_TASKS = re.compile("instances_|person_keypoints_|stuff_|panoptic_|image_info_")
_SMALLEST_WITH_SIDECARS = 2**16  # Bytes.
_MANY_FILES = 100


def matches(listing: Listing, config: DataConfig) -> bool:
    return any(_caption_files(listing, config))


def scan(listing: Listing, config: DataConfig) -> Iterator[Record | Reject]:
    for file in _caption_files(listing, config):
        yield from locate_images(Table.of(_rows(listing, file, config)), listing, file, config)


def _caption_files(listing: Listing, config: DataConfig) -> Iterator[SourceFile]:
    """Yield the JSON files that have both images and annotations of them in words."""
    count = listing.count(".json")
    for file in listing.files(".json"):
        if count > 1 and _OTHER_TASKS.match(file.basename.lower()):
            continue
        if count > _MANY_FILES and (file.size or 0) < _SMALLEST_WITH_SIDECARS:
            continue  # Each image has a JSON file, and opening them all would be slow.
        with open_text(listing, file, config) as text:
            lists = (e for e in survey(text, config) if e.is_item and e.key in _ID_FIELDS)
            first = {each.key: each.value for each in itertools.islice(lists, 2)}
        annotation = first.get("annotations")
        if (
            "images" not in first
            or not isinstance(annotation, dict)
            or "image_id" not in annotation
        ):
            continue
        # A detector's annotations have the same form.
        row = annotation | (first["images"] if type(first["images"]) is dict else {})
        if config.format == "coco" or row_standing(row, config):
            yield file


def _rows(listing: Listing, file: SourceFile, config: DataConfig) -> Iterator[TableRow | Reject]:
    """Yield a row for each annotation, and one without a caption for each image that has none.

    The two lists are joined on disk, since they may come in either order and be of any length.
    """
    with contextlib.closing(scratch_database()) as db, open_text(listing, file, config) as text:
        for table in _ID_FIELDS:
            db.execute(f"CREATE TABLE {table} (id TEXT, line INT, fields TEXT)")
        for each in members(text, file.name, config, 2):
            if isinstance(each, Reject):
                yield each
            elif each.key in _ID_FIELDS:
                fields = each.value if type(each.value) is dict else {}
                name = _ID_FIELDS[each.key]
                identifier = ascii(str(fields[name])) if name in fields else None
                row = identifier, each.line, json.dumps(fields)
                db.execute(f"INSERT INTO {each.key} VALUES (?, ?, ?)", row)
        db.execute("CREATE INDEX by_id ON images (id)")
        for identifier, line, annotation, image in db.execute(
            "SELECT id, a.line, a.fields, i.fields FROM annotations a LEFT JOIN images i USING (id)"
        ):
            where = f"{file.name}:{line}"
            if identifier is None:
                yield Reject(where, MALFORMED, "an annotation has no image_id")
            elif image is None:
                yield Reject(where, NO_IMAGE, f"no image has the id {identifier}")
            else:
                yield where, json.loads(image) | json.loads(annotation)
        for line, image in db.execute(
            "SELECT line, fields FROM images WHERE id IS NULL "
            "OR id NOT IN (SELECT id FROM annotations WHERE id IS NOT NULL)"
        ):
            yield f"{file.name}:{line}", json.loads(image)
