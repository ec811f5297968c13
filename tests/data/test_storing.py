"""An image's id, the quick resize, and the codecs of shards."""

import dataclasses
import io

import numpy as np
import pytest
import skimage.data
from PIL import Image

from infra.images import ImagePolicy, bicubic, load_image
from infra.storage.manifest import DamagedError
from tasks.data.config import DataConfig
from tasks.data.ingest.decoding import decode
from tasks.data.shards import SPLITS, iter_records, read_images, read_index
from tasks.data.shards.resizing import quick_bicubic
from tests.data.support import jsonl, write
from tests.data.test_sharding import Dataset, digests, shard

PHOTO = Image.fromarray(skimage.data.astronaut())


def saved(image, format="JPEG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def photos(folder, side, **options):
    crops = [PHOTO.crop((9 * n, 5 * n, 9 * n + 300, 5 * n + 300)) for n in range(12)]
    files = {
        f"{n}.jpg": saved(each.resize((side, side)), **options) for n, each in enumerate(crops)
    }
    rows = [{"image_path": name, "caption": f"in {name}"} for name in files]
    write(folder, files | {"captions.jsonl": jsonl(rows)})
    return files


def by_caption(shards):
    return {
        captions[0].removeprefix("in "): image
        for each in shards.shards(*SPLITS)
        for captions, image in zip(
            read_index(each.index)["captions"].to_pylist(),
            read_images(each, range(each.num_samples)),
            strict=True,
        )
    }


def psnr(first, second):
    return 10 * np.log10(255**2 / np.square(first.astype(float) - second).mean())


def id_of(data, **settings):
    return decode(data, DataConfig(image_ids="original", **settings), "pixels").id


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("size", [(side, side) for side in (8, 90, 256, 400, 511, 600)])
def test_the_quick_resize_is_pillows_to_a_fraction_of_a_level(mode, size):
    ours, plain = (np.asarray(f(PHOTO.convert(mode), *size), int) for f in (quick_bicubic, bicubic))
    assert np.abs(ours - plain).mean() < 0.4


def test_a_jpeg_decoded_at_a_reduced_scale_looks_the_same():
    data = saved(PHOTO, quality=90)
    quick = decode(data, DataConfig(image_size=100, image_ids="original"), "pixels")
    assert quick.whole.size == (128, 128)
    assert psnr(quick.pixels, load_image(data, ImagePolicy(100))) > 32


def test_an_id_depends_on_the_image_and_not_on_its_size_or_its_tags():
    tags = Image.Exif()
    tags[0x010E] = "a description"
    turned = Image.Exif()
    turned[0x0112] = 6
    plain = id_of(saved(PHOTO))
    assert plain == id_of(saved(PHOTO, exif=tags, comment="mine"), image_size=32, fit="pad")
    assert len({plain, id_of(saved(PHOTO, exif=turned)), id_of(saved(PHOTO, quality=50))}) == 3
    assert id_of(saved(PHOTO, "PNG")) == id_of(saved(PHOTO, "BMP"), image_size=32)


def test_ids_never_change():
    grey = Image.frombytes("L", (3, 2), bytes(range(6)))
    assert id_of(saved(grey, "PNG")) == "db1ce4ef91f2605772139049"
    small = bytes.fromhex(
        "ffd8ffe000104a46494600010100000100010000ffdb004300080606070605080707070909080a0c140d0c0b"
        "0b0c1912130f141d1a1f1e1d1a1c1c20242e2720222c231c1c2837292c30313434341f27393d38323c2e3334"
        "32ffc0000b080001000101011100ffc40014000100000000000000000000000000000007ffc4001410010000"
        "0000000000000000000000000000ffda0008010100003f00087fffd9"
    )
    assert id_of(small) == "eb2f666d0f0f83fec2f431f9"


def test_storage_keeps_the_kind_of_id_that_it_began_with(tmp_path):
    data = Dataset(tmp_path)
    old, new = (
        digests(shard(data.folder, tmp_path / ids, image_ids=ids)[0]) for ids in ("resized", "auto")
    )
    moved = data.folder.rename(tmp_path / "moved")
    assert digests(shard(moved, tmp_path / "resized")[0]) == old != new
    assert digests(shard(moved, tmp_path / "auto")[0]) == new


def test_the_split_is_the_same_at_every_size(tmp_path):
    data = Dataset(tmp_path)

    def held_out(size):
        shards = data.shard(image_size=size)[0].shards("eval")
        return {each for shard in shards for each in read_index(shard.index)["origin"].to_pylist()}

    assert held_out(8) == held_out(4)
    assert digests(data.shard()[0])[0] != digests(data.shard(image_size=4)[0])[0]


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("ids", ["original", "resized"])
def test_each_codec_gives_the_images_back(tmp_path, channels, ids):
    photos(tmp_path / "data", 200, quality=95)
    options = {"image_size": 128, "channels": channels, "image_ids": ids}
    raw, lossless, jpeg = made = [
        shard(tmp_path / "data", tmp_path / "root", codec=codec, **options)[0]
        for codec in ("raw", "lossless", "jpeg")
    ]
    exact, same, near = map(by_caption, made)
    assert all(np.array_equal(same[name], each) for name, each in exact.items())
    assert all(33 < psnr(near[name], each) < 60 for name, each in exact.items())
    sizes = [sum(each.tar.size for each in shards.shards("train")) for shards in made]
    assert sizes == sorted(sizes, reverse=True)
    assert raw.pixels_digest != jpeg.pixels_digest and lossless.manifest.format == 2
    first = jpeg.shards("train")[0]
    in_order = np.concatenate(list(iter_records(first.tar, jpeg.policy, 3)))
    assert np.array_equal(in_order, read_images(first, range(first.num_samples)))
    with pytest.raises(DamagedError, match="has no 64x64 image"):
        read_images(dataclasses.replace(first, policy=ImagePolicy(64)), [0])


def test_a_jpeg_of_the_models_size_is_not_compressed_again(tmp_path):
    files = photos(tmp_path / "data", 256, quality=75)
    shards, _ = shard(tmp_path / "data", tmp_path / "root", codec="jpeg", image_size=256)
    for name, image in by_caption(shards).items():
        assert np.array_equal(image, Image.open(io.BytesIO(files[name])))
    stored = sum(each.size for each in set(shards.manifest.files.values()) if ".tar" in each.url)
    assert stored < 1.2 * sum(map(len, files.values()))


def test_an_image_in_a_bucket_costs_one_request(tmp_path, s3, monkeypatch):
    import s3fs

    files = photos(f"{s3}/data", 16)
    calls = []
    call = s3fs.S3FileSystem._call_s3

    async def recording(self, method, *arguments, **options):
        if options.get("Key", "").endswith(".jpg"):
            calls.append(method)
        return await call(self, method, *arguments, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", recording)
    shard(f"{s3}/data", tmp_path)
    assert calls == ["get_object"] * len(files)
