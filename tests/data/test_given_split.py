"""A source's own split is honoured."""

import json

import pytest

from infra.runtime.mapping import map_here
from tasks.data.config import DataConfig, SourceConfig
from tasks.data.ingest import scans
from tasks.data.ingest.sharding import shard_dataset
from tasks.data.shards import ShardSet, read_index
from tests.data.formats.support import png, tar_bytes
from tests.data.support import jsonl, parquet, read, write
from tests.support import tessera_json_here

TRAIN = range(12)
TEST = range(12, 16)
FLAT = {f"{n}.png": png(n) for n in (*TRAIN, *TEST)}


def sides(source, root, **settings):
    """Return the captions that are trained on, and those that are held out."""
    source = source if isinstance(source, tuple) else str(source)
    config = DataConfig(source, **{"image_size": 8, "eval_images": 1000} | settings)
    shards = ShardSet(shard_dataset(config, str(root), mapper=map_here)[0])
    return [
        {
            caption
            for shard in shards.shards(split)
            for captions in read_index(shard.index)["captions"].to_pylist()
            for caption in captions
        }
        for split in ("train", "eval")
    ]


def captions(numbers):
    return {f"image {n}" for n in numbers}


def sidecars(folder, numbers):
    images = {f"{folder}{n}.png": png(n) for n in numbers}
    return images | {f"{folder}{n}.txt": f"image {n}" for n in numbers}


def rows(numbers, folder="", **more):
    return [{"file_name": f"{folder}{n}.png", "text": f"image {n}", **more} for n in numbers]


def embedded(numbers):
    return parquet([{"image": png(n), "text": f"image {n}"} for n in numbers])


def coco(numbers):
    images = [{"id": n, "file_name": f"{n}.png"} for n in numbers]
    texts = [{"image_id": n, "caption": f"image {n}"} for n in numbers]
    return json.dumps({"images": images, "annotations": texts})


FOLDERS = sidecars("train/", TRAIN) | sidecars("test/", TEST)
IMAGES = {name: data for name, data in FOLDERS.items() if name.endswith("png")}
LAYOUTS = {
    "folders": FOLDERS,
    "three": sidecars("Train/", TRAIN) | sidecars("valid/", TEST[:2]) | sidecars("test/", TEST[2:]),
    "wrapped": sidecars("train/seg_train/", TRAIN) | sidecars("train/seg_test/", TEST),
    "one table": IMAGES | {"c.jsonl": jsonl(rows(TRAIN, "train/") + rows(TEST, "test/"))},
    "a table in each": IMAGES
    | {"train/metadata.jsonl": jsonl(rows(TRAIN)), "test/metadata.jsonl": jsonl(rows(TEST))},
    "two tables": FLAT | {"train.jsonl": jsonl(rows(TRAIN)), "dev.jsonl": jsonl(rows(TEST))},
    "a column": FLAT | {"c.jsonl": jsonl(rows(TRAIN, split="train") + rows(TEST, split="val"))},
    "coco": FLAT | {"captions_train2017.json": coco(TRAIN), "captions_val2017.json": coco(TEST)},
    "parquet": {"data/train-00000-of-00001-ab12.parquet": embedded(TRAIN)}
    | {"data/test-00000-of-00001-cd34.parquet": embedded(TEST)},
    "tars": {"train/0.tar": tar_bytes(sidecars("", TRAIN).items())}
    | {"val/0.tar": tar_bytes(sidecars("", TEST).items())},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_held_out_images_are_the_sources_own(tmp_path, name):
    source = write(tmp_path / "data", LAYOUTS[name])
    assert sides(source, tmp_path) == [captions(TRAIN), captions(TEST)]
    trained_on, held_out = sides(source, tmp_path, pool_splits=True)
    assert trained_on & captions(TEST)
    assert trained_on | held_out == captions([*TRAIN, *TEST])


@pytest.mark.parametrize("name", ["folders", "parquet"])
def test_an_eval_source_takes_their_place_and_they_are_still_not_trained_on(tmp_path, name):
    source = write(tmp_path / "data", LAYOUTS[name])
    other = str(write(tmp_path / "other", sidecars("", [20])))
    assert sides(source, tmp_path, eval_source=other) == [captions(TRAIN), captions([20])]


@pytest.mark.parametrize("form", ["{side}/{label}/{n}.png", "{label}/{side}/{n}.png"])
def test_class_folders_in_a_split(tmp_path, form):
    places = [("train", "car"), ("train", "boat"), ("test", "car"), ("test", "ship")]
    files = {form.format(side=s, label=c, n=n): png(n) for n, (s, c) in enumerate(places)}
    source = write(tmp_path / "data", files)
    found = sides(source, tmp_path, caption_template="{label} {name}")
    assert found == [{"car 0", "boat 1"}, {"car 2", "ship 3"}]
    assert read(source, trigger="sks").counts["num_eval"] == 2


@pytest.mark.parametrize(
    "names", [["car", "train"], ["car", "test", "train"], ["test tube", "train station"]]
)
def test_train_among_classes_is_a_class(tmp_path, names):
    found = read(write(tmp_path, {f"{name}/a.png": png(n) for n, name in enumerate(names)}))
    assert (found.captions, found.notes) == ([f"a photo of a {name}" for name in names], "")


def test_train_is_a_class_inside_a_split(tmp_path):
    paths = ["train/train", "train/car", "test/train", "test/car"]
    source = write(tmp_path / "data", {f"{path}/{n}.png": png(n) for n, path in enumerate(paths)})
    found = sides(source, tmp_path, caption_template="{label} {name}")
    assert found == [{"train 0", "car 1"}, {"train 2", "car 3"}]


def test_images_that_no_row_names_keep_their_side(tmp_path):
    source = write(tmp_path / "data", IMAGES | {"c.jsonl": jsonl(rows(TRAIN, "train/"))})
    trained_on, held_out = sides(source, tmp_path, trigger="sks")
    assert (len(trained_on), "sks" in trained_on, held_out) == (len(TRAIN), False, {"sks"})


def test_test_images_without_a_class_are_left_out(tmp_path):
    files = {"train/car/a.png": png(0), "train/boat/a.png": png(1), "test/a.png": png(2)}
    found = read(write(tmp_path, files))
    assert found.captions == ["a photo of a boat", "a photo of a car"]
    assert found.passed_over.endswith("no class: 1 (test/a.png)")


def test_a_source_without_a_split_keeps_its_drawn_one(tmp_path):
    split = SourceConfig(str(write(tmp_path / "split", FOLDERS)))
    plain = SourceConfig(str(write(tmp_path / "plain", sidecars("", range(20, 40)))))
    _, held_out = sides((split, plain), tmp_path, eval_fraction=0.5)
    assert captions(TEST) < held_out < captions([*TEST, *range(20, 40)])


def test_an_image_that_is_moved_changes_sides_in_an_incremental_run(tmp_path, monkeypatch):
    monkeypatch.setattr(scans, "_LARGE", 1)
    source = write(tmp_path / "data", LAYOUTS["a column"])
    sides(source, tmp_path)
    write(
        source, {"c.jsonl": jsonl(rows(TRAIN[1:], split="train") + rows([0, *TEST], split="val"))}
    )
    monkeypatch.setattr(scans.FullScan, "make_samples", None)
    assert sides(source, tmp_path) == [captions(TRAIN[1:]), captions([0, *TEST])]


@pytest.mark.parametrize("format", ["folder", "webdataset", "mds"])
def test_an_export_keeps_the_split(tmp_path, format):
    source = write(tmp_path / "data", FOLDERS)
    tessera_json_here("export", source, tmp_path / "out", "--format", format, "--image-size", 8)
    assert sides(tmp_path / "out", tmp_path) == [captions(TRAIN), captions(TEST)]
