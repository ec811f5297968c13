"""`tessera check` and `tessera export`."""

import json
import re

import pytest
from PIL import Image

from tasks.data.formats import webdataset
from tests.data.formats.support import encode, pixels
from tests.data.support import EXPECTED, ROWS, images, jsonl, read, write
from tests.support import tessera, tessera_here, tessera_json, tessera_json_here

GONE = {"image_path": "gone.png", "caption": "x"}


@pytest.mark.slow
def test_check_reports_and_draws_a_sheet(tmp_path):
    write(tmp_path, images() | {"c.jsonl": jsonl([*ROWS, GONE])})
    result = tessera_json("check", tmp_path, "--image-size", 8)
    assert [result[name] for name in ("read", "kept", "rejected")] == [7, 6, 1]
    assert [(each["where"], each["reason"]) for each in result["rejects"]] == [
        ("c.jsonl:7", "missing")
    ]
    assert result["spreads"]["width"] == [8, 8, 8]
    assert Image.open(result["sheet"]).width > 6 * 96
    plain = tessera_here("check", tmp_path)
    assert "c.jsonl:7: missing: there is no gone.png" in plain.stdout
    assert re.match(r"Format +manifest\nCaptions from +c\.jsonl\n", plain.stdout)
    assert "Training would stop" in plain.stderr


def test_check_shows_captions_beyond_the_first_and_what_cropping_costs(tmp_path):
    sizes = {"a": (20, 10), "b": (16, 9), "c": (4, 30)}
    files = {f"{name}.png": encode(pixels(0, size), "PNG") for name, size in sizes.items()}
    write(tmp_path, files | {f"{name}.txt": "A crow.\nfr=Un corbeau." for name in sizes})
    said = tessera_here("check", tmp_path).stdout
    assert '"A crow.", "fr=Un corbeau."' in said
    assert "lose half or more to cropping: 2." in said
    assert tessera_json_here("check", tmp_path, "--set", "data.fit=pad")["notes"] == []


def test_check_begins_with_the_source_of_captions_and_what_was_passed_over(tmp_path):
    files = {"img/0.txt": "a barn", "credits.csv": "file,title\nimg/0.png,Autumn"}
    write(tmp_path, images() | files | {"#recycle/old.png": b""})
    lines = [" ".join(line.split()) for line in tessera_here("check", tmp_path).stdout.split("\n")]
    assert lines[1:4] == [
        "Captions from img/0.txt",
        "Passed over deleted files in a recycle bin: 1 (#recycle/old.png)",
        "Passed over tables: 1 (credits.csv)",
    ]


def test_check_fails_when_nothing_is_usable(tmp_path):
    write(tmp_path, images() | {"c.csv": "image,blurb\nimg/0.png,a cat"})
    assert "the fields are image, blurb" in tessera_here("check", tmp_path, status=2).stderr
    assert tessera_json_here("check", tmp_path, "--set", "data.caption_column=blurb")["kept"] == 1


@pytest.mark.parametrize("format", ["folder", "webdataset", "tfrecord", "mds"])
def test_an_export_reads_back_the_same(tmp_path, format, gpt2_folder):
    rows = [*ROWS, GONE, ROWS[0] | {"caption": "a second"}]
    source, dest = write(tmp_path / "in", images() | {"c.jsonl": jsonl(rows)}), tmp_path / "out"
    options = ["--format", format, "--image-size", 8, "--set", "data.max_reject_rate=0.2"]
    assert tessera_json_here("export", source, dest, *options)["samples"] == 6
    found = read(dest)
    both = {pixels(0).tobytes(): [ROWS[0]["caption"], "a second"]}
    assert (found.samples, found.rejects) == (EXPECTED | both, [])
    assert json.loads((dest / "rejects.log").read_text())["where"] == "c.jsonl:7"
    assert "not empty" in tessera_here("export", source, dest, *options, status=2).stderr


@pytest.mark.slow
def test_without_a_size_the_files_are_copied_unchanged(tmp_path):
    jpeg = encode(pixels(0, (60, 20)), "JPEG")
    write(tmp_path, {"in/cat/0.jpg": jpeg})
    said = tessera("export", tmp_path / "in", tmp_path / "out", "--format", "webdataset").stdout
    assert "cropping" not in said
    with (tmp_path / "out/00000.tar").open("rb") as stream:
        (sample,) = webdataset.read(stream, "00000.tar")
    assert sample.files["jpg"] == jpeg
