"""Turning bytes into text, in the encoding that the user named or else in a detected one."""

import functools
import re
from collections.abc import Sequence
from typing import IO

import chardet

from infra.errors import UserError

# One code page for each script. With a second Latin one, short Western text is often taken for it.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1251", "cp1253", "cp1255", "cp1256", "cp932", "gb18030", "big5", "cp949"),
)
_SAMPLE_BYTES = 2**20
_SURROGATE = re.compile("[\udc80-\udcff]")


class TextError(UserError):
    """Bytes that cannot be read as text. `setting` is the one with which a user can say how."""

    def __init__(self, message: str, setting: str | None = None) -> None:
        if setting:
            message += f" Or name its encoding in {setting}, such as cp1251 or shift_jis."
        super().__init__(message)


def decode(data: bytes, name: str, encoding: str | None = None, setting: str | None = None) -> str:
    """Return the text of the file called `name`, without a byte order mark."""
    encoding = encoding or _detect(data, name, setting)
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except UnicodeError:
        raise TextError(f"{name} is not valid {encoding}. Save it as UTF-8.", setting) from None


def readable_name(path: str) -> str:
    """Return a path as text. Python gives the bytes of one that is not UTF-8 as surrogates."""
    return "/".join(map(_readable_part, path.split("/"))) if not path.isascii() else path


@functools.lru_cache(maxsize=1024)
def _readable_part(name: str) -> str:
    if not _SURROGATE.search(name):
        return name
    data = name.encode(errors="surrogateescape")
    return data.decode(likeliest_encoding(data) or "utf-8", "replace")


def likeliest_encoding(data: bytes, among: Sequence[str] = _ENCODINGS) -> str | None:
    """Return Python's name for the encoding that fits some bytes best, or None if none fits."""
    return chardet.detect(
        data,
        max_bytes=len(data) + 1,
        include_encodings=among,
        no_match_encoding=None,
        compat_names=False,
    )["encoding"]


def encoding_of(stream: IO[bytes], name: str, setting: str | None = None) -> str:
    """Detect a large file's encoding from its first non-ASCII megabyte, and rewind the file."""
    sample = b""
    while sample.isascii() and (piece := stream.read(_SAMPLE_BYTES)):
        sample = piece
    # A full sample may end inside a character. In each of the encodings, a multiple of four bytes
    # whose last is as low as a space or a full stop ends between two characters.
    end = len(sample)
    while len(sample) == _SAMPLE_BYTES and end and sample[end - 1] > ord("/"):
        end -= 4
    stream.seek(0)
    return _detect(sample[:end], name, setting)


def _detect(data: bytes, name: str, setting: str | None) -> str:
    if encoding := likeliest_encoding(data):
        return encoding
    raise TextError(f"The encoding of {name} cannot be told. Save it as UTF-8.", setting)
