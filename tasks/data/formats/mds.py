"""MosaicML's MDS: an `index.json`, and shards of rows whose columns are strings of bytes."""

import hashlib
import itertools
import json
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any

import cramjam
import numpy as np
import pyarrow as pa

from infra import storage
from infra.errors import UserError
from tasks.data.formats.common import MAX_RECORD_BYTES, Example, in_shards, read_fully, skip
from tasks.data.sources.base import BAD_CHECKSUM, MALFORMED, TOO_LARGE, TRUNCATED, Reject

INDEX = "index.json"
MAX_SHARD_BYTES = 2**32 - 1
_VERSION = 2
_DEFAULT_LEVELS = {"br": 11, "bz2": 9, "gz": 9, "snappy": None, "zstd": 3}
_LEVELS = {"br": range(12), "bz2": range(1, 10), "gz": range(10), "zstd": range(1, 23)}
_CODECS = {"br": cramjam.brotli, "bz2": cramjam.bzip2, "gz": cramjam.gzip, "zstd": cramjam.zstd}


@dataclass(frozen=True, slots=True)
class Column:
    name: str
    encoding: str
    size: int | None = None
    """The bytes of every value, or None if they vary."""


@dataclass(frozen=True, slots=True)
class EncodedSample:
    """One sample's columns, as stored. `mds_encodings.decode` gives their values."""

    where: str
    values: dict[str, bytes]


@dataclass(frozen=True)
class Shard:
    """One entry of an index. Names are paths from the index's folder."""

    columns: tuple[Column, ...]
    num_rows: int
    name: str
    size: int
    hashes: dict[str, str]
    compression: str | None = None
    compressed_name: str | None = None
    compressed_hashes: dict[str, str] | None = None

    @property
    def names(self) -> list[str]:
        """Where it may be stored: a local cache keeps only the uncompressed file."""
        return [name for name in (self.compressed_name, self.name) if name]


def write(
    examples: Iterable[Example],
    dest: str,
    *,
    shard_size: int = 10_000,
    compression: str | None = None,
) -> list[str]:
    """Write shards with `key`, `image`, the first `caption` and all `captions`, then the index."""
    entries = []
    for number, shard in enumerate(in_shards(examples, shard_size)):
        rows = []
        extensions = set()
        for example in shard:
            extensions.add(example.extension)
            captions = json.dumps(example.captions, ensure_ascii=False)
            texts = {"key": example.key, "caption": example.captions[0], "captions": captions}
            rows.append({"image": example.image} | {k: v.encode() for k, v in texts.items()})
        image = Column("image", "jpeg" if extensions == {"jpg"} else "png")
        columns = image, Column("key", "str"), Column("caption", "str"), Column("captions", "json")
        name, data, entry = pack(number, columns, rows, compression)
        storage.write_bytes(storage.join(dest, name), data)
        entries.append(entry)
    write_index(dest, entries)
    return [storage.join(dest, (e["zip_data"] or e["raw_data"])["basename"]) for e in entries]


def pack(
    number: int,
    columns: Iterable[Column],
    rows: Sequence[Mapping[str, bytes | memoryview]],
    compression: str | None = None,
) -> tuple[str, bytes, dict[str, Any]]:
    """A shard's file name, its content, and its entry for the index."""
    columns = sorted(columns, key=lambda column: column.name)
    entry: dict[str, Any] = {
        "column_encodings": [column.encoding for column in columns],
        "column_names": [column.name for column in columns],
        "column_sizes": [column.size for column in columns],
        "compression": compression,
        "format": "mds",
        "hashes": ["sha256"],
        "size_limit": None,
        "version": _VERSION,
    }
    description = json.dumps(entry, sort_keys=True).encode()
    pieces: list[bytes | memoryview] = []
    offsets = [4 * (len(rows) + 2) + len(description)]
    for row in rows:
        lengths = [len(row[column.name]) for column in columns if column.size is None]
        cells = [struct.pack(f"<{len(lengths)}I", *lengths), *(row[c.name] for c in columns)]
        pieces += cells
        offsets.append(offsets[-1] + sum(map(len, cells)))
    if offsets[-1] > MAX_SHARD_BYTES:
        raise UserError(f"{len(rows)} rows are over MDS's 4 GiB a shard. Lower the shard size.")
    data = b"".join([struct.pack(f"<{len(rows) + 2}I", len(rows), *offsets), description, *pieces])
    name = f"shard.{number:05}.mds"
    entry |= {"samples": len(rows), "raw_data": _describe(name, data), "zip_data": None}
    if compression:
        codec, level = parse_compression(compression)
        if codec == "snappy":
            data = bytes(cramjam.snappy.compress_raw(data))
        else:
            data = bytes(_CODECS[codec].compress(data, level=level))
        entry["zip_data"] = _describe(name := f"{name}.{codec}", data)
    return name, data, entry


def write_index(folder: str, entries: list[dict[str, Any]]) -> None:
    storage.write_json(storage.join(folder, INDEX), {"shards": entries, "version": _VERSION})


def parse_compression(compression: str) -> tuple[str, int | None]:
    """The codec and the level in "zstd" or "zstd:7"."""
    codec, colon, level = compression.partition(":")
    if codec in _DEFAULT_LEVELS and not colon:
        return codec, _DEFAULT_LEVELS[codec]
    if level.isdecimal() and int(level) in _LEVELS.get(codec, ()):
        return codec, int(level)
    raise UserError(
        f"{compression!r} is not a compression of MDS. Use snappy, or one of br, bz2, gz and "
        "zstd with an optional level, such as zstd:7."
    )


def is_index(data: bytes) -> bool:
    """Whether an `index.json`, even a cut one, is MDS's and not some other program's."""
    return b'"shards"' in data and (b'"column_encodings"' in data or b'"version"' in data)


def parse_index(data: bytes, name: str) -> list[Shard]:
    try:
        index = json.loads(data)
        for part in (index, *index["shards"]):
            if part["version"] != _VERSION or part.get("format", "mds") != "mds":
                raise UserError(
                    f"{name} describes {part.get('format', 'mds')} shards of version "
                    f"{part['version']}. Tessera reads MDS of version {_VERSION}: convert them."
                )
        return [_shard(entry) for entry in index["shards"]]
    except UserError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(
            f"{name} is cut short or is not an MDS index ({type(error).__name__}: {error}). "
            "Restore it, or write the dataset again."
        ) from None


def read(
    stream: IO[bytes], name: str, shard: Shard, *, max_bytes: int = MAX_RECORD_BYTES
) -> Iterator[EncodedSample | Reject]:
    """A row or a reject for every row that the index promises, numbered from 1.

    A plain shard streams. One that is compressed or has a checksum is held in memory.
    """
    done = 0
    try:
        for row in _rows(_content(stream, name, shard), name, shard, max_bytes):
            done += 1
            yield row
    except _ShardError as error:
        yield from lost(name, shard, error.args[0], error.args[1], first=done + 1)


def lost(name: str, shard: Shard, reason: str, detail: str, first: int = 1) -> Iterator[Reject]:
    """Rejects for the rows of a shard that cannot be read."""
    for number in range(first, shard.num_rows + 1):
        yield Reject(f"{name}:{number}", reason, detail)


class _ShardError(Exception):
    """The reason and the detail of why the rest of a shard is unreadable."""


def _describe(name: str, data: bytes) -> dict[str, Any]:
    hashes = {"sha256": hashlib.sha256(data).hexdigest()}
    return {"basename": name, "bytes": len(data), "hashes": hashes}


def _shard(entry: dict[str, Any]) -> Shard:
    described = entry["column_names"], entry["column_encodings"], entry["column_sizes"]
    raw = entry["raw_data"]
    packed = entry.get("zip_data") or {}
    if packed:
        parse_compression(entry["compression"])
    shard = Shard(
        columns=tuple(
            Column(str(name), str(encoding), None if size is None else int(size))
            for name, encoding, size in zip(*described, strict=True)
        ),
        num_rows=int(entry["samples"]),
        name=str(raw["basename"]),
        size=int(raw["bytes"]),
        hashes=dict(raw.get("hashes") or {}),
        compression=entry.get("compression"),
        compressed_name=packed.get("basename"),
        compressed_hashes=dict(packed.get("hashes") or {}),
    )
    if not 0 <= 4 * shard.num_rows <= shard.size <= MAX_SHARD_BYTES:
        raise ValueError(f"{shard.name} cannot hold {shard.num_rows} rows in {shard.size} bytes")
    return shard


def _content(stream: IO[bytes], name: str, shard: Shard) -> IO[bytes]:
    if shard.compression and not name.endswith(shard.name):
        # Compression can enlarge a file a little, but a far longer one is not this shard.
        packed = read_fully(stream, shard.size + shard.size // 4 + 1024)
        data = _decompress(packed, shard.compression, shard.size)
        _verify(packed, shard.compressed_hashes or {})
    elif _known(shard.hashes):
        data = memoryview(read_fully(stream, shard.size))
        if len(data) == shard.size:  # A cut shard is reported as that, where it is cut.
            _verify(data, shard.hashes)
    else:
        return stream
    return pa.BufferReader(data)  # `io.BytesIO` would copy it.


def _decompress(packed: bytes, compression: str, size: int) -> memoryview:
    """Into a buffer of the size that the index states, which no bomb can outgrow."""
    codec = parse_compression(compression)[0]
    buffer = np.empty(size, np.uint8)
    into: Callable[[Any, Any], int] = (
        cramjam.snappy.decompress_raw_into if codec == "snappy" else _CODECS[codec].decompress_into
    )
    try:
        return buffer.data[: into(packed, buffer)]
    except cramjam.DecompressionError as error:
        raise _ShardError(TRUNCATED, f"the shard is cut short or damaged ({error})") from None


def _known(hashes: Mapping[str, str]) -> list[str]:
    return [each for each in hashes if each in hashlib.algorithms_guaranteed]


def _verify(data: bytes | memoryview, hashes: Mapping[str, str]) -> None:
    for algorithm in _known(hashes)[:1]:
        if hashlib.new(algorithm, data).hexdigest() != hashes[algorithm]:
            raise _ShardError(BAD_CHECKSUM, f"the shard does not match its {algorithm}")


def _rows(
    stream: IO[bytes], name: str, shard: Shard, max_bytes: int
) -> Iterator[EncodedSample | Reject]:
    cut = _ShardError(TRUNCATED, "the shard ends before this row does")
    header = read_fully(stream, size := 4 * (shard.num_rows + 2))
    if len(header) < size:
        raise cut
    count, *offsets = np.frombuffer(header, "<u4").tolist()
    if count != shard.num_rows or sorted(bounds := [size, *offsets, shard.size]) != bounds:
        raise _ShardError(MALFORMED, f"the shard's table of rows does not agree with {INDEX}")
    if not skip(stream, offsets[0] - size):
        raise cut
    for number, (start, end) in enumerate(itertools.pairwise(offsets), start=1):
        where = f"{name}:{number}"
        size = end - start
        if size > max_bytes:
            if not skip(stream, size):
                raise cut
            yield Reject(where, TOO_LARGE, f"{size:,} bytes is over {max_bytes:,}")
        elif len(data := read_fully(stream, size)) < size:
            raise cut
        else:
            yield _row(where, data, shard.columns)


def _row(where: str, data: bytes, columns: Sequence[Column]) -> EncodedSample | Reject:
    num_variable = sum(column.size is None for column in columns)
    if len(data) >= 4 * num_variable:
        lengths = iter(struct.unpack_from(f"<{num_variable}I", data))
        sizes = (next(lengths) if column.size is None else column.size for column in columns)
        bounds = list(itertools.accumulate(sizes, initial=4 * num_variable))
        if bounds[-1] == len(data):
            spans = zip(columns, itertools.pairwise(bounds), strict=True)
            return EncodedSample(where, {each.name: data[slice(*span)] for each, span in spans})
    return Reject(where, MALFORMED, "the sizes of its columns do not add up")
