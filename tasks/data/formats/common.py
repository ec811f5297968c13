"""What the formats share: the example that writers take, and whole reads and writes."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from infra import storage
from infra.errors import UserError
from tasks.data.sources.base import TOO_LARGE, Reject

MAX_RECORD_BYTES = 64 * 2**20
# The folder in which `tessera latents` and `tessera embed` record each finished shard.
PARTS = ".tessera"
# The file beside an MDS index that gives the dtypes and shapes of its latents.
LATENTS_FILE = "latents.json"
LATENTS_FORMAT = 1
_SHARD_BYTES = 2**30
_CHUNK_BYTES = 2**20


@dataclass(frozen=True, slots=True)
class Example:
    """One image to write: an encoded image file and at least one caption."""

    key: str
    image: bytes
    captions: tuple[str, ...]

    def __post_init__(self) -> None:
        if isinstance(self.captions, str) or not self.captions:
            raise ValueError(f"{self.key} needs a tuple of captions, not {self.captions!r}.")

    @property
    def extension(self) -> str:
        """The image's format, judged by its first bytes."""
        if self.image.startswith(b"\xff\xd8"):
            return "jpg"
        if self.image.startswith(b"\x89PNG"):
            return "png"
        if self.image[8:12] == b"WEBP":
            return "webp"
        raise UserError(f"The image of {self.key} is not JPEG, PNG or WebP. Convert it first.")


class DamageError(Exception):
    """The rest of a file cannot be read. The arguments are a `Reject`'s reason and detail."""


class CutShortError(Exception):
    """A stream ended inside a record."""


def in_shards(examples: Iterable[Example], shard_size: int) -> Iterator[Iterator[Example]]:
    """Cut a stream into shards of `shard_size` examples or about 1 GiB, holding none of them.

    Each shard must be read to its end before the next is asked for.
    """
    if shard_size < 1:
        raise UserError(f"A shard holds at least one example, not {shard_size}.")
    stream = iter(examples)

    def shard(first: Example) -> Iterator[Example]:
        size = 0
        for example in itertools.chain([first], itertools.islice(stream, shard_size - 1)):
            yield example
            size += len(example.image)
            if size >= _SHARD_BYTES:
                return

    return map(shard, stream)


@contextlib.contextmanager
def publishing(url: str) -> Iterator[IO[bytes]]:
    """Open a file that appears at `url` whole if the block finishes, and otherwise not at all."""
    if storage.is_local(url):
        with storage.replacing(Path(storage.absolute(url))) as path, path.open("wb") as file:
            yield file
        return
    with tempfile.TemporaryDirectory(prefix="tessera-") as folder:
        path = Path(folder, "shard")
        with path.open("wb") as file:
            yield file
        storage.upload(path, url)


def read_fully(stream: IO[bytes], size: int) -> bytes:
    """Read `size` bytes, or fewer only where the stream ends. A socket's `read` may give less."""
    data = stream.read(size) if size else b""
    if len(data) == size or not data:
        return data
    pieces = bytearray(data)
    while len(pieces) < size and (data := stream.read(size - len(pieces))):
        pieces += data
    return bytes(pieces)


def read_exactly(stream: IO[bytes], size: int) -> bytes:
    """Read `size` bytes, or raise `CutShortError`."""
    data = read_fully(stream, size)
    if len(data) < size:
        raise CutShortError
    return data


def skip(stream: IO[bytes], size: int) -> None:
    """Pass over `size` bytes without keeping them, or raise `CutShortError`."""
    while size:
        size -= len(read_exactly(stream, min(size, _CHUNK_BYTES)))


def too_large(where: str, size: int, max_bytes: int) -> Reject:
    return Reject(where, TOO_LARGE, f"{size:,} bytes is over {max_bytes:,}")
