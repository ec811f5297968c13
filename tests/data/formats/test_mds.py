"""The official library has an environment of its own: see tests/interop."""

import contextlib
import dataclasses
import io
import json
import pickle
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from infra.errors import UserError
from infra.images import ImageError, ImagePolicy, load_image
from tasks.data.formats import mds, mds_encodings
from tasks.data.formats.mds import Column
from tasks.data.sources.base import Reject
from tests.data.formats.support import Trickle, pixels, seeded

COMPRESSIONS = [None, "br:2", "bz2", "gz:1", "snappy", "zstd", "zstd:9"]
COLUMNS = [Column("text", "str"), Column("n", "int", 8), Column("blob", "bytes")]
ROWS = [{"blob": bytes(50 * n), "n": struct.pack("<q", n), "text": b"row %d" % n} for n in range(4)]


def packed(rows=ROWS, compression=None, hashes=True):
    name, data, entry = mds.pack(0, COLUMNS, rows, compression)
    (shard,) = mds.parse_index(json.dumps({"version": 2, "shards": [entry]}).encode(), "index")
    if not hashes:
        shard = dataclasses.replace(shard, hashes={}, compressed_hashes={})
    return data, name, shard


def read(data, name, shard, **options):
    found = mds.read(Trickle(data, step=33), name, shard, **options)
    return [each.reason if isinstance(each, Reject) else each.values for each in found]


values = {"blob": st.binary(), "n": st.binary(min_size=8, max_size=8), "text": st.binary()}


@seeded
@given(st.lists(st.fixed_dictionaries(values), max_size=5), st.sampled_from(COMPRESSIONS))
def test_rows_come_back_as_written(rows, compression):
    assert read(*packed(rows, compression)) == rows


def test_a_cut_keeps_whole_rows_and_counts_the_others():
    data, name, shard = packed()
    ends = struct.unpack_from("<4I", data, 8)
    for end in range(0, len(data), 7):
        expected = [
            row if stop <= end else "truncated" for row, stop in zip(ROWS, ends, strict=True)
        ]
        assert read(data[:end], name, shard) == expected


@pytest.mark.parametrize("compression", COMPRESSIONS[1:])
def test_cut_or_swollen_compression_rejects_every_row(compression):
    data, name, shard = packed(compression=compression, hashes=False)
    assert read(data[:-5], name, shard) == ["truncated"] * 4
    assert read(data, name, dataclasses.replace(shard, size=shard.size - 1)) == ["truncated"] * 4


def test_the_uncompressed_copy_in_a_cache_is_read():
    data, name, _ = packed()
    _, _, shard = packed(compression="zstd", hashes=False)
    assert read(data, name, shard) == ROWS


def test_checksums_and_limits():
    data, name, shard = packed()
    assert read(data[:-1] + b"!", name, shard) == ["bad checksum"] * 4
    assert read(data, name, shard, max_bytes=100) == [*ROWS[:2], "too large", "too large"]


@seeded
@given(st.lists(st.tuples(st.integers(0, 10**4), st.integers(0, 255)), min_size=1, max_size=8))
def test_damage_never_changes_the_count(changes):
    data, name, shard = packed(hashes=False)
    data = bytearray(data)
    for position, value in changes:
        data[position % len(data)] = value
    assert len(read(bytes(data), name, shard)) == len(ROWS)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (b'{"version": 2, "shards": [{"version": 2, "col', "cut short"),
        (b'{"version": 3, "shards": []}', "version 3"),
        (b'{"version": 2, "shards": [{"version": 2, "format": "csv"}]}', "csv shards"),
        (b"[]", "not an MDS index"),
    ],
)
def test_a_bad_index_is_refused(index, message):
    with pytest.raises(UserError, match=rf"a/index\.json.*{message}"):
        mds.parse_index(index, "a/index.json")


@pytest.mark.parametrize("compression", ["zip", "zstd:0", "snappy:1", "gz:"])
def test_an_unknown_compression_is_refused(compression):
    with pytest.raises(UserError, match="not a compression of MDS"):
        packed(compression=compression)


@pytest.mark.parametrize(
    ("encoding", "data", "value"),
    [
        ("int", struct.pack("<q", -5), -5),
        ("uint8", b"\xff", 255),
        ("float16", struct.pack("<e", 1.5), 1.5),
        ("str_int", b"12", 12),
        ("json", '["猫"]'.encode(), ["猫"]),
        ("ndarray:uint8:1,2", b"\1\2", [[1, 2]]),
        ("ndarray:int16", bytes([4 * 1 + 0, 2]) + struct.pack("<2h", -1, 2), [-1, 2]),
        ("ndarray", bytes([32 + 2, 4 * 1 + 1, 1, 0]) + struct.pack("<f", 0.5), [0.5]),
        ("list[png]", struct.pack("<4I", 0, 2, 1, 2) + b"abc", [b"a", b"bc"]),
        ("jpeg_array", struct.pack("<2I", 1, 2) + b"ab", [b"ab"]),
    ],
)
def test_encodings(encoding, data, value):
    decoded = mds_encodings.decode(encoding, data)
    assert (decoded.tolist() if isinstance(decoded, np.ndarray) else decoded) == value


def test_raw_pixels_become_image_files():
    image = pixels(1)
    policy = ImagePolicy(8)
    raw = struct.pack("<III", 8, 8, 3) + b"RGB" + image.tobytes()
    files = [mds_encodings.image_file(each) for each in (image, image.transpose(2, 0, 1))]
    for file in [*files, mds_encodings.decode("pil", raw)]:
        assert np.array_equal(load_image(file, policy), image)
    with pytest.raises(ImageError, match="too large"):
        mds_encodings.decode("pil", raw, max_pixels=63)


def test_a_pickle_is_never_loaded():
    assert not mds_encodings.is_readable("pkl")
    with pytest.raises(ValueError, match="never read"):
        mds_encodings.decode("pkl", pickle.dumps(io.BytesIO()))


@seeded
@given(
    st.sampled_from(
        ["int", "str", "json", "str_decimal", "pil", "ndarray", "list[pil]", "float32"]
    ),
    st.binary(max_size=24),
)
def test_bad_values_raise_only_value_errors(encoding, data):
    with contextlib.suppress(ValueError):
        assert mds_encodings.decode(encoding, data) is not None or data.strip() == b"null"
