"""`data.fit=bucket`, from the files to shards and the report."""

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw

from infra.errors import UserError
from infra.images import ImagePolicy, fit_image, kept_share, load_image
from tasks.data.check.report import data_report
from tasks.data.config import DataConfig
from tasks.data.ingest.sharding import shard_dataset
from tasks.data.shards import SPLITS, ShardSet, read_images, read_index
from tests.frames import LANDSCAPE, PORTRAIT, frame, write_frames
from tests.support import tessera_here


def shard(source, root, **settings):
    config = DataConfig(str(source), **{"image_size": 32, "fit": "bucket"} | settings)
    return ShardSet(shard_dataset(config, str(root))[0])


def by_origin(shards, *splits):
    return {
        origin: image
        for each in shards.shards(*splits or SPLITS)
        for origin, image in zip(
            read_index(each.index)["origin"].to_pylist(),
            read_images(each, range(each.num_samples)),
            strict=True,
        )
    }


def test_the_buckets_never_change():
    """Stored shards, and the models that learned from them, depend on these."""
    upright = {
        size: [shape for shape in ImagePolicy(size, fit="bucket").buckets if shape[0] < shape[1]]
        for size in (32, 256, 1024)
    }
    assert upright == {
        32: [(24, 40)],
        256: [(224, 288), (224, 320), (192, 352), (160, 416)],
        1024: [(896, 1216), (832, 1280), (768, 1344), (640, 1600)],
    }


@pytest.mark.parametrize("size", [128, 192, 256, 384, 512, 768, 1024])
def test_buckets_have_equal_area_and_crop_photographs_little(size):
    policy = ImagePolicy(size, fit="bucket")
    for height, width in policy.buckets:
        assert height * width == pytest.approx(size**2, rel=0.1)
        assert height % 16 == width % 16 == 0
        assert (width, height) in policy.buckets
        assert policy.for_image(width, height).shape == (height, width, 3)
    for sides in [(1, 1), (4, 3), (3, 4), (3, 2), (2, 3), (16, 9), (9, 16)]:
        assert kept_share(*sides, policy.for_image(*sides).shape) > 0.95


@pytest.mark.parametrize("size", [(900, 600), (500, 1000), (700, 640)])
def test_a_circle_stays_round(size):
    image = Image.new("RGB", size)
    ImageDraw.Draw(image).circle((size[0] / 2, size[1] / 2), 200, "white")
    rows, columns = np.nonzero(fit_image(image, ImagePolicy(128, fit="bucket"))[..., 0] > 127)
    assert abs(np.ptp(rows) - np.ptp(columns)) <= 1


@pytest.mark.parametrize(("codec", "ids"), [("raw", "resized"), ("jpeg", "original")])
def test_each_image_is_stored_in_its_own_shape(tmp_path, codec, ids):
    source = write_frames(tmp_path / "data")
    found = by_origin(shard(source, tmp_path / "storage", codec=codec, image_ids=ids))
    assert len(found) == 52
    shapes = [found[f"{number}.png"].shape[:2] for number in (0, 30, 50)]
    assert shapes == [(24, 40), (40, 24), (32, 32)]
    for name, image in found.items():
        wanted = load_image((source / name).read_bytes(), ImagePolicy(32, fit="bucket"))
        assert np.abs(image.astype(int) - wanted).mean() < (5 if codec == "jpeg" else 0.5)


def test_buckets_hold_out_the_images_that_cropping_does(tmp_path):
    source = write_frames(tmp_path / "data")
    cropped, bucketed = (
        by_origin(shard(source, tmp_path / "storage", fit=fit, eval_fraction=0.3), "eval")
        for fit in ("crop", "bucket")
    )
    assert cropped.keys() == bucketed.keys()


def test_a_night_decodes_only_what_is_new_and_merges_within_a_bucket(tmp_path):
    source = write_frames(tmp_path / "data")
    settings = {"shard_size": 40, "eval_fraction": 0.1}
    before = by_origin(shard(source, tmp_path / "storage", **settings))
    for night in range(1, 7):
        write_frames(source, [LANDSCAPE, PORTRAIT], first=100 * night)
        shards = shard(source, tmp_path / "storage", **settings)
        assert shards.manifest.metrics["decoded"] == 2
    assert any("merged" in each.tar.url for each in shards.shards("train"))
    after = by_origin(shards)
    assert all(np.array_equal(after[name], image) for name, image in before.items())
    assert (after["600.png"].shape, after["601.png"].shape) == ((24, 40, 3), (40, 24, 3))
    whole = shard(source, tmp_path / "anew", **settings)
    assert shards.pixels_digest == whole.pixels_digest
    assert shards.manifest.details["fitting"] == whole.manifest.details["fitting"]


def test_check_and_the_report_show_buckets_cropping_and_enlarging(tmp_path):
    # Two fit their bucket, one loses a sixth, and the last two are small.
    source = write_frames(tmp_path / "data", [LANDSCAPE, LANDSCAPE, (120, 60), (20, 20), (20, 12)])
    # A phone stores a portrait on its side.
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    frame(9, (1000, 600)).save(source / "phone.jpg", exif=exif)
    (source / "phone.txt").write_text("a tower")

    shards = shard(source, tmp_path / "storage")
    assert by_origin(shards)["phone.jpg"].shape == (40, 24, 3)
    options = ["--image-size", 32, "--set", "data.fit=bucket", "--sheet", tmp_path / "check.png"]
    printed = tessera_here("check", source, *options).stdout
    for report in (printed, data_report(shards.manifest)):
        words = " ".join(report.replace("|", " ").split())
        assert "Bucket 40 by 24 px: 4 Bucket 24 by 40 px: 1 Bucket 32 by 32 px: 1" in words
        assert "Cropped 2.8% of the average image Images enlarged 2" in words


def test_buckets_and_one_width_exclude_each_other(tmp_path):
    with pytest.raises(UserError, match="Set only one of them"):
        shard(write_frames(tmp_path / "data"), tmp_path / "storage", image_width=48)
