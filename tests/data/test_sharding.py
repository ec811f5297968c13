"""The shard stage, and what it costs when data change."""

import os
import random

import pytest
import webdataset

from infra import storage
from infra.errors import UserError
from infra.runtime.mapping import map_here
from tasks.data.check.report import data_report
from tasks.data.config import DataConfig
from tasks.data.ingest import reading
from tasks.data.ingest.sharding import shard_dataset
from tasks.data.shards import SPLITS, ShardSet, read_images, read_index
from tasks.data.sources import fields
from tests.data.formats.support import pixels, png
from tests.data.support import EXPECTED, WRITERS, jsonl, write

COUNT = 60


class Dataset:
    def __init__(self, folder):
        self.folder = folder / "data"
        self.root = str(folder / "storage")
        self.rows = [
            {"image_path": f"{n}.png", "caption": f"c{n}", "set": n // 6} for n in range(COUNT)
        ]
        write(self.folder, {f"{n}.png": png(n) for n in range(COUNT)})
        self.save()

    def save(self):
        write(self.folder, {"captions.jsonl": jsonl(self.rows)})

    def shard(self, mapper=map_here, **settings):
        return shard(self.folder, self.root, mapper, **settings)


def shard(source, root, mapper=map_here, **settings):
    config = DataConfig(
        str(source), **{"image_size": 8, "shard_size": 8, "eval_fraction": 0.2} | settings
    )
    manifest, ran = shard_dataset(config, str(root), mapper=mapper)
    return ShardSet(manifest), ran


def contents(shards, splits=SPLITS):
    found = {}
    for each in shards.shards(*splits):
        images = read_images(each, range(each.num_samples))
        captions = read_index(each.index)["captions"].to_pylist()
        found |= {image.tobytes(): texts for image, texts in zip(images, captions, strict=True)}
    return found


def digests(shards):
    return shards.pixels_digest, shards.captions_digest


@pytest.fixture
def data(tmp_path):
    return Dataset(tmp_path)


def test_every_format_has_the_same_digests(tmp_path, gpt2_folder):
    found = set()
    for name, writer in WRITERS.items():
        writer(tmp_path / name)
        shards, _ = shard(tmp_path / name, tmp_path / "storage")
        assert contents(shards) == EXPECTED
        found.add(digests(shards))
    assert len(found) == 1


def test_shards_in_a_bucket(data, bucket):
    shards, ran = shard(data.folder, f"{bucket}/root", shard_size=64)
    assert (ran, contents(shards)) == (True, contents(data.shard()[0]))
    assert not shard(data.folder, f"{bucket}/root", shard_size=64)[1]


def test_the_tars_are_webdatasets(data):
    tar = data.shard()[0].shards("train")[0]
    with open(tar.tar.url, "rb") as stream:  # noqa: PTH123
        files = webdataset.tariterators.tar_file_expander([{"url": "", "stream": stream}])
        keys = [sample["__key__"] for sample in webdataset.tariterators.group_by_keys(files)]
    assert keys == read_index(tar.index)["id"].to_pylist()


def test_unchanged_or_reordered_data_cost_nothing(data):
    first, _ = data.shard()
    assert data.shard(mapper=None)[1] is False
    random.Random(0).shuffle(data.rows)
    data.save()
    again, ran = data.shard(mapper=None)
    assert (ran, again.manifest.uri) == (False, first.manifest.uri)


def test_only_what_changed_is_decoded(data, tmp_path):
    before, _ = data.shard()
    del data.rows[7]
    data.rows[0]["caption"] = "edited"
    data.rows.insert(30, {"image_path": "new.png", "caption": "inserted"})
    write(data.folder, {"new.png": png(100), "3.png": png(101)})
    os.utime(data.folder / "4.png", (1, 1))  # Touched, but the same.
    data.save()
    after, _ = data.shard()
    found = contents(after)
    assert after.manifest.metrics["decoded"] == 2
    assert [found.get(pixels(n).tobytes()) for n in (0, 3, 7, 100, 101)] == [
        *(["edited"], None, None, ["inserted"], ["c3"])
    ]
    fresh, _ = shard(data.folder, tmp_path / "fresh")
    assert (digests(after), found) == (digests(fresh), contents(fresh))
    assert contents(before, ["eval"]).keys() & found.keys() <= contents(after, ["eval"]).keys()


def test_a_caption_edit_keeps_the_pixels_digest(data):
    before = digests(data.shard()[0])
    data.rows[5]["caption"] += "!"
    data.save()
    after = digests(data.shard(mapper=None)[0])
    assert (after[0] == before[0], after[1] == before[1]) == (True, False)


def test_a_stopped_run_keeps_its_finished_parts(data):
    def stopping(make_worker, units):
        for done, result in enumerate(map_here(make_worker, units), 1):
            yield result
            if done == 3:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        data.shard(stopping)
    shards, _ = data.shard()
    assert (shards.manifest.metrics["decoded"], len(contents(shards))) == (COUNT - 3 * 8, COUNT)


def test_a_lost_tar_is_made_again(data):
    shards, _ = data.shard()
    expected = contents(shards)
    storage.remove(shards.shards("train")[1].tar.url)
    assert contents(data.shard()[0]) == expected


def test_a_group_is_held_out_whole(data):
    held_out = contents(data.shard(group_column="set", eval_fraction=0.4)[0], ["eval"])
    numbers = {int(caption[1:]) for (caption,) in held_out.values()}
    assert numbers == {n for n in range(COUNT) if n // 6 * 6 in numbers} != set()


def test_max_samples_draws_from_across_the_source(data):
    shards, _ = data.shard(max_samples=20)
    numbers = sorted(int(caption[1:]) for (caption,) in contents(shards).values())
    assert (len(numbers), shards.manifest.metrics["decoded"]) == (20, 20)
    assert {number // 20 for number in numbers} == {0, 1, 2}


def test_too_many_rejects_fail_the_stage_and_show_the_fields(data):
    data.rows[:10] = [{"image_path": f"{n}.png", "blurb": "x"} for n in range(10)]
    data.save()
    with pytest.raises(UserError, match=r"(?s)10 of 60 rows.*the fields are image_path, blurb"):
        data.shard()
    shards, _ = data.shard(max_reject_rate=0.2)
    rejects = read_index(shards.manifest.files["rejects"])
    assert rejects["where"].to_pylist() == [f"captions.jsonl:{n}" for n in range(1, 11)]


def test_newer_readers_keep_what_was_read_rightly(data, tmp_path, monkeypatch):
    WRITERS["webdataset"](tmp_path / "tars")
    sources = data.folder, tmp_path / "tars"
    before = [shard(source, data.root)[0].manifest.uri for source in sources]
    monkeypatch.setattr(reading, "_READERS", reading._READERS + 1)
    for mapper in (map_here, None):  # The files are looked at once more, and then no longer.
        after = [shard(source, data.root, mapper) for source in sources]
        assert [(shards.manifest.uri, ran) for shards, ran in after] == [(u, False) for u in before]
    assert "captions.jsonl" in data_report(after[0][0].manifest)


@pytest.mark.parametrize("format", ["sidecars", "webdataset"])
def test_newer_readers_mend_what_was_misread(tmp_path, monkeypatch, format):
    WRITERS[format](tmp_path / "data")
    with monkeypatch.context() as earlier:
        earlier.setattr(reading, "_READERS", 1)
        earlier.setattr(fields, "caption_lines", lambda *_: (["misread"], 1))
        before, _ = shard(tmp_path / "data", tmp_path / "storage")
    after, ran = shard(tmp_path / "data", tmp_path / "storage")
    assert contents(before) != contents(after) == EXPECTED
    assert (ran, after.manifest.metrics["decoded"]) == (True, 0)


def test_names_stay_text_in_the_report(data):
    data.rows[0]["image_path"] = "<img src=x>[a](b)|.png"
    data.save()
    report = data_report(data.shard()[0].manifest)
    assert "&#60;img src=x&#62;&#91;a&#93;(b)&#124;" in report
