"""What a source format gives to the rest of the data code.

A format is one module with two functions, and a line in `registry`:

    def matches(listing: Listing) -> bool
    def scan(listing: Listing, config: DataConfig) -> Iterator[Record | Reject | Container]

`scan` runs in the flow's own process on every run, so it is quick and opens no image. A format
with a file per picture yields a `Record` for each row. One that packs pictures into large files
yields a `Container` for each file, which a worker reads, and only if it is new or has changed.

Whatever is wrong with the data is yielded as a `Reject`. Whatever may be gone on the next try,
such as a network error, is raised.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import IO, Any, Protocol

from infra import fetch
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
    *(".jpe", ".ppm", ".pgm", ".jp2"),
    *(".heic", ".heif", ".jxl", ".svg"),  # These cannot be decoded, and a reject says so.
)


@dataclass(frozen=True, slots=True)
class SourceFile:
    """A file as a listing saw it, or the output of a `pipe:` command."""

    name: str
    """The path from the source's folder, so the same wherever that folder lies."""
    url: str
    size: int | None = None
    stamp: str = ""
    """Changes when the content does: the size, with an etag or a time."""

    def open(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        """A stream of the content, which can seek unless it comes from a pipe."""
        return fetch.open_stream(self.url)

    def read(self) -> bytes:
        with self.open() as stream:
            return stream.read()


@dataclass(frozen=True, slots=True)
class Record:
    """A picture, not yet decoded, with its captions. `fields.to_record` makes one from a row."""

    where: str
    """The place to show a person: "captions.jsonl:12", or "00003.tar:000031"."""
    image: bytes | SourceFile
    """Bytes in a container, a file elsewhere."""
    captions: tuple[str, ...]
    group: str | None = None
    name: str | None = None
    """Records in containers that have the same name and picture are one sample."""
    fields: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The whole row, for those who carry its other columns along."""


@dataclass(frozen=True, slots=True)
class Reject:
    """A row, a record, or the unreadable rest of a file."""

    where: str
    reason: str
    detail: str = ""
    """For a missing caption or image, this lists the fields that are there."""


@dataclass(frozen=True)
class Container:
    """A file with many pictures inside: one unit of work.

    `read(file, config)` is sent to a worker, so it is a module's function or a `partial` of one.
    It streams, and rejects a record over `config.max_record_bytes` without loading it. If what
    it yields depends on another file too, add that one's stamp to `file.stamp`.
    """

    file: SourceFile
    read: Callable[[SourceFile, DataConfig], Iterator[Record | Reject]]


class Listing(Protocol):
    """The files of a source, without the litter of operating systems and archivers.

    Globs, brace ranges and lists are already expanded, and a file that the user named and that
    is not there is already rejected. Suffixes are lower case, and match names in any case.
    A pipe has the suffix of the file that its command names, or else ".tar".
    """

    def files(self, *suffixes: str) -> Iterator[SourceFile]:
        """The files whose names end in one of the suffixes, or all of them, sorted by name."""

    def count(self, *suffixes: str) -> int:
        """How many files `files` would give."""

    def beside(self, file: SourceFile, path: str) -> SourceFile | None:
        """The file at `path` from the folder of `file`, in the source or not, if there is one."""

    def candidates(self, file: SourceFile, path: str) -> list[SourceFile]:
        """What `beside` finds, or else the files that differ only in case or an image suffix."""

    def subfolders(self, file: SourceFile, path: str) -> list[str]:
        """The names of the first few folders and zips in the folder at `path` from `file`."""

    def note(self, text: str) -> None:
        """Tell the user of a choice that was made for them, such as a file's encoding."""


def names_picture(listing: Listing, file: SourceFile, path: str) -> bool:
    """Whether `path`, from the folder of `file`, leads to an image."""
    found = listing.candidates(file, path)
    return any(each.name.lower().endswith(IMAGE_SUFFIXES) for each in found)


class Format(Protocol):
    """The shape of a format's module."""

    def matches(self, listing: Listing) -> bool: ...

    def scan(
        self, listing: Listing, config: DataConfig
    ) -> Iterator[Record | Reject | Container]: ...
