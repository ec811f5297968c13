"""MosaicML's MDS: an `index.json`, and shards of rows whose columns are strings of bytes.

A shard holds the number of rows, the offset of each row and of the last one's end, a JSON
description, and the rows. A row holds the lengths of its columns of varying size, and then every
column's bytes in the order of their names. All these numbers are little-endian uint32.
"""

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
from tasks.data.formats.common import (
    MAX_RECORD_BYTES,
    CutShortError,
    DamageError,
    Example,
    in_shards,
    read_exactly,
    read_fully,
    skip,
    too_large,
)
from tasks.data.sources.base import BAD_CHECKSUM, MALFORMED, TRUNCATED, Reject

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
    """One entry of an index. Its names are paths from the index's folder.

    `name`, `size` and `hashes` describe the plain file, even if only a compressed one is stored.
    """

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
        """The names that it may be stored under. A local cache keeps only the plain file."""
        return [name for name in (self.compressed_name, self.name) if name]


def write(
    examples: Iterable[Example],
    dest: str,
    *,
    shard_size: int = 10_000,
    compression: str | None = None,
) -> list[str]:
    """Write shards with `key`, `image`, the first `caption` and all `captions`, then the index."""
    urls = []
    entries = []
    for number, shard in enumerate(in_shards(examples, shard_size)):
        rows = []
        extensions = set()
        for example in shard:
            extensions.add(example.extension)
            row = {
                "key": example.key.encode(),
                "image": example.image,
                "caption": example.captions[0].encode(),
                "captions": json.dumps(example.captions, ensure_ascii=False).encode(),
            }
            rows.append(row)
        # MosaicML's reader opens either encoding by its content, so `png` serves for a mixture.
        image = Column("image", "jpeg" if extensions == {"jpg"} else "png")
        columns = image, Column("key", "str"), Column("caption", "str"), Column("captions", "json")
        name, data, entry = pack(number, columns, rows, compression)
        urls.append(storage.join(dest, name))
        storage.write_bytes(urls[-1], data)
        entries.append(entry)
    write_index(dest, entries)
    return urls


def pack(
    number: int,
    columns: Iterable[Column],
    rows: Sequence[Mapping[str, bytes | memoryview]],
    compression: str | None = None,
) -> tuple[str, bytes, dict[str, Any]]:
    """Make one shard, and return its file's name, its content, and its entry for the index."""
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
    entry |= {"samples": len(rows), "raw_data": _describe_file(name, data), "zip_data": None}
    if compression:
        codec, level = parse_compression(compression)
        if codec == "snappy":
            data = bytes(cramjam.snappy.compress_raw(data))
        else:
            data = bytes(_CODECS[codec].compress(data, level=level))
        name += f".{codec}"
        entry["zip_data"] = _describe_file(name, data)
    return name, data, entry


def write_index(folder: str, entries: list[dict[str, Any]]) -> None:
    storage.write_json(storage.join(folder, INDEX), {"shards": entries, "version": _VERSION})


def parse_compression(compression: str) -> tuple[str, int | None]:
    """Return the codec and the level that a text such as "zstd" or "zstd:7" names."""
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
    """Return whether an `index.json`, even a cut one, is MDS's and not another program's."""
    return b'"shards"' in data and (b'"column_encodings"' in data or b'"version"' in data)


def parse_index(data: bytes, name: str) -> list[Shard]:
    """Return the shards of the index called `name`, or say what is wrong with it."""
    try:
        index = json.loads(data)
        for part in (index, *index["shards"]):
            if part["version"] != _VERSION or part.get("format", "mds") != "mds":
                raise UserError(
                    f"{name} describes {part.get('format', 'mds')} shards of version "
                    f"{part['version']}. Tessera reads MDS of version {_VERSION}: convert them."
                )
        return [_parse_entry(entry) for entry in index["shards"]]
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
    """Yield a sample or a reject for every row that the index promises, numbered from 1.

    A plain shard streams. One that is compressed or has a checksum is held in memory.
    """
    number = 1
    try:
        stream = _content(stream, name, shard)
        for start, end in itertools.pairwise(_read_offsets(stream, shard)):
            where = f"{name}:{number}"
            size = end - start
            if size > max_bytes:
                skip(stream, size)
                yield too_large(where, size, max_bytes)
            else:
                yield _split_row(where, read_exactly(stream, size), shard.columns)
            number += 1
    except CutShortError:
        yield from lost(name, shard, TRUNCATED, "the shard ends before this row does", number)
    except DamageError as error:
        reason, detail = error.args
        yield from lost(name, shard, reason, detail, number)


def lost(name: str, shard: Shard, reason: str, detail: str, first: int = 1) -> Iterator[Reject]:
    """Yield a reject for each row of a shard from the `first` on, since none can be read."""
    for number in range(first, shard.num_rows + 1):
        yield Reject(f"{name}:{number}", reason, detail)


def _describe_file(name: str, data: bytes) -> dict[str, Any]:
    hashes = {"sha256": hashlib.sha256(data).hexdigest()}
    return {"basename": name, "bytes": len(data), "hashes": hashes}


def _parse_entry(entry: dict[str, Any]) -> Shard:
    """Make a shard of an index's entry. One of the wrong form raises a built-in error."""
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
    """Return a shard's plain bytes, after any check of their hash."""
    if shard.compression and not name.endswith(shard.name):
        # Compression can enlarge a file a little, but a far longer one is not this shard.
        packed = read_fully(stream, shard.size + shard.size // 4 + 1024)
        data = _decompress(packed, shard.compression, shard.size)
        _verify(packed, shard.compressed_hashes or {})
    elif shard.hashes.keys() & hashlib.algorithms_guaranteed:
        data = memoryview(read_fully(stream, shard.size))
        if len(data) == shard.size:  # A cut shard is reported as that, where it is cut.
            _verify(data, shard.hashes)
    else:
        return stream
    return pa.BufferReader(data)  # `io.BytesIO` would copy it.


def _decompress(packed: bytes, compression: str, size: int) -> memoryview:
    """Decompress into a buffer of the size that the index states, which no bomb can outgrow."""
    codec = parse_compression(compression)[0]
    buffer = np.empty(size, np.uint8)
    into: Callable[[Any, Any], int] = (
        cramjam.snappy.decompress_raw_into if codec == "snappy" else _CODECS[codec].decompress_into
    )
    try:
        return buffer.data[: into(packed, buffer)]
    except cramjam.DecompressionError as error:
        raise DamageError(TRUNCATED, f"the shard is cut short or damaged ({error})") from None


def _verify(data: bytes | memoryview, hashes: Mapping[str, str]) -> None:
    """Check the first hash of a kind that Python has. MDS also allows xxHash."""
    algorithm = next((each for each in hashes if each in hashlib.algorithms_guaranteed), None)
    if algorithm and hashlib.new(algorithm, data).hexdigest() != hashes[algorithm]:
        raise DamageError(BAD_CHECKSUM, f"the shard does not match its {algorithm}")


def _read_offsets(stream: IO[bytes], shard: Shard) -> list[int]:
    """Read a shard up to its first row. Return where each row starts, and where the last ends."""
    header_size = 4 * (shard.num_rows + 2)
    count, *offsets = np.frombuffer(read_exactly(stream, header_size), "<u4").tolist()
    bounds = [header_size, *offsets, shard.size]
    if count != shard.num_rows or bounds != sorted(bounds):
        raise DamageError(MALFORMED, f"the shard's table of rows does not agree with {INDEX}")
    skip(stream, offsets[0] - header_size)  # The description only repeats the index.
    return offsets


def _split_row(where: str, data: bytes, columns: Sequence[Column]) -> EncodedSample | Reject:
    """Cut a row's bytes into its columns."""
    num_variable = sum(column.size is None for column in columns)
    if len(data) >= 4 * num_variable:
        lengths = iter(struct.unpack_from(f"<{num_variable}I", data))
        sizes = (next(lengths) if column.size is None else column.size for column in columns)
        bounds = list(itertools.accumulate(sizes, initial=4 * num_variable))
        if bounds[-1] == len(data):
            spans = zip(columns, itertools.pairwise(bounds), strict=True)
            return EncodedSample(where, {each.name: data[slice(*span)] for each, span in spans})
    return Reject(where, MALFORMED, "the sizes of its columns do not add up")
