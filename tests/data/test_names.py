"""Names match however the archive or the disk spelt them."""

import os
import tarfile
import unicodedata

import pytest

from tests.curation.support import curate, save, scene, scenes
from tests.data.formats.support import png
from tests.data.support import read, write, zipped

DECOMPOSED = unicodedata.normalize("NFD", "éclair")
LATIN = os.fsdecode("éclair".encode("latin-1"))


def zip_with_raw_names(files, encoding, system):
    """`zipfile` flags every name that is not ASCII, so each goes in as a placeholder."""
    raw = {name.encode(encoding): data for name, data in files.items()}
    placeholders = {name: f"{n}".ljust(len(name), "~") for n, name in enumerate(raw)}
    archive = zipped({placeholders[name]: data for name, data in raw.items()})
    for name, placeholder in placeholders.items():
        archive = archive.replace(placeholder.encode(), name)
    return archive.replace(b"PK\1\2\x14\3", b"PK\1\2\x14" + bytes([system]))


@pytest.mark.parametrize(
    ("name", "encoding", "system"),
    [
        (DECOMPOSED, "utf-8", 3),
        ("猫", "utf-8", 0),
        ("éclair", "cp437", 0),
        ("niño", "cp850", 0),
        ("éclair", "latin-1", 3),
        ("赤い納屋", "cp932", 0),
        ("红色谷仓", "gbk", 0),
    ],
)
def test_a_zip_that_does_not_declare_its_names(tmp_path, name, encoding, system):
    typed = unicodedata.normalize("NFC", name)
    files = {f"{name}/a.png": png(0)}
    write(tmp_path, {"in.zip": zip_with_raw_names(files, encoding, system)})
    assert read(tmp_path / "in.zip").captions == [f"a photo of a {typed}"]
    write(tmp_path, {"c.csv": f"image,caption\nin.zip/{typed}/a.png,mine"})
    assert read(tmp_path / "c.csv").captions == ["mine"]


def test_a_zip_with_backslashes(tmp_path):
    write(tmp_path, {"in.zip": zipped({"barn\\a.png": png(0)})})
    assert read(tmp_path / "in.zip").captions == ["a photo of a barn"]


@pytest.mark.parametrize("name", [DECOMPOSED, LATIN], ids=ascii)
def test_names_on_a_disk(tmp_path, name):
    folder = write(tmp_path / name, {f"{name}/{name}.png": png(0)})
    for source in (folder, folder / name, folder / "*/*.png", folder / name / f"{name}.png"):
        assert read(source).captions == ["a photo of a éclair"]
    with tarfile.open(tmp_path / "all.tar", "w") as tar:
        tar.add(write(folder, {"text/éclair/éclair.txt": "in a tree"}), "all")
    assert read(folder).captions == read(tmp_path / "all.tar").captions == ["in a tree"]
    write(folder, {f"{name}.csv": "image,caption\néclair/éclair.png,in a table"})
    assert read(folder).captions == read(folder / f"{name}.csv").captions == ["in a table"]


def test_curation_finds_a_name_as_it_is_typed(tmp_path):
    source = save(tmp_path / "data", scenes(4) | {f"{DECOMPOSED}.png": scene(9)})
    found = curate(source, tmp_path, drop=("éclair.png",))
    assert (found.reasons, found.details["notes"]) == ({f"{DECOMPOSED}.png": "drop list"}, [])
