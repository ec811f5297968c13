"""Images and nothing else. The name of an image's folder is its label, and makes its caption."""

import dataclasses
import itertools
import posixpath
import re
from collections.abc import Collection, Iterator

from infra.errors import UserError
from tasks.data.config import DataConfig
from tasks.data.sources import splits, wording
from tasks.data.sources.base import (
    IMAGE_SUFFIXES,
    NOTICE,
    Record,
    Reject,
    SourceFile,
    is_general_folder,
)
from tasks.data.sources.catalog import spelled
from tasks.data.sources.fields import LABEL_TEMPLATE, to_record, uncaptioned
from tasks.data.sources.listing import Listing
from tasks.data.sources.text import open_text

WITHOUT_CAPTIONS = "tables without captions"

_TEXT_FILE = re.compile(
    r"\.(te?xt|captions?|tags|token|tab|li?st|[ct]sv|(nd)?jsonl?|ya?ml)(\.gz)?$"
)
_UNREADABLE_CAPTION_FILE = re.compile(
    r"\.(xls[xmb]?|ods|numbers|docx|xml|pkl|pickle|mat|h5|hdf5|db|sqlite3?|feather)$"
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
    """Yield a record for each image, with the fields `label`, `name`, `folder` and `split`."""
    if config.format != "folders":
        refuse_unread_captions(listing, config)
    examples = {listing.inner_folder(file): file for file in listing.images()}
    sides = splits.sides_of_class_folders(examples)
    if not config.caption_template and not config.caption_column:
        if config.takes_uncaptioned:
            for file in listing.images():
                side = sides.get(listing.inner_folder(file), "")
                yield dataclasses.replace(uncaptioned(file, config), fields={"split": side})
            return
        config = dataclasses.replace(config, caption_template=LABEL_TEMPLATE)

    # Find the folder that gives each image its label.
    classes = _classes(examples, sides)
    uses_labels = "{label}" in (config.caption_template or "")
    if uses_labels and config.format != "folders":
        _require_classes(listing, classes)
        if any(classes.values()):  # A competition's test images have no class.
            unlabelled = {path for path in sides if not classes[path]}
            files = (file for file in listing.images() if listing.inner_folder(file) in unlabelled)
            listing.leave_out("images of a split that lie in no class", files if unlabelled else ())
            examples = {path: examples[path] for path in examples.keys() - unlabelled}
    folders = {path: _folder_of(file) for path, file in examples.items()}
    labels = {path: classes[path] or folders[path] for path in examples}

    names = set(labels.values())
    are_numbered = all(map(_REPEATS.match, names))
    if are_numbered and names:
        listing.note(f"Labels lose the number of folders like {min(names)}. {{folder}} has it.")
    if len(names) == 1 and uses_labels:
        listing.note(
            f"No captions were found, and every image is in the folder {min(names)!r}, so all "
            "get the same caption. Set curate.captioner to have a model write one for each."
        )
    listing.captions_from.append("the names of folders")
    for file in listing.images():
        path = listing.inner_folder(file)
        label = labels[path].replace("_", " ")
        fields = {
            "label": label.partition(" ")[2] if are_numbered else label,
            "name": file.stem.replace("_", " "),
            "folder": folders[path].replace("_", " "),
            "split": sides.get(path, ""),
        }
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
    if wording.is_boxes(start):
        return False
    words = set(_WORD.findall(_NOT_WORDS.sub("", start)))
    return bool(words) and not words.issubset(_WORD.findall(" ".join(listing.folder_names)))


def refuse_unread_captions(listing: Listing, config: DataConfig) -> None:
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


def _classes(paths: Collection[str], sides: Collection[str]) -> dict[str, str | None]:
    """Give each path's innermost folder that is named neither like `images` nor as a split."""

    def telling_names(path: str) -> list[str]:
        names = [name for name in path.split("/") if not (path in sides and splits.claims(name))]
        return [name for name in names if name and not is_general_folder(name)]

    # Beside `sketch/`, even `photo/` is a class, and so is `train/` beside `car/`.
    parents = {
        posixpath.dirname(path) for path in paths if posixpath.basename(path) in telling_names(path)
    }
    classes: dict[str, str | None] = {}
    for path in paths:
        is_among_classes = path and posixpath.dirname(path) in parents
        names = [posixpath.basename(path)] if is_among_classes else telling_names(path)
        classes[path] = names[-1] if names else None
    return classes


def _folder_of(file: SourceFile) -> str:
    """Return the name of a file's folder, which may be the source itself. A zip counts as one."""
    return posixpath.basename(posixpath.dirname(spelled(file.path))).removesuffix(".zip")


def _require_classes(listing: Listing, classes: dict[str, str | None]) -> None:
    """Stop where the folders' names say nothing about the images, as in a detector's dataset."""
    if len(set(classes.values())) > 1:
        return
    texts = listing.files(".txt")
    boxes = (file for file in texts if listing.namesakes(posixpath.splitext(file.name)[0]))
    if file := next(boxes, None):
        cause = f"files such as {file.name} are empty, or hold only numbers, boxes or names"
    elif tables := listing.passed_over.get(WITHOUT_CAPTIONS):
        cause = f"it has only {tables}, whose column data.caption_column could name"
    elif any(classes) and not any(classes.values()):
        cause = f"its images lie in {max(classes)}/"
    else:
        return
    raise UserError(
        f"{listing.label} has no captions and no class folders: {cause}. Add captions, or set "
        "curate.captioner, data.trigger or a data.caption_template without {label}."
    )
