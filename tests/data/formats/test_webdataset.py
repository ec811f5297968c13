import io
import json
import tarfile

import pytest
import webdataset as peer
from hypothesis import given
from hypothesis import strategies as st

from infra import storage
from infra.errors import UserError
from tasks.data.formats import webdataset
from tasks.data.formats.common import Example
from tasks.data.sources.base import Reject
from tests.data.formats.support import Trickle, examples, png, seeded, tar_bytes

both_modes = pytest.mark.parametrize("eager", [False, True])


def read(files, **options):
    return list(webdataset.read(Trickle(tar_bytes(files)), "s.tar", **options))


def grouped(names, **options):
    """Each sample as its members' names, which are also their content."""
    samples = read([(name, name) for name in names], **options)
    return sorted(sorted(data.decode() for data in each.files.values()) for each in samples)


def test_the_webdataset_library_reads_ours(tmp_path):
    written = [*examples(5), Example("../a.b/c.d", png(9), ("dots",))]
    urls = webdataset.write(written, str(tmp_path), shard_size=4)
    assert urls == [str(tmp_path / "00000.tar"), str(tmp_path / "00001.tar")]
    samples = list(peer.WebDataset(urls, shardshuffle=False))
    assert [(s["png"], s["txt"].decode(), json.loads(s["json"])["captions"]) for s in samples] == [
        (each.image, each.captions[0], list(each.captions)) for each in written
    ]
    assert "/" not in samples[-1]["__key__"]


@both_modes
def test_we_read_the_webdataset_librarys(tmp_path, eager):
    with peer.TarWriter(str(tmp_path / "s.tar.gz")) as writer:
        for n in range(4):
            files = {"png": png(n), "seg.png": png(n + 9), "txt": f"猫 {n}", "json": {"n": n}}
            writer.write({"__key__": f"v1.0/{n}", **files})
    with (tmp_path / "s.tar.gz").open("rb") as stream:
        ours = list(webdataset.read(stream, "s", eager=eager))
    theirs = peer.WebDataset([str(tmp_path / "s.tar.gz")], shardshuffle=False)
    assert [(each.key, each.files) for each in ours] == [
        (each["__key__"], {k: v for k, v in each.items() if not k.startswith("__")})
        for each in theirs
    ]


def test_writing_is_reproducible_and_all_or_nothing(tmp_path):
    first, second = (webdataset.write(examples(3), f"memory://{tmp_path}/{n}") for n in "ab")
    assert storage.read_bytes(first[0]) == storage.read_bytes(second[0])
    with pytest.raises(UserError, match="not JPEG, PNG or WebP"):
        webdataset.write([*examples(2), Example("k", b"BM", ("x",))], str(tmp_path))
    assert not list(tmp_path.iterdir())


@both_modes
@pytest.mark.parametrize(
    "samples",
    [
        [["photo.1.jpg", "photo.1.txt"], ["photo.2.jpg", "photo.2.txt"]],
        [["a.jpg", "a.txt"], ["a.v2.jpg", "a.v2.txt"]],
        [["a.depth.png", "a.en.txt", "a.jpg", "a.txt"]],
        [["7.caption.txt", "7.image.jpg"]],
        [["a.jpg", "a.jpg.txt"], ["a.png", "a.png.txt"]],
        [["cats/1.JPG", "cats/1.Txt"], ["dogs/1.jpg", "dogs/1.txt"]],
        [["./v1.2/a.jpg", "v1.2\\a.txt"]],
        [["img.1.jpg"], ["img.2.txt"]],
    ],
)
def test_names_are_grouped_as_their_owner_meant(samples, eager):
    names = [name for sample in samples for name in sample]
    assert grouped(names, eager=eager) == grouped(names[::-1], eager=eager) == samples


@both_modes
def test_a_repeated_key_is_another_sample(eager):
    files = [("a.jpg", "1"), ("a.txt", "one"), ("b.jpg", "2"), ("b.txt", "two")]
    samples = read([*files, ("a.jpg", "3"), ("a.txt", "three")], eager=eager)
    pairs = sorted((each.files["jpg"], each.files["txt"]) for each in samples)
    assert pairs == [(b"1", b"one"), (b"2", b"two"), (b"3", b"three")]


@both_modes
def test_litter_is_no_sample(eager):
    folder = tarfile.TarInfo("images.d")
    folder.type = tarfile.DIRTYPE
    litter = [
        *("._a.jpg", ".DS_Store", "__MACOSX/a.jpg", "x/Thumbs.db", "Desktop.ini", "a.txt~"),
        *("PaxHeader/a.jpg", "@eaDir/a.jpg/thumb.jpg", "__meta__/a.json", "LICENSE", "README.md"),
        "a.jpg:Zone.Identifier",
    ]
    samples = read(
        [folder, ("a.jpg", "1"), *((n, "") for n in litter), ("a.txt", "2")], eager=eager
    )
    assert [each.files for each in samples] == [{"jpg": b"1", "txt": b"2"}]


@seeded
@given(
    st.sets(st.from_regex(r"(d/)?[ab](\.[12]){0,2}", fullmatch=True)), st.randoms(), st.booleans()
)
def test_any_order_gives_the_same_pairs(keys, random, eager):
    pairs = sorted([f"{key}.jpg", f"{key}.txt"] for key in keys)
    names = [name for pair in pairs for name in pair]
    random.shuffle(names)
    assert grouped(names, eager=eager) == pairs


@both_modes
def test_files_that_wait_on_disk_come_back_whole(monkeypatch, eager):
    monkeypatch.setattr(webdataset, "_MEMORY_BYTES", 1000)
    files = [(f"{n}.png", png(n)) for n in range(30)] + [(f"{n}.txt", str(n)) for n in range(30)]
    samples = read(files, eager=eager)
    assert [each.files for each in samples] == [
        {"png": png(n), "txt": str(n).encode()} for n in range(30)
    ]


def test_eager_reading_does_not_wait_for_the_end():
    stream = Trickle(tar_bytes([(f"{n}.{x}", "-") for n in range(50) for x in ("jpg", "txt")]))
    assert next(webdataset.read(stream, "s", eager=True)).key == "0"
    assert stream.tell() <= 3 * 1024


def test_links_large_files_and_cuts_are_rejected_by_name():
    hard = tarfile.TarInfo("b.jpg")
    soft = tarfile.TarInfo("c.jpg")
    hard.type = tarfile.LNKTYPE
    soft.type = tarfile.SYMTYPE
    hard.linkname = soft.linkname = "a.jpg"
    files = [("a.jpg", "A"), hard, soft, ("d.jpg", bytes(101)), ("e.jpg", "E")]
    data = tar_bytes(files)[: 4 * 1024 - 512]
    *found, last = webdataset.read(io.BytesIO(data), "s.tar", max_bytes=100)
    assert [each.files for each in found[:2]] == [{"jpg": b"A"}] * 2
    assert [(each.where, each.reason) for each in found[2:]] == [
        ("s.tar:c", "missing"),
        ("s.tar:d", "too large"),
    ]
    assert last == Reject("s.tar", "truncated", "it ends inside e.jpg")
