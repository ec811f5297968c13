"""Images that are not square, from their files to shards, the report and an export."""

import io

import numpy as np
import pytest
from PIL import Image

from infra.images import ImagePolicy, load_image
from tasks.data.config import DataConfig
from tasks.data.ingest.sharding import shard_dataset
from tasks.data.shards import SPLITS, ShardSet, codecs, iter_records, read_images
from tests.data.support import jsonl, write
from tests.data.test_copies import COUNT, KINDS, Album, encoded, on_both_sides, photograph
from tests.data.test_sharding import shard
from tests.data.test_storing import by_caption, psnr, saved
from tests.support import tessera_json_here

WIDE = {"image_size": 32, "image_width": 64}
TALL = {"image_size": 48, "image_width": 32}


def write_images(folder, files):
    """Caption every image in the folder with its name."""
    write(folder, files)
    names = sorted(path.name for path in folder.iterdir() if path.suffix != ".jsonl")
    rows = [{"image_path": name, "caption": f"in {name}"} for name in names]
    return write(folder, {"captions.jsonl": jsonl(rows)})


def photographs(numbers):
    return {f"{number}.png": saved(photograph(number), "PNG") for number in numbers}


@pytest.mark.parametrize("codec", ["raw", "lossless", "jpeg"])
@pytest.mark.parametrize("settings", [WIDE, TALL | {"fit": "pad", "channels": 1}])
@pytest.mark.parametrize("ids", ["original", "resized"])
def test_each_codec_gives_oblong_images_back(tmp_path, codec, settings, ids):
    files = photographs(range(8))
    source = write_images(tmp_path / "data", files)
    shards, _ = shard(source, tmp_path / "storage", codec=codec, image_ids=ids, **settings)

    policy = DataConfig(**settings).policy
    found = by_caption(shards)
    assert found.keys() == files.keys()
    for name, image in found.items():
        assert image.shape == (settings["image_size"], settings["image_width"], policy.channels)
        error = np.abs(image.astype(int) - load_image(files[name], policy)).mean()
        assert error < (5 if codec == "jpeg" else 0.5)

    first = shards.shards("train")[0]
    assert first.shape == policy.shape
    in_order = np.concatenate(list(iter_records(first.tar, first.policy, 3)))
    assert np.array_equal(in_order, read_images(first, range(first.num_samples)))


def test_an_oblong_jpeg_of_the_models_size_is_not_compressed_again(tmp_path):
    files = {f"{number}.jpg": saved(photograph(number), quality=60) for number in range(8)}
    source = write_images(tmp_path / "data", files)
    shards, _ = shard(source, tmp_path / "storage", codec="jpeg", image_size=90, image_width=120)
    for name, image in by_caption(shards).items():
        assert np.array_equal(image, Image.open(io.BytesIO(files[name])))


@pytest.mark.parametrize("codec", ["raw", "lossless", "jpeg"])
def test_a_wide_image_is_not_read_as_a_tall_one(codec):
    _, stored = codecs.encode(np.zeros((4, 8, 3), np.uint8), codec)
    with pytest.raises((ValueError, OSError)):
        codecs.decode(stored, (8, 4, 3))


def test_merged_tars_keep_their_oblong_images(tmp_path):
    for night in range(6):
        source = write_images(tmp_path / "data", photographs(range(3 * night, 3 * night + 3)))
        shards, _ = shard(source, tmp_path / "storage", shard_size=64, codec="jpeg", **WIDE)
    assert any("merged" in each.tar.url for each in shards.shards("train"))
    found = by_caption(shards)
    for name, data in photographs(range(18)).items():
        assert psnr(found[name], load_image(data, shards.policy)) > 30


@pytest.mark.parametrize("settings", [WIDE, TALL, WIDE | {"fit": "pad"}])
@pytest.mark.parametrize("size", [(120, 90), (100, 100)])
def test_copies_of_oblong_images_lie_on_one_side(tmp_path, settings, size):
    album = Album(tmp_path)
    for kinds in (["original.jpg", *KINDS[:2]], KINDS[2:]):
        for number in range(COUNT):
            image = photograph(number).resize(size)
            files = {f"photograph/{number}-{kind}": encoded(image, kind) for kind in kinds}
            write(album.source, files)
        assert not on_both_sides(album.shard(**settings))
        for thumbnails in album.root.rglob("*.npz"):  # The next night makes them from the tars.
            thumbnails.unlink()


def test_a_width_is_in_the_keys_only_if_it_differs_from_the_height(tmp_path):
    source = write_images(tmp_path / "data", photographs(range(8)))
    square, same, wide = (
        shard(source, tmp_path / "storage", image_size=32, image_width=width)[0]
        for width in (None, 32, 64)
    )
    assert "width" not in square.manifest.settings["policy"]
    assert square.manifest.key == same.manifest.key != wide.manifest.key
    assert square.pixels_digest != wide.pixels_digest
    assert ImagePolicy(32, width=32) == ImagePolicy(32)


def test_curation_looks_at_the_same_views_whatever_the_shape(tmp_path):
    source = str(write_images(tmp_path / "data", photographs(range(8))))
    root = str(tmp_path / "storage")
    views, _ = shard_dataset(DataConfig(source), root, views=True)
    again, ran = shard_dataset(DataConfig(source, **WIDE), root, views=True)
    assert (again.key, ran) == (views.key, False)
    assert sum(each.num_samples for split in SPLITS for each in ShardSet(again).shards(split)) == 8


def test_a_shard_holds_fewer_images_when_they_are_wider():
    square = DataConfig(image_size=512)
    assert DataConfig(image_size=512, image_width=1024).images_per_shard == (
        square.images_per_shard // 2
    )


def test_check_counts_what_cropping_to_the_models_shape_costs(tmp_path):
    sizes = {"wide": (120, 60), "wider": (150, 60), "square": (60, 60)}
    files = {
        f"{name}.png": saved(photograph(0).resize(size), "PNG") for name, size in sizes.items()
    }
    options = ["--image-size", 16, "--set", "data.image_width=32"]
    result = tessera_json_here("check", write_images(tmp_path, files), *options)
    assert any("lose half or more to cropping: 1." in note for note in result["notes"])
    assert Image.open(result["sheet"]).width > 3 * 96


def test_an_export_is_resized_if_only_its_width_is_given(tmp_path):
    source = write_images(tmp_path / "data", photographs(range(3)))
    options = ["--format", "webdataset", "--set", "data.image_width=128"]
    tessera_json_here("export", source, tmp_path / "out", *options)
    spreads = tessera_json_here("check", tmp_path / "out")["spreads"]
    assert (spreads["width"], spreads["height"]) == ([128] * 3, [256] * 3)
