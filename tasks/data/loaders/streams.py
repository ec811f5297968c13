"""Which records a reader gets, and in what order. Nothing here decodes an image."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, NamedTuple

from infra.errors import UserError
from infra.storage import fetch
from tasks.data.config import DataConfig
from tasks.data.formats import webdataset
from tasks.data.loaders.common import generator
from tasks.data.sources.base import MISSING, NO_CAPTION, Record, Reject
from tasks.data.sources.layouts.webdataset import to_record

_RETRY_SECONDS = (0.2, 1.0, 4.0, 15.0, 30.0)
_MAX_EMPTY_SHARDS = 100
_SHARD_ORDER, _BUFFER_ORDER = range(2)
_CONFIG = DataConfig(caption_per_line=False)


class Piece(NamedTuple):
    """Every `stride`th sample of a shard: how readers share when shards are too few."""

    url: str
    offset: int = 0
    stride: int = 1


class Cursor(NamedTuple):
    """A place from which a stream can be taken up: its `draw`th piece starts at `position`."""

    draw: int = 0
    position: int = 0


def at_least(pieces: Sequence[Piece], count: int) -> list[Piece]:
    """The same samples in `count` pieces or more."""
    parts = -(-count // len(pieces))
    return [
        Piece(url, offset + stride * part, stride * parts)
        for url, offset, stride in pieces
        for part in range(parts)
    ]


def share(pieces: Sequence[Piece], reader: int, num_readers: int) -> list[Piece]:
    """One reader's part. The readers' parts hold every sample once."""
    return at_least(pieces, num_readers)[reader::num_readers]


def read_piece(piece: Piece) -> Iterator[Record | Reject]:
    for number, item in enumerate(_read_shard(piece.url)):
        if number % piece.stride == piece.offset or item.where == piece.url:
            yield item if isinstance(item, Reject) else _record(item)


def _record(sample: webdataset.Sample) -> Record | Reject:
    record = to_record(sample, _CONFIG)
    empty = isinstance(record, Reject) and record.reason == NO_CAPTION
    if empty and webdataset.text_field(sample.files):
        # To a trainer, an empty caption file is an empty prompt.
        return Record(sample.where, sample.files[webdataset.image_field(sample.files) or ""], ("",))
    return record


def open_shard(url: str) -> contextlib.AbstractContextManager[IO[bytes]]:
    """Like `fetch.open_stream`, which would first copy a file from the web to disk."""
    return (fetch.open_response if fetch.is_web(url) else fetch.open_stream)(url)


def _read_shard(url: str) -> Iterator[webdataset.Sample | Reject]:
    """A shard's samples. If the network fails, the shard is read again up to where it was."""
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
            items = rest()
            raise

    try:
        while item := fetch.retrying(url, take, _RETRY_SECONDS, "read"):
            done += 1
            yield item
    except FileNotFoundError:
        yield Reject(url, MISSING, "there is no such shard")


@dataclass(frozen=True)
class Lane:
    """One reader's endless training stream: a function of these fields and the shards' content.

    The pieces are shuffled again and again into one long row, and dealt to the lanes in turn.
    """

    urls: tuple[str, ...]
    seed: int
    number: int
    num_lanes: int
    buffer_size: int

    def shuffled(
        self, start: int, cursor: Cursor, on_reject: Callable[[Reject], None]
    ) -> Iterator[tuple[Record, Cursor]]:
        """Records from the `start`th on, each with a cursor that serves for any later start.

        One block of `buffer_size` records is emptied in random order while the next is filled.
        So a record leaves within a block of coming in, and resuming reads only that far back.
        """
        first_block, spent = divmod(start, self.buffer_size)
        records = self._in_order(first_block * self.buffer_size, cursor, on_reject)
        filling: list[tuple[Record, Cursor]] = []
        for block in itertools.count(first_block):
            filling += itertools.islice(records, self.buffer_size - len(filling))
            cursor = filling[0][1]
            order = generator(self.seed, _BUFFER_ORDER, self.number, block).permutation(
                len(filling)
            )
            emptying = [filling[each][0] for each in order[spent:][::-1]]
            filling = []
            spent = 0
            while emptying:
                yield emptying.pop(), cursor
                filling.append(next(records))

    def _in_order(
        self, start: int, cursor: Cursor, on_reject: Callable[[Reject], None]
    ) -> Iterator[tuple[Record, Cursor]]:
        position = cursor.position
        last_reject = None
        pieces = at_least([Piece(url) for url in self.urls], self.num_lanes)
        barren: set[Piece] = set()
        num_distinct = len(set(pieces))
        for draw in itertools.count(cursor.draw):
            cycle, place = divmod(draw * self.num_lanes + self.number, len(pieces))
            piece = pieces[
                generator(self.seed, _SHARD_ORDER, cycle).permutation(len(pieces))[place]
            ]
            cursor = Cursor(draw, position)
            for item in () if piece in barren else read_piece(piece):
                if isinstance(item, Reject):
                    on_reject(last_reject := item)
                    continue
                if position >= start:
                    yield item, cursor
                position += 1
            if position == cursor.position:
                barren.add(piece)
                hopeless = not position and len({each.url for each in barren}) >= _MAX_EMPTY_SHARDS
                if hopeless or len(barren) == num_distinct:
                    raise nothing_usable(self.urls[0], last_reject)


def nothing_usable(url: str, example: Reject | None) -> UserError:
    why = f"{example.where}: {example.reason} ({example.detail})" if example else "they are empty"
    return UserError(
        f"The shards from {url} on give no usable sample: {why}. A sample is an image such as "
        "KEY.jpg with its caption in KEY.txt. `tessera check` lists every problem."
    )
