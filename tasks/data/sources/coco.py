"""COCO's caption files, whose images lie in a folder or a zip nearby."""

import contextlib
import json
import posixpath
import re
from collections.abc import Iterator

from tasks.data.config import DataConfig
from tasks.data.scratch import insert, scratch_database
from tasks.data.sources.base import MALFORMED, NO_IMAGE, Listing, Record, Reject, SourceFile
from tasks.data.sources.json_rows import Row, survey, unreadable_rest
from tasks.data.sources.json_stream import JsonError, JsonStream
from tasks.data.sources.paths import locate_images
from tasks.data.sources.text import open_text

_ID_FIELDS = {"images": "id", "annotations": "image_id"}
_OTHER_TASKS = re.compile("instances_|person_keypoints_|stuff_|panoptic_|image_info_")
_SMALLEST_WITH_SIDECARS = 2**16
_MANY_FILES = 100


def matches(listing: Listing) -> bool:
    return any(_caption_files(listing, DataConfig()))


def scan(listing: Listing, config: DataConfig) -> Iterator[Record | Reject]:
    for file in _caption_files(listing, config):
        yield from locate_images(_rows(listing, file, config), listing, file, config)


def _caption_files(listing: Listing, config: DataConfig) -> Iterator[SourceFile]:
    count = listing.count(".json")
    for file in listing.files(".json"):
        name = posixpath.basename(file.name).lower()
        if count > 1 and _OTHER_TASKS.match(name):
            continue
        if count > _MANY_FILES and (file.size or 0) < _SMALLEST_WITH_SIDECARS:
            continue  # Each picture has a JSON file, and opening them all would be slow.
        with open_text(listing, file, config) as text:
            top = survey(text, config)
        first = next(iter(top["annotations"]), None) if _has_lists(top) else None
        if isinstance(first, dict) and "image_id" in first:
            yield file


def _has_lists(top: dict[str, object]) -> bool:
    return all(isinstance(top.get(key), list) for key in _ID_FIELDS)


def _rows(listing: Listing, file: SourceFile, config: DataConfig) -> Iterator[Row | Reject]:
    """A row for each annotation, and one without a caption for each image that has none."""
    with contextlib.closing(scratch_database()) as db, open_text(listing, file, config) as text:
        for table in _ID_FIELDS:
            db.execute(f"CREATE TABLE {table} (id TEXT, line INT, fields TEXT)")
        stream = JsonStream(text, config.max_record_bytes)
        try:
            for key in stream.keys():  # noqa: SIM118
                if key in _ID_FIELDS:
                    insert(db, key, _entries(stream, _ID_FIELDS[key]))
                else:
                    stream.skip()
        except JsonError as error:
            yield unreadable_rest(file.name, error)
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


def _entries(stream: JsonStream, id_field: str) -> Iterator[tuple[str | None, int, str]]:
    for line in stream.items():
        value = stream.value()
        fields = value if isinstance(value, dict) else {}
        identifier = ascii(str(fields[id_field])) if id_field in fields else None
        yield identifier, line, json.dumps(fields)
