"""Text files as people save them: any Unicode form, a legacy code page, any line ending."""

import codecs
import contextlib
import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

import charset_normalizer

from infra.errors import UserError
from tasks.data.config import DataConfig
from tasks.data.sources.base import Listing, SourceFile

_SAMPLE_BYTES = 2**17
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_CODE_PAGES = [
    "cp1251",
    "cp1253",
    "cp1255",
    "cp1256",
    "cp874",
    "cp932",
    "gb18030",
    "cp950",
    "cp949",
]


def _as_western(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


# A UTF-8 file that was once edited on Windows has a few bytes of that kind.
codecs.register_error("tessera-western", _as_western)


@contextlib.contextmanager
def open_text(listing: Listing, file: SourceFile, config: DataConfig) -> Iterator[IO[str]]:
    """A file, which may be gzipped, as text whose lines end in a line feed."""
    try:
        with file.open() as raw:
            packed = file.name.lower().endswith(".gz")
            stream: Any = gzip.GzipFile(fileobj=raw) if packed else raw
            yield _wrap(stream, config, lambda text: listing.note(f"{file.name} {text}"))
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{file.name} is cut short or damaged ({error}). Replace it.") from None
    except (FileNotFoundError, PermissionError) as error:
        raise UserError(f"Cannot read {file.url} ({error}). Restore it.") from None


def decode_text(data: bytes, listing: Listing, config: DataConfig) -> str:
    """The same for one of many small files."""
    return _wrap(io.BytesIO(data), config, lambda text: listing.note(f"A caption {text}")).read()


def bounded_lines(text: IO[str], limit: int) -> Iterator[str | None]:
    """Each line, or None for one over the limit, which is never held whole."""
    while line := text.readline(limit + 1):
        if len(line) <= limit or line.endswith("\n"):
            yield line.lstrip("\ufeff")  # Joining files leaves their marks in the middle.
            continue
        while (rest := text.readline(2**20)) and not rest.endswith("\n"):
            pass
        yield None


def _wrap(stream: IO[bytes], config: DataConfig, note: Callable[[str], None]) -> IO[str]:
    encoding = _encoding(stream, config)
    if not encoding.startswith("utf") and not config.encoding:
        note(f"is not Unicode and was read as {encoding}. If that is wrong, set data.encoding.")
    stream.seek(0)
    errors = "tessera-western" if encoding.startswith("utf-8") else "replace"
    return io.TextIOWrapper(stream, encoding, errors)


def _encoding(stream: IO[bytes], config: DataConfig) -> str:
    head = stream.read(4096)
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if head.count(0) > len(head) // 8:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    stream.seek(0)
    sample = bytearray()  # Only lines beyond ASCII tell encodings apart.
    while len(sample) < _SAMPLE_BYTES and (piece := stream.read(2**20)):
        if not piece.isascii():
            sample += b"\n".join(line for line in piece.splitlines() if not line.isascii())
    text = sample.decode(errors="replace")
    num_invalid = text.count("\ufffd")
    if 2 * num_invalid <= len(text) - len(text.encode("ascii", "ignore")):
        return "utf-8"
    return _named(config.encoding) if config.encoding else _code_page(bytes(sample))


def _code_page(sample: bytes) -> str:
    # Detectors confuse the Latin code pages with each other, and Windows-1252 is by far the most
    # common. Its accents stand among ASCII letters, where other scripts make runs of high bytes.
    high = "".join("x" if byte > 127 else " " for byte in sample[:_SAMPLE_BYTES]).split()
    if sum(len(run) for run in high if len(run) > 2) <= sum(map(len, high)) / 2:
        return "cp1252"
    best = charset_normalizer.from_bytes(sample, cp_isolation=_CODE_PAGES).best()
    return best.encoding if best else "cp1252"


def _named(encoding: str) -> str:
    try:
        "".encode(encoding)
    except LookupError:
        raise UserError(
            f"data.encoding is {encoding!r}, which Python does not know. Try cp1252 or shift_jis."
        ) from None
    return encoding
