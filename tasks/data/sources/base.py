"""The types with which a source's layout reports its images, and what is wrong with them."""

import contextlib
import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import IO, Any

from infra.storage import fetch
from tasks.data.config import DataConfig

# Why something was rejected. `infra.images` adds "not an image".
BAD_CHECKSUM = "bad checksum"
MALFORMED = "malformed"
MISSING = "missing"
NO_CAPTION = "no caption"
NO_IMAGE = "no image"
TOO_LARGE = "too large"
TRUNCATED = "truncated"
UNREACHABLE = "unreachable"

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".jfif"),
    *(".jpe", ".ppm", ".pgm", ".jp2", ".mpo", ".jif", ".apng", ".pnm", ".pbm", ".j2k", ".jpf"),
    *(".heic", ".heif", ".hif", ".jxl", ".svg"),  # Where these cannot be decoded, a reject says so.
)
# A pattern for an image's path. Flickr's token files number its captions: `a.jpg#0`.
IMAGE_NAME = rf".*?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})(?:#\d+)?"
# Text files that are about a dataset, and hold no captions.
NOTICE = re.compile(
    r"(^|/)(readme|licen[sc]e|copying|notice|credits|attribution|requirements|(md5|sha256)sums)"
    r"[^/]*$",
    re.IGNORECASE,
)

# The words of folders that say nothing about what their images show.
_GENERAL_WORDS = {
    *("image", "images", "img", "imgs", "jpegimages", "photo", "photos", "pictures", "pics"),
    *("jpg", "jpeg", "png", "rgb", "originals", "data", "dataset", "files"),
}

TableRow = tuple[str, dict[str, Any]]  # A row's place, and its fields by name.


def words_of(name: str) -> list[str]:
    """Split a name such as `trainImages_2017` into its words, in lower case and without digits."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFC", name))
    return re.findall(r"[^\W\d_]+", spaced.lower())


def is_general_folder(name: str) -> bool:
    """Return whether a folder is called `images`, `train_imgs` or the like, and so is no class."""
    words = set(words_of(name))
    return bool(words & _GENERAL_WORDS) and words <= {*_GENERAL_WORDS, "train", "val", "test"}


@dataclass(frozen=True, slots=True)
class SourceFile:
    """A file as a listing saw it, or the output of a `pipe:` command."""

    name: str
    """The path from the source's folder. It stays the same when that folder moves."""
    url: str
    size: int | None = None
    stamp: str = ""
    """A text that changes when the content does: the size, with an etag or a time."""

    @property
    def path(self) -> str:
        """The absolute path, in which a zip counts as a folder."""
        return "/".join(fetch.split_member(self.url) or [self.url])

    @property
    def basename(self) -> str:
        return posixpath.basename(self.name)

    @property
    def stem(self) -> str:
        """The name without its folders and its last suffix."""
        return posixpath.splitext(self.basename)[0]

    @property
    def folders(self) -> set[str]:
        """The names of the folders on the way to the file, in lower case."""
        return set(unicodedata.normalize("NFC", self.name).lower().split("/")[:-1])

    def has_suffix(self, *suffixes: str) -> bool:
        """Return whether the name, in any case, ends in one of these lower-case suffixes."""
        return self.name.lower().endswith(suffixes)

    def open(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        """Open the content as a stream, which can seek unless it comes from a pipe."""
        return fetch.open_stream(self.url)

    def read(self) -> bytes:
        with self.open() as stream:
            return stream.read()


@dataclass(frozen=True, slots=True)
class Record:
    """An image, not yet decoded, with its captions. `fields.to_record` makes one from a row."""

    where: str
    """The place to show a person: "captions.jsonl:12", or "00003.tar:000031"."""
    image: bytes | SourceFile
    """The image file's bytes if it lay in a container, and otherwise where to read them."""
    captions: tuple[str, ...]
    group: str | None = None
    """The value of `data.group_column`. Records of one group are held out together."""
    name: str | None = None
    """Records in containers that have the same name and image are one sample."""
    fields: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The whole row, for those who carry its other columns along."""
    split: int = 0
    """What became of a caption file's lines: 1 if each is a caption, 2 if they were taken for one
    text, and 0 if there was no choice to make. This has nothing to do with the held-out split."""
    row_hash: int = field(default=0, compare=False, repr=False)
    """The hash of its row in a table, if a later run may pass over that row, and otherwise 0."""


@dataclass(frozen=True, slots=True)
class Reject:
    """Something that cannot be used: a row, a record, or the unreadable rest of a file."""

    where: str
    reason: str
    detail: str = ""
    """For a missing caption or image, this lists the fields that are there."""


@dataclass(frozen=True)
class Container:
    """A file with many images inside, such as a tar. One worker reads it.

    `read(file, config)` is sent to that worker, so it must be picklable. It streams, and rejects a
    record over `config.max_record_bytes` without loading it. If what it yields depends on another
    file too, add that file's stamp to `file.stamp`.
    """

    file: SourceFile
    read: Callable[[SourceFile, DataConfig], Iterator[Record | Reject]]
