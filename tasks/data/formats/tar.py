"""The members of a tar stream, in one pass and in constant memory.

`tarfile` takes a header that is cut or damaged for the archive's end, which would lose the rest
of a shard without a word. This reader says so.
"""

import tarfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from tasks.data.formats.common import read_fully
from tasks.data.formats.compression import DamagedStreamError, Watched, decompressed
from tasks.data.sources.base import BAD_CHECKSUM, MALFORMED, TRUNCATED

# Headers that `tarfile` loads whole.
_EXTENSIONS = b"LKxXg"
_MAX_EXTENSION_BYTES = 2**20


class TarError(Exception):
    """Nothing more can be read from the archive."""

    def __init__(self, reason: str, detail: str) -> None:
        self.reason = reason
        self.detail = detail


class Member(NamedTuple):
    name: str
    size: int
    data: bytes | None
    """None for a link, and for a file over the limit."""
    link: str | None = None
    """For a hard link, an earlier member's name."""


def members(stream: IO[bytes], max_bytes: int) -> Iterator[Member]:
    """The files and links of a plain or compressed tar, or of several joined end to end."""
    place = "at its start"
    name = "a header"
    ended = False

    class Header(tarfile.TarInfo):
        @classmethod
        def fromtarfile(cls, archive: Any) -> Any:
            nonlocal ended
            try:
                return super().fromtarfile(archive)
            except tarfile.HeaderError as error:
                kind = type(error).__name__
                ended |= kind == "EOFHeaderError"
                if kind in ("InvalidHeaderError", "SubsequentHeaderError"):
                    raise TarError(BAD_CHECKSUM, f"it has a damaged header {place}") from None
                if not ended:
                    detail = f"it ends {place}, without a tar's closing block"
                    cut = kind == "TruncatedHeaderError" and f"it ends inside a header {place}"
                    raise TarError(TRUNCATED, cut or detail) from None
                raise

        def _proc_member(self, archive: Any) -> Any:
            nonlocal ended
            ended = False
            if self.size < 0 or (self.type in _EXTENSIONS and self.size > _MAX_EXTENSION_BYTES):
                raise TarError(MALFORMED, f"it has a header that makes no sense {place}")
            return super()._proc_member(archive)  # type: ignore[misc]

    try:
        plain = decompressed(stream, _is_header)
        head = read_fully(plain, tarfile.BLOCKSIZE)
        if head.strip(b"\0") and head[257:262] != b"ustar" and not _is_header(head):
            raise TarError(MALFORMED, f"it is not a tar: it starts with {head[:24]!r}")
        options: Any = {"ignore_zeros": True, "encoding": "utf-8", "errors": "backslashreplace"}
        whole: Any = Watched(plain, head)
        archive: Any = tarfile.open("tar", "r|", whole, tarinfo=Header, **options)  # noqa: SIM115
        while member := archive.next():
            archive.members.clear()
            name = member.name
            place = f"after {member.name}"
            if member.isreg():
                data = archive.extractfile(member).read() if member.size <= max_bytes else None
                yield Member(name, member.size, data)
            elif member.islnk() or member.issym():
                yield Member(name, 0, None, member.linkname if member.islnk() else None)
    except tarfile.TarError:
        raise TarError(TRUNCATED, f"it ends inside {name}") from None
    except DamagedStreamError as error:
        raise TarError(TRUNCATED, f"its compression is cut short or damaged ({error})") from None


def _is_header(block: bytes) -> bool:
    try:
        return bool(tarfile.TarInfo.frombuf(block, "utf-8", "replace"))
    except tarfile.HeaderError:
        return False
