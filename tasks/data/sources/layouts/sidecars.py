"""A caption file for each image: beside it, in a parallel tree, or in a folder for the sample."""

import itertools
import json
import posixpath
import re
from collections.abc import Iterator
from typing import Any

from infra.storage import fetch
from infra.text import TextError
from tasks.data.config import DataConfig
from tasks.data.sources import base, fields
from tasks.data.sources.base import IMAGE_SUFFIXES, Record, Reject, SourceFile
from tasks.data.sources.listing import Listing
from tasks.data.sources.text import caption_text

_TEXTS = (".txt", ".caption")
_JSON = (".json",)
_SAMPLED_FILES = 200
_LETTER = re.compile(r"[^\W\d_]")

Sample = tuple[SourceFile, list[SourceFile]]


def matches(listing: Listing, config: DataConfig) -> bool:
    if any(map(listing.has_image, itertools.islice(listing.files(*_TEXTS), _SAMPLED_FILES))):
        return True
    # A glob of images leaves their captions out of the listing.
    for image in itertools.islice(listing.files(*IMAGE_SUFFIXES), _SAMPLED_FILES):
        if _beside(listing, image, _TEXTS + _JSON):
            return True
        files = _apart(listing, image, _TEXTS) or _apart(listing, image, _JSON)
        record = files and _record(listing, *_read((image, files), config), config)
        if isinstance(record, Record) and record.captions:
            return True
    return False


def scan(listing: Listing, config: DataConfig) -> Iterator[Record | Reject]:
    with_json = bool(config.caption_template or config.caption_column or config.group_column)
    any_apart = False

    def sample(image: SourceFile) -> Sample:
        nonlocal any_apart
        if not (files := _beside(listing, image, _TEXTS)):
            any_apart |= bool(files := _apart(listing, image, _TEXTS))
        if with_json or not files:
            files += _beside(listing, image, _JSON) or _apart(listing, image, _JSON)
        return image, files

    samples = map(sample, listing.files(*IMAGE_SUFFIXES))
    remote = any("://" in file.url for file in itertools.islice(listing.files(*IMAGE_SUFFIXES), 1))
    mapper = fetch.concurrently if remote else map
    for found, contents in mapper(lambda each: _read(each, config), samples):
        if isinstance(record := _record(listing, found, contents, config), Record):
            listing.credit(*found[1])
        yield record
    for file in listing.files(*_TEXTS):
        if listing.has_image(file):
            stem, suffix = posixpath.splitext(posixpath.basename(file.name))
            if suffix.lower() == ".caption" and listing.beside(file, f"{stem}.txt"):
                listing.note("Where an image has a .txt file, its .caption file was passed over.")
        elif base.NOTICE.search(file.name):
            continue
        elif not any_apart:
            yield Reject(file.name, base.MISSING, "there is no image beside this caption")
        elif not _image_of(listing, file):
            listing.note(f"{file.name} was passed over: it belongs to no one image.")


def _read(sample: Sample, config: DataConfig) -> tuple[Sample, list[bytes] | Reject]:
    try:
        return sample, [fetch.read_bytes(file.url, config.max_record_bytes) for file in sample[1]]
    except fetch.TooLargeError:
        return sample, Reject(sample[0].name, base.TOO_LARGE, "its caption's file is too large")
    except (FileNotFoundError, PermissionError) as error:
        return sample, Reject(sample[0].name, base.NO_CAPTION, str(error))


def _record(
    listing: Listing, sample: Sample, contents: list[bytes] | Reject, config: DataConfig
) -> Record | Reject:
    image, files = sample
    if isinstance(contents, Reject):
        return contents
    if not files and not config.keep_uncaptioned:
        return Reject(image.name, base.NO_CAPTION, "there is no .txt file beside it")

    def json_beside() -> Any:
        return [json.loads(file.read()) for file in _beside(listing, image, _JSON)]

    row: dict[str, Any] = {}
    split = 0
    for file, data in zip(files, contents, strict=True):
        try:
            text = caption_text(listing, file.name, data, config)
            if file.name.lower().endswith(_JSON):
                row = dict(json.loads(text)) | row
            elif _LETTER.search(text) or listing.has_image(file):  # YOLO's boxes are no captions.
                lines, split = fields.caption_lines(text, json_beside, config)
                row["caption"] = row["txt"] = row.get("caption", []) + lines
        except TextError as error:
            return Reject(file.name, base.MALFORMED, str(error))
        except (ValueError, TypeError, RecursionError):
            return Reject(file.name, base.MALFORMED, "not a JSON object")
    return fields.to_record(image.name, image, row, config, split=split)


def _beside(listing: Listing, image: SourceFile, suffixes: tuple[str, ...]) -> list[SourceFile]:
    name = posixpath.basename(image.name)
    names = (stem + each for each in suffixes for stem in (posixpath.splitext(name)[0], name))
    found = (listing.beside(image, each) for each in names if not fetch.is_web(image.url))
    return list(itertools.islice(filter(None, found), 1))


def _apart(listing: Listing, image: SourceFile, suffixes: tuple[str, ...]) -> list[SourceFile]:
    """Those of an image's files whose paths have the most folders in common with its own."""
    near = [each for each in listing.neighbours(image, suffixes) if _is_for_its_folder(each)]
    files = dict.fromkeys(listing.namesakes(image.name, suffixes) + near)
    own = [file for file in files if _image_of(listing, file) == image]
    shared = [len(file.folders & image.folders) for file in own]
    return [file for file, count in zip(own, shared, strict=True) if count == max(shared)]


def _image_of(listing: Listing, file: SourceFile) -> SourceFile | None:
    """The one image that a file which lies beside no namesake can belong to."""
    if listing.has_image(file):
        return None
    if not (images := _is_for_its_folder(file) and listing.neighbours(file, IMAGE_SUFFIXES)):
        # `text/cat/1.txt` goes with `images/cat/1.jpg`, and never with `images/dog/1.jpg`.
        wanted = file.folders & listing.folder_names
        stem = posixpath.splitext(file.name)[0]
        images = [image for image in listing.namesakes(stem) if wanted <= image.folders]
    return images[0] if len(images) == 1 else None


def _is_for_its_folder(file: SourceFile) -> bool:
    stem = fields.canonical(posixpath.splitext(posixpath.basename(file.name))[0])
    return stem in (*fields.CAPTION_FIELDS, "meta", "metadata", "info", "data")
