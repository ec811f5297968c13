import contextlib
import gzip
import io
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tasks.data.formats import tar
from tasks.data.formats.common import DamageError
from tests.data.formats.support import Trickle, seeded, tar_bytes

part = st.text("abé猫 .=-\n", min_size=1, max_size=70)
names = st.lists(part, min_size=1, max_size=4).map("/".join)
files = st.lists(st.tuples(names, st.binary(max_size=1100)), max_size=5)
FILES = [(f"{n}.bin", bytes([n + 1]) * 600) for n in range(3)]


def read(data, max_bytes=2**20):
    return [(member.name, member.data) for member in tar.members(Trickle(data), max_bytes)]


@seeded
@given(
    files,
    st.sampled_from([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT]),
    st.sampled_from(["w", "w:gz", "w:bz2"]),
)
def test_reads_what_tarfile_writes(files, format, mode):
    assert read(tar_bytes(files, mode, format)) == files


def test_ustar_prefixes_xz_and_names_like_signatures():
    files = [("BZh91AY&SY.txt", b"1"), ("d" * 90 + "/" + "n" * 90, b"2")]
    assert read(tar_bytes(files, format=tarfile.USTAR_FORMAT)) == files
    assert read(tar_bytes(files, "w:xz")) == files


def test_tars_joined_end_to_end_are_read_to_the_last():
    assert read(tar_bytes(FILES[:1]) + tar_bytes(FILES[1:])) == FILES


def test_a_cut_anywhere_is_reported_after_the_whole_members():
    data = tar_bytes(FILES)
    for end in [0, *range(300, 3 * 1536 + 512, 53), 1536, 3072, 4608]:
        found = []
        with pytest.raises(DamageError) as caught:
            found.extend(each.name for each in tar.members(io.BytesIO(data[:end]), 2**20))
        assert caught.value.args[0] == "truncated"
        assert found == [name for n, (name, _) in enumerate(FILES) if end >= n * 1536 + 1112]


@pytest.mark.parametrize("mode", ["w:gz", "w:bz2", "w:xz"])
def test_cut_compression_is_reported(mode):
    with pytest.raises(DamageError, match="truncated"):
        read(tar_bytes(FILES, mode)[:-9])


def test_a_damaged_header_is_not_the_end():
    data = bytearray(tar_bytes(FILES))
    data[1536 + 3] ^= 1
    with pytest.raises(DamageError, match=r"bad checksum.*after 0\.bin"):
        read(bytes(data))


def test_an_error_page_is_not_a_tar():
    with pytest.raises(DamageError, match=r"not a tar.*<html>"):
        read(b"<html>Access denied</html>")


@pytest.mark.parametrize("pack", [bytes, lambda data: gzip.compress(data, 0)])
def test_a_dropped_connection_is_not_called_damage(pack):
    stream = Trickle(pack(tar_bytes(FILES))[:2000], error=ConnectionResetError())
    with pytest.raises(ConnectionResetError):
        list(tar.members(stream, 2**20))


def test_a_large_member_is_passed_over_in_pieces():
    stream = Trickle(tar_bytes([("big.jpg", bytes(3 * 2**20)), *FILES]), step=2**30)
    assert [each.data for each in tar.members(stream, 1000)] == [None, *dict(FILES).values()]
    assert stream.largest_request <= 2**20


@seeded
@given(st.lists(st.tuples(st.integers(0, 2600), st.integers(0, 255)), min_size=1, max_size=6))
def test_damage_raises_nothing_else(changes):
    data = bytearray(tar_bytes([("é" * 120 + ".jpg", b"x" * 20), *FILES]))
    for position, value in changes:
        data[position] = value
    with contextlib.suppress(DamageError):
        assert read(bytes(data))[-2:] == FILES[-2:]
