"""Images and nothing else. The name of an image's folder is its label, and makes its caption."""

import dataclasses
import itertools
import posixpath
import re
from collections.abc import Iterator

from infra.errors import UserError
from infra.storage import fetch
from tasks.data.config import DataConfig
from tasks.data.sources.base import IMAGE_SUFFIXES, NOTICE, Record, Reject, SourceFile
from tasks.data.sources.fields import LABEL_TEMPLATE, to_record
from tasks.data.sources.listing import Listing
from tasks.data.sources.text import open_text

_TEXT = re.compile(r"\.(te?xt|captions?|tags|token|tab|li?st|[ct]sv|(nd)?jsonl?|ya?ml)(\.gz)?$")
_OTHER = re.compile(
    r"\.(xls[xmb]?|ods|numbers|docx|xm[lp]|pkl|pickle|mat|h5|hdf5|db|sqlite3?|feather)$"
    r"|(caption|prompt|description|annotation)[^/]*$"
)
_SETTINGS = re.compile(r"(^|/)((dataset.)?info|config|settings|state)\.(json|ya?ml)$")
# A file's name, a key of JSON, and a checksum say nothing about an image.
_NO_WORDS = re.compile(r'[^\s",;]*\.[a-z]{3,4}\b|"[^"\n]*"\s*:|\b[0-9a-f]{32,}\b')
_WORD = re.compile(r"[^\W\d_]+")
_REPEATS = re.compile(r"\d{1,3}_(?=.*[^\W\d_])")  # kohya's `10_red barn`.


def matches(listing: Listing, config: DataConfig) -> bool:
    return listing.count(*IMAGE_SUFFIXES) > 0


def scan(listing: Listing, config: DataConfig) -> Iterator[Record | Reject]:
    if config.format != "folders":
        _refuse_unread_captions(listing, config)
    if not config.caption_template and not config.caption_column:
        if config.keep_uncaptioned:
            yield from (Record(file.name, file, ()) for file in listing.files(*IMAGE_SUFFIXES))
            return
        config = dataclasses.replace(config, caption_template=LABEL_TEMPLATE)
    folders = {_place(file)[0] for file in listing.files(*IMAGE_SUFFIXES)}
    numbered = all(map(_REPEATS.match, folders))
    if numbered and folders:
        listing.note(f"Labels lose the number of folders like {min(folders)}. {{folder}} has it.")
    if len(folders) == 1 and "{label}" in (config.caption_template or ""):
        listing.note(
            f"No captions were found, and every image is in the folder {min(folders)!r}, so all "
            "get the same caption. Set curate.captioner to have a model write one for each."
        )
    listing.captions_from.append("the names of folders")
    for file in listing.files(*IMAGE_SUFFIXES):
        folder, name = (each.replace("_", " ") for each in _place(file))
        label = folder.partition(" ")[2] if numbered else folder
        fields = {"label": label, "name": posixpath.splitext(name)[0], "folder": folder}
        yield to_record(file.name, file, fields, config)


def may_hold_captions(listing: Listing, file: SourceFile, config: DataConfig) -> bool:
    """Whether a file could say more than the folders' names do, as a list of classes cannot."""
    name = file.name.lower()
    if name.endswith(IMAGE_SUFFIXES) or NOTICE.search(name) or _SETTINGS.search(name):
        return False
    if not _TEXT.search(name):
        return bool(_OTHER.search(name))
    with open_text(listing, file, config) as text:
        start = "".join(text.readlines(2**16))[: 2**20].lower()
    words = set(_WORD.findall(_NO_WORDS.sub("", start)))
    return bool(words) and not words.issubset(_WORD.findall(" ".join(listing.folder_names)))


def _refuse_unread_captions(listing: Listing, config: DataConfig) -> None:
    unread = (file.name for file in listing.files() if may_hold_captions(listing, file, config))
    if names := list(itertools.islice(unread, 6)):
        raise UserError(
            f"{listing.label} has files that may hold captions, and that could not be matched to "
            f"its images: {', '.join(names[:5])}{' and more' * (len(names) > 5)}. Name a table's "
            "columns with data.image_column and data.caption_column, or save the captions as CSV "
            "or JSONL. To make captions from the folders' names, set data.format=folders."
        )


def _place(file: SourceFile) -> tuple[str, str]:
    folder, name = posixpath.split("/".join(fetch.split_member(file.url) or [file.url]))
    return posixpath.basename(folder).removesuffix(".zip"), name
