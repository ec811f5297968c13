"""Reading a source's text files, which may be gzipped and may end their lines in any way."""

import codecs
import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any

from infra.errors import UserError
from infra.text import TextError, decode, encoding_of
from tasks.data.config import DataConfig
from tasks.data.sources.base import SourceFile
from tasks.data.sources.listing import Listing

_SETTING = "data.encoding"
_PLAIN_ASCII = re.compile(rb"[\t\n\r -~]*")


@contextlib.contextmanager
def open_text(listing: Listing, file: SourceFile, config: DataConfig) -> Iterator[IO[str]]:
    """Open a file as text whose lines end in a line feed. Any fault in it is a `UserError`."""
    try:
        with file.open() as raw:
            is_gzipped = file.has_suffix(".gz")
            stream: Any = gzip.GzipFile(fileobj=raw) if is_gzipped else raw
            encoding = config.encoding or _detect_encoding(listing, stream, file.name, file.name)
            is_utf8 = codecs.lookup(encoding).name == "utf-8"
            yield io.TextIOWrapper(stream, "utf-8-sig" if is_utf8 else encoding)
    except UnicodeError:
        raise TextError(f"{file.name} is not valid {encoding}. Mend it.", _SETTING) from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{file.name} is cut short or damaged ({error}). Replace it.") from None
    except (FileNotFoundError, PermissionError) as error:
        raise UserError(f"Cannot read {file.url} ({error}). Restore it.") from None


def caption_text(listing: Listing, name: str, data: bytes, config: DataConfig) -> str:
    """Decode one of many small caption files. All of them share one note about an encoding."""
    if not config.encoding and _PLAIN_ASCII.fullmatch(data):  # Detection takes longer than reading.
        return data.decode()
    encoding = config.encoding or _detect_encoding(listing, io.BytesIO(data), name, "A caption")
    return decode(data, name, encoding, _SETTING)


def bounded_lines(text: IO[str], limit: int) -> Iterator[str | None]:
    """Yield each line, or None for one over `limit` characters, which is never held whole."""
    while line := text.readline(limit + 1):
        if len(line) <= limit or line.endswith("\n"):
            yield line.lstrip("\ufeff")  # Joined files have byte order marks in the middle.
            continue
        while (rest := text.readline(2**20)) and not rest.endswith("\n"):
            pass
        yield None


def _detect_encoding(listing: Listing, stream: IO[bytes], name: str, subject: str) -> str:
    """Detect a file's encoding. Anything but Unicode is a guess, of which the user is told."""
    encoding = encoding_of(stream, name, _SETTING)
    if not encoding.startswith(("utf", "ascii")):
        listing.note(
            f"{subject} is not Unicode and was read as {encoding}. "
            f"If that is wrong, set {_SETTING}."
        )
    return encoding
