"""Turning bytes into text, in the encoding that the user named or else in a detected one."""

from typing import IO

import charset_normalizer

from infra.errors import UserError

# With any other code page among these, the library takes some Windows-1252 text for it.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_SAMPLE_BYTES = 2**20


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
    found = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, preemptive_behaviour=False)
    best = found.best()
    if best is None or "\0" in str(best):  # NULs mean a wrong guess, as for UTF-16 without a mark.
        raise TextError(f"The encoding of {name} cannot be told. Save it as UTF-8.", setting)
    return best.encoding
