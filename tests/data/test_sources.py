"""Each format is found without a flag, and gives the same samples."""

import json

import pytest

from infra import storage
from infra.errors import UserError
from tasks.data.check.inspection import inspect
from tasks.data.config import DataConfig
from tasks.data.sources import registry
from tasks.data.sources.base import Record
from tests.data.formats.support import encode, pixels, png, tar_bytes
from tests.data.support import (
    CAPTIONS,
    EXPECTED,
    ROWS,
    WRITERS,
    images,
    jsonl,
    parquet,
    read,
    table,
    write,
    zipped,
)

LITTER = {
    ".DS_Store": b"\0",
    "img/._0.png": b"\0\5\26\7",
    "img/Thumbs.db": b"x",
    "desktop.ini": "[x]",
    "__MACOSX/img/._1.png": b"\0",
    ".ipynb_checkpoints/captions-checkpoint.jsonl": "{}",
}


@pytest.fixture(params=WRITERS)
def writer(request):
    if request.param == "tfrecord":
        request.getfixturevalue("gpt2_folder")
    return WRITERS[request.param]


def test_every_format_gives_the_same_samples_among_litter(writer, tmp_path):
    folder = tmp_path / "my data [v2]"
    writer(write(folder, LITTER))
    found = read(folder)
    assert (found.samples, found.rejects) == (EXPECTED, [])


def test_every_format_in_a_bucket(writer, bucket):
    writer(f"{bucket}/data")
    assert read(f"{bucket}/data").samples == EXPECTED


def test_a_zip_is_read_as_the_folder_that_it_holds(tmp_path):
    write(tmp_path, {"all.zip": zipped(images("d/img/") | {"d/captions.jsonl": jsonl(ROWS)})})
    assert read(tmp_path / "all.zip").samples == EXPECTED


def test_shards_by_range_list_glob_and_pipe(tmp_path):
    WRITERS["webdataset"](tmp_path)
    names = [f"{tmp_path}/0000{n}.tar" for n in range(3)]
    span = f"{tmp_path}/{{00000..00002}}.tar"
    for source in (span, names, "::".join(names), f"{tmp_path}/*.tar", f"pipe:cat {span}"):
        assert read(source, version=1).samples == EXPECTED


def test_a_pipe_is_not_run_without_leave(tmp_path):
    config = DataConfig(f"pipe:touch {tmp_path}/ran", version=1)
    with (
        pytest.raises(UserError, match="TESSERA_ALLOW_PIPE"),
        inspect(config, "png", allow_pipe=False),
    ):
        pass
    assert not (tmp_path / "ran").exists()


def test_class_folders_are_captioned_through_a_template(tmp_path):
    write(tmp_path, {"tabby_cat/a.PNG": png(0), "dog/a.png": png(1), "dog/b.v2.jpg": png(2)})
    assert read(tmp_path).captions == ["a photo of a dog"] * 2 + ["a photo of a tabby cat"]
    assert read(tmp_path / "*/*.png", caption_template="my {label}").captions[0] == "my dog"


def test_columns_can_be_named_and_joined(tmp_path):
    rows = [{"shot": "img/0.png", "Colour": "red", "title": "hat", "blurb": "warm"}]
    write(tmp_path, images() | {"shop.csv": table(rows)})
    assert read(tmp_path, image_column="shot", caption_column="blurb").captions == ["warm"]
    found = read(tmp_path, image_column="shot", caption_template="{colour} {title}")
    assert found.captions == ["red hat"]
    assert "shot, Colour, title, blurb" in read(tmp_path).problem


def test_lists_of_captions_and_rows_that_share_an_image_are_one_sample(tmp_path):
    rows = [
        {"image_path": "img/0.png", "caption": ["one", "two"]},
        {"image_path": "img/1.png", "caption": "other"},
        {"image_path": "./img\\0", "caption": "three"},
    ]
    found = read(write(tmp_path, images() | {"captions.jsonl": jsonl(rows)}))
    assert found.samples[pixels(0).tobytes()] == ["one", "two", "three"]
    assert (found.counts["kept"], len(found.samples), found.counts["duplicates"]) == (3, 2, 0)


def test_names_with_dots_and_namesakes_keep_their_own_captions(tmp_path):
    stems = ["a/x.v1", "a/x.v2", "b/x.v1", "b/x", "b/é x", "b/猫"]
    files = [(f"{stem}.png", png(n)) for n, stem in enumerate(stems)]
    files += [(f"{stem}.txt", text) for stem, text in zip(stems, CAPTIONS, strict=True)]
    assert read(write(tmp_path / "loose", dict(files))).samples == EXPECTED
    assert read(write(tmp_path / "tar", {"0.tar": tar_bytes(files)})).samples == EXPECTED


def test_keys_may_repeat_across_shards(tmp_path):
    for n, text in enumerate(CAPTIONS):
        write(tmp_path, {f"{n}.tar": tar_bytes([("0.txt", text), ("0.png", png(n))])})
    assert read(tmp_path).samples == EXPECTED


def test_each_reject_has_its_place_and_reason(tmp_path):
    bad = ["cut.png", "gone.png", "page.png", "huge.png", "heavy.png"]
    lines = jsonl([ROWS[0], *({"image_path": name, "caption": "x"} for name in bad)])
    lines += jsonl([ROWS[1] | {"caption": " "}, {"caption": "x"}]) + '{"image_path": "img/2.p'
    files = {"cut.png": png(0)[:-60], "page.png": "<html>", "heavy.png": png(0) + bytes(9000)}
    files["huge.png"] = encode(pixels(0, (20, 20)))
    write(tmp_path, images() | files | {"c.jsonl": lines})
    found = read(tmp_path, max_pixels=100, max_record_bytes=5000)
    reasons = ["truncated", "missing", "not an image", "too large", "too large", "no caption"]
    assert found.rejects[:7] == [
        (f"c.jsonl:{n}", r) for n, r in enumerate([*reasons, "no image"], 2)
    ]
    assert (found.rejects[7][0], found.captions) == ("c.jsonl:9", CAPTIONS[:1])
    assert "8 of 9 rows were rejected" in found.problem


@pytest.mark.parametrize("format", ["webdataset", "tfrecord", "mds", "parquet"])
def test_a_cut_shard_is_named(tmp_path, format, gpt2_folder):
    WRITERS[format](tmp_path)
    shard = max(p for p in tmp_path.rglob("*.*") if p.name != "index.json")
    shard.write_bytes(shard.read_bytes()[: 1100 if format == "webdataset" else -40])
    found = read(tmp_path)
    assert found.rejects
    assert all(shard.name in where for where, _ in found.rejects)
    assert found.samples.items() <= EXPECTED.items()


def test_a_missing_shard_is_named(tmp_path):
    WRITERS["webdataset"](tmp_path)
    (tmp_path / "00001.tar").unlink()
    found = read(f"{tmp_path}/{{00000..00002}}.tar")
    ((where, reason),) = found.rejects
    assert (where.endswith("00001.tar"), reason, len(found.samples)) == (True, "missing", 4)


def test_parquet_labels_become_captions_by_their_names(tmp_path):
    rows = [{"img": png(n), "label": name} for n, name in enumerate(["cat", "dog"])]
    found = read(write(tmp_path, {"a.parquet": parquet(rows)}))
    assert found.captions == ["a photo of a cat", "a photo of a dog"]


def test_long_captions_are_cut_and_counted(tmp_path):
    write(tmp_path, images() | {"c.json": json.dumps([ROWS[0] | {"caption": "word " * 99}])})
    found = read(tmp_path, max_caption_length=22)
    assert (found.captions, found.counts["captions_cut"]) == (["word word word word"], 1)


def test_duplicates_and_overlap_are_counted(tmp_path):
    write(tmp_path / "train", {"a/0.png": png(0), "a/copy.png": png(0), "b/1.png": png(1)})
    write(tmp_path / "test", {"a/2.png": png(2), "b/again.png": png(1)})
    counts = read(tmp_path / "train", eval_source=str(tmp_path / "test")).counts
    assert [counts[n] for n in ("duplicates", "overlap", "num_train", "num_eval")] == [1, 1, 3, 2]


@pytest.mark.parametrize("name", ["photos", "photos [2024] {a,b}", "cifar10"])
def test_a_deployed_run_finds_a_relative_source_where_it_was_deployed(tmp_path, monkeypatch, name):
    write(tmp_path / name, images() | {"c.jsonl": jsonl(ROWS)})
    monkeypatch.setenv(storage.START_VARIABLE, str(tmp_path))
    assert read(name).samples == EXPECTED


def test_a_new_layout_needs_only_a_line_in_the_table(tmp_path, monkeypatch):
    class CaptionsInNames:
        def matches(self, listing, config):
            return listing.count(".named.png") > 0

        def scan(self, listing, config):
            for file in listing.images():
                yield Record(file.name, file, (file.stem.removesuffix(".named"),))

    monkeypatch.setattr(registry, "FORMATS", {"in-names": CaptionsInNames(), **registry.FORMATS})
    write(tmp_path, {"a barn.named.png": png(0), "a lake.named.png": png(1)})
    assert read(tmp_path).captions == ["a barn", "a lake"]
    assert read(tmp_path, format="in-names").captions == ["a barn", "a lake"]
