"""Choosing which records of the shards a reader gets, and in what order. Nothing is decoded.

A reader is one DataLoader worker of one rank.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, NamedTuple

from infra.errors import UserError
from infra.storage import fetch
from tasks.data.config import DataConfig
from tasks.data.formats import webdataset
from tasks.data.loaders.common import seeded_rng
from tasks.data.sources.base import MISSING, NO_CAPTION, Record, Reject
from tasks.data.sources.layouts.webdataset import to_record

_RETRY_SECONDS = (0.2, 1.0, 4.0, 15.0, 30.0)
_MAX_EMPTY_SHARDS = 100
# Each use of the seed has a number of its own, so that they draw independently.
_SHARD_ORDER = 0
_BUFFER_ORDER = 1
AUGMENTATION = 2
_CONFIG = DataConfig(caption_per_line=False)


class Piece(NamedTuple):
    """Every `stride`th sample of a shard. Readers share shards this way when those are too few."""

    url: str
    offset: int = 0
    stride: int = 1


class Cursor(NamedTuple):
    """A place from which a stream can resume: its `draw`th piece starts at record `position`."""

    draw: int = 0
    position: int = 0


def subdivide(pieces: Sequence[Piece], count: int) -> list[Piece]:
    """Return the same samples in at least `count` pieces."""
    parts = math.ceil(count / len(pieces))
    return [
        Piece(url, offset + stride * part, stride * parts)
        for url, offset, stride in pieces
        for part in range(parts)
    ]


def share(pieces: Sequence[Piece], reader: int, num_readers: int) -> list[Piece]:
    """Return one reader's pieces. Together, the readers' pieces hold every sample once."""
    return subdivide(pieces, num_readers)[reader::num_readers]


def read_piece(piece: Piece) -> Iterator[Record | Reject]:
    """Yield a piece's records and rejects. A fault of the whole shard is in every piece."""
    for number, item in enumerate(_read_shard(piece.url)):
        if number % piece.stride == piece.offset or item.where == piece.url:
            yield item if isinstance(item, Reject) else _record(item)


def _record(sample: webdataset.Sample) -> Record | Reject:
    record = to_record(sample, _CONFIG)
    has_no_caption = isinstance(record, Reject) and record.reason == NO_CAPTION
    if has_no_caption and webdataset.text_field(sample.files):
        # To a trainer, an empty caption file is an empty prompt.
        return Record(sample.where, sample.files[webdataset.image_field(sample.files) or ""], ("",))
    return record


def open_shard(url: str) -> contextlib.AbstractContextManager[IO[bytes]]:
    """Open a shard. One on the web streams, where `fetch.open_stream` would copy it to disk."""
    return (fetch.open_response if fetch.is_web(url) else fetch.open_stream)(url)


def _read_shard(url: str) -> Iterator[webdataset.Sample | Reject]:
    """Yield a shard's samples. If the network fails, read it again up to where it was."""
    done = 0

    def rest() -> Iterator[webdataset.Sample | Reject]:
        with open_shard(url) as stream:
            yield from itertools.islice(webdataset.read(stream, url, eager=True), done, None)

    items = rest()

    def take() -> webdataset.Sample | Reject | None:
        nonlocal items
        try:
            return next(items, None)
        except Exception:
            items = rest()  # A generator that has raised is spent, so the retry needs a new one.
            raise

    try:
        while item := fetch.retrying(url, take, _RETRY_SECONDS, "read"):
            done += 1
            yield item
    except FileNotFoundError:
        yield Reject(url, MISSING, "there is no such shard")


@dataclass(frozen=True)
class TrainStream:
    """One reader's endless stream of records, a function of these fields and the shards' content.

    The pieces are shuffled again and again into one long row, and dealt to the readers in turn.
    """

    urls: Sequence[str]
    seed: int
    reader: int
    num_readers: int
    buffer_size: int

    def shuffled(
        self, start: int, cursor: Cursor, on_reject: Callable[[Reject], None]
    ) -> Iterator[tuple[Record, Cursor]]:
        """Yield the records from the `start`th on, each with a cursor for any later start.

        One block of `buffer_size` records is emptied in random order while the next is filled.
        So a record leaves within a block of coming in, and resuming reads only that far back.
        """
        size = self.buffer_size
        first_block, num_spent = divmod(start, size)
        records = self._in_order(first_block * size, cursor, on_reject)
        filling: list[tuple[Record, Cursor]] = []
        for block in itertools.count(first_block):
            filling += itertools.islice(records, size - len(filling))
            cursor = filling[0][1]
            order = seeded_rng(self.seed, _BUFFER_ORDER, self.reader, block).permutation(size)
            # Reversed, so that `pop` can let go of each record as it leaves.
            emptying = [filling[each][0] for each in order[num_spent:][::-1]]
            filling = []
            num_spent = 0
            while emptying:
                yield emptying.pop(), cursor
                filling.append(next(records))

    def _in_order(
        self, start: int, cursor: Cursor, on_reject: Callable[[Reject], None]
    ) -> Iterator[tuple[Record, Cursor]]:
        """Yield the unshuffled records from the `start`th on, each with its piece's cursor."""
        position = cursor.position
        last_reject = None
        pieces = subdivide([Piece(url) for url in self.urls], self.num_readers)
        num_distinct = len(set(pieces))
        empty_pieces: set[Piece] = set()
        for draw in itertools.count(cursor.draw):
            cycle, place = divmod(draw * self.num_readers + self.reader, len(pieces))
            order = seeded_rng(self.seed, _SHARD_ORDER, cycle).permutation(len(pieces))
            piece = pieces[order[place]]
            cursor = Cursor(draw, position)
            for item in () if piece in empty_pieces else read_piece(piece):
                if isinstance(item, Reject):
                    last_reject = item
                    on_reject(item)
                    continue
                if position >= start:
                    yield item, cursor
                position += 1
            if position == cursor.position:
                # Stop rather than loop for ever, or read a huge dataset to find nothing in it.
                empty_pieces.add(piece)
                num_empty_shards = len({each.url for each in empty_pieces})
                is_hopeless = position == 0 and num_empty_shards >= _MAX_EMPTY_SHARDS
                if is_hopeless or len(empty_pieces) == num_distinct:
                    raise nothing_usable(self.urls[0], last_reject)


def nothing_usable(url: str, example: Reject | None) -> UserError:
    """Return the error for shards that give no sample, with one reject as its example."""
    why = f"{example.where}: {example.reason} ({example.detail})" if example else "they are empty"
    return UserError(
        f"The shards from {url} on give no usable sample: {why}. A sample is an image such as "
        "KEY.jpg with its caption in KEY.txt. `tessera check` lists every problem."
    )
