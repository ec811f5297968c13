"""Masks, deleted files and the like are left out and counted, and masks are paired."""

import numpy as np
import pytest

from tasks.data.config import DataConfig, SourceConfig
from tasks.data.ingest.sharding import shard_dataset
from tasks.data.shards import SPLITS, ShardSet, read_index
from tasks.data.sources.masks import paired_masks
from tests.data.formats.support import encode, pixels, png, tar_bytes
from tests.data.support import read, write, zipped

SHAPE = np.zeros((32, 32, 3), np.uint8)
SHAPE[8:24, 8:24] = 255
MASK = encode(SHAPE, "PNG")
CLASSES = {"barn/a.png": png(0), "lake/b.png": png(1)}
BOTH = {pixels(0).tobytes(), pixels(1).tobytes()}


def masks_of(source, **settings):
    found = paired_masks(DataConfig(str(source), trigger="sks", **settings))
    return {origin: mask.name for origin, mask in found.items()}


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("x/{}.png", "x/{}-masklabel.png"),
        ("{}.png", "{}_mask.png"),
        ("{}.png", "{}_Mask.jpg"),
        ("{}.png", "{}.png.mask.png"),
        ("{}.png", "masks/{}.png"),
        ("images/{}.png", "masks/{}.png"),
        ("images/{}.png", "masks/{}_mask.png"),
        ("train_images/{}.png", "train_masks/{}.png"),
        ("img/10_barn/{}.png", "mask/{}.png"),
        ("images/{}/1.png", "masks/{}/1.png"),
        ("{}/images/1.png", "{}/masks/1.png"),
        ("barn/{}.png", "barn_masks/{}.png"),
    ],
)
def test_masks_are_left_out_counted_and_paired(tmp_path, image, mask):
    pairs = {image.format(name): mask.format(name) for name in "ab"}
    write(tmp_path, dict(zip(pairs, [png(0), png(1)], strict=True)))
    write(tmp_path, dict.fromkeys(pairs.values(), MASK))
    found = read(tmp_path, trigger="sks")
    assert (found.samples.keys(), found.rejects) == (BOTH, [])
    assert found.passed_over == f"masks: 2 (such as {mask.format('a')})"
    assert masks_of(tmp_path) == pairs


@pytest.mark.parametrize(
    "files",
    [
        ["masks/1.png", "hats/1.png"],
        ["images/masks/1.png", "images/hats/1.png"],
        ["with_mask/1.png", "without_mask/1.png"],
        ["x/face_mask.png", "x/hat.png"],
        ["x/face_mask.jpg", "x/face.png"],
        ["control/1.png", "treated/1.png"],
        ["trash/a.png", "recycled/b.png"],
    ],
)
def test_photographs_with_such_names_are_trained_on(tmp_path, files):
    found = read(write(tmp_path, dict(zip(files, [png(0), png(1)], strict=True))))
    assert (found.samples.keys(), found.passed_over, masks_of(tmp_path)) == (BOTH, "", {})


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("#recycle/barn/old.png", "deleted"),
        ("barn/@Recycle/old.png", "deleted"),
        ("$RECYCLE.BIN/S-1-5/$R1.png", "deleted"),
        (".Trash-1000/files/old.png", "deleted"),
        ("#recycle/captions.csv", "deleted"),
        ("barn/gone-masklabel.png", "masks"),
        ("barn/a_depth.png", "control"),
        ("barn/a_thumb.jpg", "thumbnails"),
        ("thumbnails/a.png", "thumbnails"),
    ],
)
@pytest.mark.parametrize("as_zip", [False, True])
def test_other_extras_are_left_out_and_counted(tmp_path, name, kind, as_zip):
    files = CLASSES | {name: png(2)}
    write(tmp_path, {"all.zip": zipped(files)} if as_zip else files)
    found = read(tmp_path / "all.zip" if as_zip else tmp_path)
    assert (found.samples.keys(), found.rejects) == (BOTH, [])
    assert found.passed_over.startswith(kind)
    assert found.passed_over.endswith(f"1 ({name})")


def test_a_recycle_bin_is_left_out_of_a_tar(tmp_path):
    files = {"a.png": png(0), "a.txt": "a barn", "#recycle/b.png": png(1), "#recycle/b.txt": "old"}
    assert read(write(tmp_path, {"0.tar": tar_bytes(files.items())})).captions == ["a barn"]


def test_what_the_user_names_is_trained_on(tmp_path):
    write(tmp_path, {"#recycle/barn/a.png": png(0), "images/b.png": png(1), "masks/b.png": MASK})
    assert read(tmp_path / "#recycle").captions == ["a photo of a barn"]
    assert read([tmp_path / "images", tmp_path / "masks"], trigger="sks").counts["kept"] == 2
    write(tmp_path, {"c.csv": "image,caption\nmasks/b.png,a square"})
    assert read(tmp_path).captions == ["a square"]


def test_masks_are_found_from_a_table_or_a_glob(tmp_path):
    files = {"x/a.jpg": png(0), "x/a-masklabel.png": MASK, "x/b.jpg": png(1), "cut/7.png": MASK}
    write(tmp_path, files | {"c.csv": "image,caption,mask_path\nx/a.jpg,a,\nx/b.jpg,b,cut/7.png"})
    assert masks_of(tmp_path / "c.csv") == {"x/a.jpg": "x/a-masklabel.png", "x/b.jpg": "cut/7.png"}
    assert masks_of(tmp_path / "x/*.jpg") == {"a.jpg": "a-masklabel.png"}


@pytest.mark.parametrize("are_named", [False, True])
def test_masks_go_by_the_origins_that_shards_hold(tmp_path, are_named):
    write(tmp_path, {"one/a.png": png(0), "one/masks/a.png": MASK})
    write(tmp_path, {"two.zip": zipped({"b.png": png(1), "b_mask.png": MASK})})
    paths = [str(tmp_path / "one"), str(tmp_path / "two.zip")]
    source = tuple(paths)
    if are_named:
        source = (SourceConfig(paths[0], "x"), SourceConfig(paths[1], "y"))
    config = DataConfig(source, image_size=8, trigger="sks")
    shards = ShardSet(shard_dataset(config, str(tmp_path / "storage"))[0]).shards(*SPLITS)
    origins = {row["origin"] for shard in shards for row in read_index(shard.index).to_pylist()}
    masks = {origin: mask.read() for origin, mask in paired_masks(config).items()}
    assert (len(origins), masks) == (2, dict.fromkeys(origins, MASK))
