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
from tasks.data.sources.fields import LABEL_TEMPLATE, to_record, uncaptioned
from tasks.data.sources.listing import Listing
from tasks.data.sources.text import open_text

_TEXT_FILE = re.compile(
    r"\.(te?xt|captions?|tags|token|tab|li?st|[ct]sv|(nd)?jsonl?|ya?ml)(\.gz)?$"
)
_UNREADABLE_CAPTION_FILE = re.compile(
    r"\.(xls[xmb]?|ods|numbers|docx|xm[lp]|pkl|pickle|mat|h5|hdf5|db|sqlite3?|feather)$"
    r"|(caption|prompt|description|annotation)[^/]*$"
)
_SETTINGS_FILE = re.compile(r"(^|/)((dataset.)?info|config|settings|state)\.(json|ya?ml)$")
# A file's name, a key of JSON, and a checksum say nothing about an image.
_NOT_WORDS = re.compile(r'[^\s",;]*\.[a-z]{3,4}\b|"[^"\n]*"\s*:|\b[0-9a-f]{32,}\b')
_WORD = re.compile(r"[^\W\d_]+")
_REPEATS = re.compile(r"\d{1,3}_(?=.*[^\W\d_])")  # kohya's trainers repeat `10_red barn` 10 times.


def matches(listing: Listing, config: DataConfig) -> bool:
    return listing.num_images > 0


def scan(listing: Listing, config: DataConfig) -> Iterator[Record | Reject]:
    """Yield a record for each image, with the fields `label`, `name` and `folder`."""
    if config.format != "folders":
        _refuse_unread_captions(listing, config)
    if not config.caption_template and not config.caption_column:
        if config.takes_uncaptioned:
            yield from (uncaptioned(file, config) for file in listing.images())
            return
        config = dataclasses.replace(config, caption_template=LABEL_TEMPLATE)
    folders = {_folder_and_name(file)[0] for file in listing.images()}
    are_numbered = all(map(_REPEATS.match, folders))
    if are_numbered and folders:
        listing.note(f"Labels lose the number of folders like {min(folders)}. {{folder}} has it.")
    if len(folders) == 1 and "{label}" in (config.caption_template or ""):
        listing.note(
            f"No captions were found, and every image is in the folder {min(folders)!r}, so all "
            "get the same caption. Set curate.captioner to have a model write one for each."
        )
    listing.captions_from.append("the names of folders")
    for file in listing.images():
        folder, name = (each.replace("_", " ") for each in _folder_and_name(file))
        label = folder.partition(" ")[2] if are_numbered else folder
        fields = {"label": label, "name": posixpath.splitext(name)[0], "folder": folder}
        yield to_record(file.name, file, fields, config)


def may_hold_captions(listing: Listing, file: SourceFile, config: DataConfig) -> bool:
    """Return whether a file could say more than the folders' names. A list of classes cannot."""
    name = file.name.lower()
    if name.endswith(IMAGE_SUFFIXES) or NOTICE.search(name) or _SETTINGS_FILE.search(name):
        return False
    if not _TEXT_FILE.search(name):
        return bool(_UNREADABLE_CAPTION_FILE.search(name))
    with open_text(listing, file, config) as text:
        start = "".join(text.readlines(2**16))[: 2**20].lower()
    words = set(_WORD.findall(_NOT_WORDS.sub("", start)))
    return bool(words) and not words.issubset(_WORD.findall(" ".join(listing.folder_names)))


def _refuse_unread_captions(listing: Listing, config: DataConfig) -> None:
    """Stop before training on the folders' names while the user's own captions lie unread."""
    unread = (file.name for file in listing.files() if may_hold_captions(listing, file, config))
    names = list(itertools.islice(unread, 6))
    if names:
        more = " and more" if len(names) > 5 else ""
        raise UserError(
            f"{listing.label} has files that may hold captions, and that could not be matched to "
            f"its images: {', '.join(names[:5])}{more}. Name a table's columns with "
            "data.image_column and data.caption_column, or save the captions as CSV or JSONL. To "
            "make captions from the folders' names, set data.format=folders."
        )


def _folder_and_name(file: SourceFile) -> tuple[str, str]:
    """Return the names of a file's folder and of the file. A zip counts as a folder."""
    folder, name = posixpath.split("/".join(fetch.split_member(file.url) or [file.url]))
    return posixpath.basename(folder).removesuffix(".zip"), name
