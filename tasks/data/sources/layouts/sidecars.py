"""A caption file for each image: beside it, in a parallel tree, or in a folder for the sample."""

import dataclasses
import itertools
import json
import posixpath
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from infra.storage import fetch
from infra.text import TextError
from tasks.data.config import DataConfig
from tasks.data.sources import base, fields, wording
from tasks.data.sources.base import IMAGE_NAME, IMAGE_SUFFIXES, Record, Reject, SourceFile
from tasks.data.sources.listing import Listing
from tasks.data.sources.text import caption_text

_TEXTS = (".txt", ".caption")
_JSON = (".json",)
_SAMPLED_FILES = 200
# Google Takeout follows an image's name with `.supplemental-metadata`, as far as there is room, and
# puts the number of a namesake last: `a(1).jpg` has `a.jpg.supplemental-met(1).json`.
_LONG_NAME = re.compile(rf"({IMAGE_NAME})(?:\.[^()/]*)?(\(\d+\))?\.json", re.IGNORECASE)
_COPY = re.compile(r"(.*?)(?:-edited)?(\(\d+\))?(\.\w+)")


class _Sample(NamedTuple):
    """An image with its caption files, and their contents or why those could not be read."""

    image: SourceFile
    files: list[SourceFile]
    contents: list[bytes] | Reject


def matches(listing: Listing, config: DataConfig) -> bool:
    """Return whether any of the first images has a caption file with words in it."""
    texts = itertools.islice(listing.files(*_TEXTS), _SAMPLED_FILES)
    if any(listing.has_image(file) and _has_words(listing, file, config) for file in texts):
        return True
    # A glob of images leaves their captions out of the listing.
    for image in itertools.islice(listing.images(), _SAMPLED_FILES):
        beside = _beside(listing, image, _TEXTS) + _beside(listing, image, _JSON)
        if config.takes_uncaptioned and any(file.has_suffix(*_JSON) for file in beside):
            return True  # Such a file may well have an empty caption.
        files = beside or _apart(listing, image, _TEXTS) or _apart(listing, image, _JSON)
        if any(_has_words(listing, file, config) for file in files):
            return True
    return False


def is_sidecar(listing: Listing, file: SourceFile) -> bool:
    """Return whether a text or JSON file is named after an image that lies beside it."""
    if not file.has_suffix(*_TEXTS, *_JSON):
        return False
    return listing.has_image(file) or bool(_LONG_NAME.fullmatch(file.basename))


def text_files(listing: Listing) -> Iterator[SourceFile]:
    """Yield the text files that are named after an image beside them."""
    return filter(listing.has_image, listing.files(*_TEXTS))


def scan(listing: Listing, config: DataConfig) -> Iterator[Record | Reject]:
    """Yield a record for each image, and then a reject for each caption file without one."""
    needs_json = config.caption_template or config.caption_column or config.group_column
    any_apart = False

    def with_caption_files(image: SourceFile) -> tuple[SourceFile, list[SourceFile]]:
        nonlocal any_apart
        files = _beside(listing, image, _TEXTS)
        if not files and (files := _apart(listing, image, _TEXTS)):
            any_apart = True
        if needs_json or not files:
            files += _beside(listing, image, _JSON) or _apart(listing, image, _JSON)
        return image, files

    # Only the reading is done on threads, since the catalog belongs to this one.
    pairs = map(with_caption_files, listing.images())
    first = next(listing.images(), None)
    mapper = fetch.concurrently if first and "://" in first.url else map
    for sample in mapper(lambda pair: _read(pair[0], pair[1], config), pairs):
        record = _record(listing, sample, config)
        if isinstance(record, Record):
            listing.credit(*sample.files)
        yield record

    # Account for the caption files that no image took.
    seconds = (
        file for file in listing.files(".caption") if listing.beside(file, f"{file.stem}.txt")
    )
    listing.pass_over("caption files beside a .txt file", seconds)
    texts = (file for file in listing.files(*_TEXTS) if not base.NOTICE.search(file.name))
    strays = (file for file in texts if not listing.has_image(file))
    if any_apart:
        unowned = (file for file in strays if not _image_of(listing, file))
        listing.pass_over("caption files that belong to no one image", unowned)
    else:
        for file in strays:
            yield Reject(file.name, base.MISSING, "there is no image beside this caption")


def _has_words(listing: Listing, file: SourceFile, config: DataConfig) -> bool:
    """Return whether a file may hold a caption. So may a damaged one, whose reject will say why."""
    plain = dataclasses.replace(config, keep_uncaptioned=False, trigger=None)
    record = _record(listing, _read(file, [file], plain), plain)
    if isinstance(record, Record):
        is_asked_for = config.caption_template or config.caption_column
        return bool(is_asked_for) or not all(map(str.isdigit, record.captions))
    return is_sidecar(listing, file) and record.reason != base.NO_CAPTION


def _read(image: SourceFile, files: list[SourceFile], config: DataConfig) -> _Sample:
    """Read an image's caption files. This may run on any thread."""
    contents: list[bytes] | Reject
    try:
        contents = [fetch.read_bytes(file.url, config.max_record_bytes) for file in files]
    except fetch.TooLargeError:
        contents = Reject(image.name, base.TOO_LARGE, "its caption's file is too large")
    except (FileNotFoundError, PermissionError) as error:
        contents = Reject(image.name, base.NO_CAPTION, str(error))
    return _Sample(image, files, contents)


def _record(listing: Listing, sample: _Sample, config: DataConfig) -> Record | Reject:
    """Make a record whose fields are the text files' lines and the JSON files' entries."""
    image, files, contents = sample
    if isinstance(contents, Reject):
        return contents
    if not files and config.takes_uncaptioned:
        return fields.uncaptioned(image, config)
    if not files:
        return Reject(image.name, base.NO_CAPTION, "there is no .txt file beside it")

    def json_beside() -> Any:
        return [json.loads(file.read()) for file in _beside(listing, image, _JSON)]

    row: dict[str, Any] = {}
    split = 0
    for file, data in zip(files, contents, strict=True):
        try:
            text = caption_text(listing, file.name, data, config)
            if file.has_suffix(*_JSON):
                row = dict(json.loads(text)) | row
            elif wording.is_caption(text) or wording.is_caption(text, listing.has_image(file)):
                lines, split = fields.caption_lines(text, json_beside, config)
                row["caption"] = row.get("caption", []) + lines
                row["txt"] = row["caption"]  # A template may use either name, as for a tar.
            else:
                row.setdefault("caption", [])
        except TextError as error:
            return Reject(file.name, base.MALFORMED, str(error))
        except (ValueError, TypeError, RecursionError):
            return Reject(file.name, base.MALFORMED, "not a JSON object")
    return fields.to_record(image.name, image, row, config, split=split)


def _beside(listing: Listing, image: SourceFile, suffixes: tuple[str, ...]) -> list[SourceFile]:
    """Return the first file like `a.txt` or `a.jpg.txt` beside an image, as a list of 0 or 1."""
    if fetch.is_web(image.url):  # There, every name seems to exist until it is fetched.
        return []
    for suffix in suffixes:
        for stem in (image.stem, image.basename):
            if file := listing.beside(image, stem + suffix):
                return [file]
    return _takeout_file(listing, image) if suffixes == _JSON else []


def _takeout_file(listing: Listing, image: SourceFile) -> list[SourceFile]:
    """Return the JSON file whose name begins with an image's whole name, as a list of 0 or 1."""
    wanted: list[tuple[str, str | None]] = [(image.basename, None)]
    if copy := _COPY.fullmatch(image.basename):  # An edited image shares its original's file.
        wanted.append((copy[1] + copy[3], copy[2]))
    for name, number in dict.fromkeys(wanted):
        for file in listing.named_after(image, name):
            match = _LONG_NAME.fullmatch(file.basename)
            if match and match.groups() == (name, number):
                return [file]
    return []


def _apart(listing: Listing, image: SourceFile, suffixes: tuple[str, ...]) -> list[SourceFile]:
    """Return an image's caption files that lie in another folder or have another name.

    Of several, those are taken whose paths have the most folders in common with the image's.
    """
    near = [each for each in listing.neighbours(image, suffixes) if _is_for_its_folder(each)]
    files = dict.fromkeys(listing.namesakes(image.name, suffixes) + near)
    own = [file for file in files if _image_of(listing, file) == image]
    shared = [len(file.folders & image.folders) for file in own]
    return [file for file, count in zip(own, shared, strict=True) if count == max(shared)]


def _image_of(listing: Listing, file: SourceFile) -> SourceFile | None:
    """Return the one image that a caption file with no image of its name beside it can mean."""
    if listing.has_image(file):
        return None
    images = listing.neighbours(file, IMAGE_SUFFIXES) if _is_for_its_folder(file) else []
    if not images:
        # `text/cat/1.txt` goes with `images/cat/1.jpg`, and never with `images/dog/1.jpg`.
        wanted = file.folders & listing.folder_names
        stem = posixpath.splitext(file.name)[0]
        images = [image for image in listing.namesakes(stem) if wanted <= image.folders]
    return images[0] if len(images) == 1 else None


def _is_for_its_folder(file: SourceFile) -> bool:
    """Return whether a file has a general name, as `caption.txt` has, and not an image's."""
    return fields.canonical(file.stem) in (
        *fields.CAPTION_FIELDS,
        "meta",
        "metadata",
        "info",
        "data",
    )
