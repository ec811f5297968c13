"""Reading the members of a tar stream, in one pass and in constant memory.

`tarfile` takes a header that is cut or damaged for the archive's end, which would lose the rest of
a shard without a word. This reader raises `DamageError` there.
"""

import tarfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from infra.text import readable_name
from tasks.data.formats.common import DamageError, read_fully
from tasks.data.formats.compression import WatchedStream, decompressed
from tasks.data.sources.base import BAD_CHECKSUM, MALFORMED, TRUNCATED

# The types of the headers for long names and PAX, whose content `tarfile` loads whole.
_EXTENSIONS = b"LKxXg"
_MAX_EXTENSION_BYTES = 2**20


class Member(NamedTuple):
    name: str
    size: int
    data: bytes | None
    """None for a link, and for a file over the limit."""
    link: str | None = None
    """For a hard link, an earlier member's name."""


def members(stream: IO[bytes], max_bytes: int) -> Iterator[Member]:
    """Yield the files and links of a plain or compressed tar, or of several joined end to end."""
    plain = decompressed(stream, _is_header)
    head = read_fully(plain, tarfile.BLOCKSIZE)
    if head.strip(b"\0") and head[257:262] != b"ustar" and not _is_header(head):
        raise DamageError(MALFORMED, f"it is not a tar: it starts with {head[:24]!r}")
    whole: Any = WatchedStream(plain, head)
    name = "a header"
    try:
        archive: Any = _Archive.open("tar", "r|", whole, encoding="utf-8", errors="surrogateescape")
        while member := archive.next():
            archive.members.clear()  # `tarfile` would keep every header.
            name = readable_name(member.name)
            archive.place = f"after {name}"
            if member.isreg():
                data = archive.extractfile(member).read() if member.size <= max_bytes else None
                yield Member(name, member.size, data)
            elif member.islnk() or member.issym():
                link = readable_name(member.linkname) if member.islnk() else None
                yield Member(name, 0, None, link)
    except tarfile.TarError:
        raise DamageError(TRUNCATED, f"it ends inside {name}") from None


class _StrictHeader(tarfile.TarInfo):
    """A header that raises `DamageError` where `tarfile` would skip it or stop."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            kind = type(error).__name__  # These classes are not public.
            place = archive.place
            if kind in ("InvalidHeaderError", "SubsequentHeaderError"):
                raise DamageError(BAD_CHECKSUM, f"it has a damaged header {place}") from None
            if kind == "EOFHeaderError":
                archive.may_end = True
            if archive.may_end:
                raise
            if kind == "TruncatedHeaderError":
                raise DamageError(TRUNCATED, f"it ends inside a header {place}") from None
            detail = f"it ends {place}, without a tar's closing block"
            raise DamageError(TRUNCATED, detail) from None

    def _proc_member(self, archive: Any) -> Any:
        archive.may_end = False
        if self.size < 0 or (self.type in _EXTENSIONS and self.size > _MAX_EXTENSION_BYTES):
            raise DamageError(MALFORMED, f"it has a header that makes no sense {archive.place}")
        return super()._proc_member(archive)  # type: ignore[misc]


class _Archive(tarfile.TarFile):
    tarinfo = _StrictHeader
    ignore_zeros = True  # Another tar may follow the closing blocks of the first.
    place = "at its start"  # How far the reading has come, for messages.
    may_end = False  # Whether a closing block has come since the last member.


def _is_header(block: bytes) -> bool:
    try:
        return bool(tarfile.TarInfo.frombuf(block, "utf-8", "replace"))
    except tarfile.HeaderError:
        return False
