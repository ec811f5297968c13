"""Images with their captions beside them: `cat.jpg` and `cat.txt`, a caption on each line."""

import itertools
import json
import posixpath
from collections.abc import Iterator
from typing import Any

from infra import fetch
from tasks.data.config import DataConfig
from tasks.data.sources.base import (
    IMAGE_SUFFIXES,
    MALFORMED,
    MISSING,
    NO_CAPTION,
    TOO_LARGE,
    Listing,
    Record,
    Reject,
    SourceFile,
    names_picture,
)
from tasks.data.sources.fields import to_record
from tasks.data.sources.text import decode_text

_TEXT_SUFFIXES = (".txt", ".caption")
_NOT_CAPTIONS = ("readme", "license", "licence", "copying", "notice", "credits", "requirements")
_SAMPLED_FILES = 200

Sample = tuple[SourceFile, list[SourceFile]]


def matches(listing: Listing) -> bool:
    texts = itertools.islice(listing.files(*_TEXT_SUFFIXES), _SAMPLED_FILES)
    if any(_has_picture(listing, file) for file in texts):
        return True
    # A glob of images leaves their captions out of the listing.
    images = itertools.islice(listing.files(*IMAGE_SUFFIXES), _SAMPLED_FILES)
    return any(_sidecars(listing, image, with_json=False) for image in images)


def scan(listing: Listing, config: DataConfig) -> Iterator[Record | Reject]:
    def read(sample: Sample) -> tuple[Sample, list[bytes] | Reject]:
        try:
            return sample, [fetch.read_bytes(f.url, config.max_record_bytes) for f in sample[1]]
        except fetch.TooLargeError:
            return sample, Reject(sample[0].name, TOO_LARGE, "its caption's file is too large")
        except (FileNotFoundError, PermissionError) as error:
            return sample, Reject(sample[0].name, NO_CAPTION, str(error))

    with_json = bool(config.caption_template or config.caption_column or config.group_column)
    samples = ((f, _sidecars(listing, f, with_json)) for f in listing.files(*IMAGE_SUFFIXES))
    remote = any("://" in file.url for file in itertools.islice(listing.files(*IMAGE_SUFFIXES), 1))
    for (image, files), contents in (fetch.concurrently if remote else map)(read, samples):
        if isinstance(contents, Reject):
            yield contents
        elif not files:
            yield Reject(image.name, NO_CAPTION, "there is no .txt file beside it")
        else:
            yield _record(image, files, [decode_text(c, listing, config) for c in contents], config)
    for file in listing.files(*_TEXT_SUFFIXES):
        is_caption = not posixpath.basename(file.name).lower().startswith(_NOT_CAPTIONS)
        if is_caption and not _has_picture(listing, file):
            yield Reject(file.name, MISSING, "there is no image beside this caption")


def _record(
    image: SourceFile, files: list[SourceFile], texts: list[str], config: DataConfig
) -> Record | Reject:
    fields: dict[str, Any] = {}
    for file, text in zip(files, texts, strict=True):
        if not file.name.lower().endswith(".json"):
            fields["caption"] = fields["txt"] = text.split("\n")
            continue
        try:
            fields = dict(json.loads(text)) | fields
        except (ValueError, TypeError, RecursionError):
            return Reject(file.name, MALFORMED, "not a JSON object")
    return to_record(image.name, image, fields, config)


def _sidecars(listing: Listing, image: SourceFile, with_json: bool) -> list[SourceFile]:
    """The text file, and the JSON file if that is all there is or if its fields are needed."""
    if fetch.is_web(image.url):
        return []
    name = posixpath.basename(image.name)

    def first(*suffixes: str) -> list[SourceFile]:
        for suffix in suffixes:
            for stem in (posixpath.splitext(name)[0], name):
                if file := listing.beside(image, stem + suffix):
                    return [file]
        return []

    text = first(*_TEXT_SUFFIXES)
    return text + first(".json") if with_json or not text else text


def _has_picture(listing: Listing, file: SourceFile) -> bool:
    return names_picture(listing, file, posixpath.splitext(posixpath.basename(file.name))[0])
