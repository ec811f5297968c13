"""The members of a tar stream, in one pass and in constant memory.

`tarfile` takes a header that is cut or damaged for the archive's end, which would lose the rest
of a shard without a word. This reader says so, and the tests hold it to `tarfile` otherwise.
"""

from collections.abc import Iterator
from typing import IO, NamedTuple

from tasks.data.formats.common import read_fully, skip
from tasks.data.formats.compression import DamagedStreamError, decompressed
from tasks.data.sources.base import BAD_CHECKSUM, MALFORMED, TRUNCATED

_BLOCK = 512
_END = bytes(_BLOCK)
_MAX_EXTENSION_BYTES = 2**20
_REGULAR = (b"0", b"\0", b"7")
_HARD_LINK, _SYMBOLIC_LINK = b"1", b"2"
_WITHOUT_DATA = (_HARD_LINK, _SYMBOLIC_LINK, b"3", b"4", b"5", b"6")
# Headers that describe the next one: GNU's long name and long link, and POSIX's records.
_LONG_NAME, _LONG_LINK, _PAX = b"L", b"K", b"x"


class TarError(Exception):
    """Nothing more can be read from the archive."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail


class Member(NamedTuple):
    name: str
    size: int
    data: bytes | None
    """None for a link, and for a file over the limit."""
    link: str | None = None
    """For a hard link, an earlier member's name. For a symbolic link, empty."""


def members(stream: IO[bytes], max_bytes: int) -> Iterator[Member]:
    """The files and links of a plain or compressed tar, or of several joined end to end."""
    try:
        yield from _members(decompressed(stream, _checksum_holds), max_bytes)
    except DamagedStreamError as error:
        raise TarError(TRUNCATED, f"its compression is cut short or damaged ({error})") from None


def _members(stream: IO[bytes], max_bytes: int) -> Iterator[Member]:
    extended: dict[bytes, bytes] = {}
    place, ended = "at its start", False
    while header := read_fully(stream, _BLOCK):
        if header == _END[: len(header)]:
            ended = ended or len(header) == _BLOCK
            continue
        if len(header) < _BLOCK or not _checksum_holds(header):
            raise _bad_header(header, place)
        ended, kind = False, header[156:157]
        try:
            size = _number(header[124:136])
            if kind in (_LONG_NAME, _LONG_LINK, _PAX):
                extended |= _extension(stream, kind, size, place)
                continue
            size = 0 if kind in _WITHOUT_DATA else _unsigned(int(extended.get(b"size", size)))
        except ValueError:
            raise TarError(MALFORMED, f"it has a header that makes no sense {place}") from None
        name = _text(extended.get(b"path") or _name(header))
        wanted = kind in _REGULAR and not name.endswith("/")
        data = read_fully(stream, size) if wanted and size <= max_bytes else None
        if not (skip(stream, size) if data is None else len(data) == size):
            raise TarError(TRUNCATED, f"it ends inside {name}")
        if wanted:
            yield Member(name, size, data)
        elif kind == _HARD_LINK:
            yield Member(name, 0, None, _text(extended.get(b"linkpath") or header[157:257]))
        elif kind == _SYMBOLIC_LINK:
            yield Member(name, 0, None, "")
        skip(stream, -size % _BLOCK)
        extended, place = {}, f"after {name}"
    if not ended:
        raise TarError(TRUNCATED, f"it ends {place}, without a tar's closing block")


def _bad_header(header: bytes, place: str) -> TarError:
    if place == "at its start" and header[257:262] != b"ustar":
        return TarError(MALFORMED, f"it is not a tar: it starts with {header[:24]!r}")
    if len(header) < _BLOCK:
        return TarError(TRUNCATED, f"it ends inside a header {place}")
    return TarError(BAD_CHECKSUM, f"it has a damaged header {place}")


def _checksum_holds(header: bytes) -> bool:
    try:
        stated = _number(header[148:156])
    except ValueError:
        return False
    # The checksum counts its own field as spaces. Most of a header is zeros, which add nothing.
    return stated == sum(header.translate(None, b"\0")) - sum(header[148:156]) + 8 * ord(" ")


def _number(field: bytes) -> int:
    if field.startswith(b"\x80"):  # GNU's binary form, for 8 GiB and more.
        return int.from_bytes(field[1:], "big")
    return _unsigned(int(field.partition(b"\0")[0].strip() or b"0", 8))


def _unsigned(number: int) -> int:
    if number < 0:
        raise ValueError(number)
    return number


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    folder = header[345:500].partition(b"\0")[0] if header[257:263] == b"ustar\0" else b""
    return folder + b"/" + name if folder else name


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="backslashreplace")


def _extension(stream: IO[bytes], kind: bytes, size: int, place: str) -> dict[bytes, bytes]:
    if size > _MAX_EXTENSION_BYTES:
        raise ValueError(size)
    data = read_fully(stream, size + -size % _BLOCK)[:size]
    if len(data) < size:
        raise TarError(TRUNCATED, f"it ends inside a header {place}")
    if kind != _PAX:
        return {b"path" if kind == _LONG_NAME else b"linkpath": data}
    records, start = {}, 0
    while start < size and data[start]:  # Each is "LENGTH KEY=VALUE\n".
        space = data.index(b" ", start)
        end = start + int(data[start:space])
        if not space < end <= size:
            raise ValueError(end)
        key, _, value = data[space + 1 : end - 1].partition(b"=")
        records[key], start = value, end
    return records
