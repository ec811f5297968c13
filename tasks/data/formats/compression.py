"""Reading compressed streams, which are known by their first bytes whatever they are called."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable
from typing import IO, Any

from tasks.data.formats.common import DamageError, read_fully
from tasks.data.sources.base import TRUNCATED

_HEAD_BYTES = 512
_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}


def decompressed(stream: IO[bytes], is_plain: Callable[[bytes], bool]) -> IO[bytes]:
    """Return the content of a stream that may be plain, or gzip, bzip2 or xz.

    `is_plain` recognises the content's own first bytes, which could pass for a signature.
    """
    head = read_fully(stream, _HEAD_BYTES)
    whole = WatchedStream(stream, head)
    for signature, opener in _OPENERS.items():
        if head.startswith(signature) and not is_plain(head):
            return _DecompressedStream(opener(whole), whole)  # type: ignore[return-value]
    return whole  # type: ignore[return-value]


class WatchedStream:
    """A stream that remembers whether a read of it failed. `head` is put back before its start.

    Parsers report a broken connection and damaged bytes with the same errors. Only damage may
    become a reject, so their callers look at `failed`.
    """

    def __init__(self, rest: IO[bytes], head: bytes = b"") -> None:
        self._head = io.BytesIO(head)
        self._rest = rest
        self.failed = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rest, name)

    def read(self, size: int = -1) -> bytes:
        try:
            return self._head.read(size) or self._rest.read(size)
        except Exception:
            self.failed = True
            raise


class _DecompressedStream:
    """A decompressor whose own errors become `DamageError`, while the transport's pass."""

    def __init__(self, file: io.BufferedIOBase, source: WatchedStream) -> None:
        self._file = file
        self._source = source

    def read(self, size: int) -> bytes:
        try:
            # Unlike `read`, this hands over all the good bytes before it meets the damage.
            return self._file.read1(size)
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if self._source.failed:
                raise
            detail = f"its compression is cut short or damaged ({error})"
            raise DamageError(TRUNCATED, detail) from None
