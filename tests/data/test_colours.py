"""Colour profiles and HEIC, and what they do to stored shards."""

import io
import struct

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

from infra import images
from infra.images import ImagePolicy, load_image
from tasks.data.ingest import reading
from tasks.data.shards import SPLITS, read_index
from tests.data.formats.support import encode, pixels, png
from tests.data.support import write
from tests.data.test_sharding import contents, digests, shard

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
GREEN, GREEN_IN_P3 = (40, 190, 60), (93, 187, 79)  # By the matrix between the two spaces.
POLICY = ImagePolicy(8)


def display_p3():
    """sRGB's profile with the primaries of Display P3, whose curve is the same."""
    profile = bytearray(SRGB)
    primaries = {
        b"rXYZ": (0.5151, 0.2412, -0.0011),
        b"gXYZ": (0.2920, 0.6922, 0.0419),
        b"bXYZ": (0.1571, 0.0666, 0.7841),
    }
    for tag, xyz in primaries.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(each * 65536) for each in xyz))
    return bytes(profile)


def grey_press():
    """A CMYK profile on which pure cyan prints a middle grey, and other inks black."""
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + (np.eye(3) * 65536).astype(">i4").tobytes()
    corners = b"".join(bytes([{0: 255, 8: 128}.get(n, 0), 128, 128]) for n in range(16))
    table += bytes(range(256)) * 4 + corners + bytes(range(256)) * 3
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 2 << 24, b"prtrCMYKLab ", b"acsp")
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


def saved(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def colour(data):
    return load_image(data, POLICY)[4, 4].tolist()


@pytest.mark.parametrize(
    ("mode", "format"), [("RGB", "PNG"), ("RGBA", "PNG"), ("P", "PNG"), ("RGB", "TIFF")]
)
def test_display_p3_becomes_srgb(mode, format):
    image = Image.new("RGB", (8, 8), GREEN_IN_P3).convert(mode, palette=Image.Palette.ADAPTIVE)
    assert colour(saved(image, format, icc_profile=display_p3())) == pytest.approx(GREEN, abs=3)


def test_cmyk_follows_its_profile_and_the_background_follows_none():
    ink = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    assert colour(saved(ink, "JPEG", icc_profile=grey_press())) == pytest.approx([119] * 3, abs=3)
    clear = saved(Image.new("RGBA", (8, 8)), "PNG", icc_profile=display_p3())
    assert tuple(load_image(clear, ImagePolicy(8, background=GREEN))[0, 0]) == GREEN


@pytest.mark.parametrize("profile", [SRGB, b"damaged", grey_press()], ids=["srgb", "bad", "cmyk"])
def test_srgb_and_unusable_profiles_change_no_pixel(profile):
    assert (load_image(encode(pixels(0), icc_profile=profile), POLICY) == pixels(0)).all()


def ids(shards):
    indexes = {split: [read_index(each.index) for each in shards.shards(split)] for split in SPLITS}
    return {
        (split, i) for split in SPLITS for each in indexes[split] for i in each["id"].to_pylist()
    }


def test_converted_images_keep_their_ids_and_their_split(tmp_path, monkeypatch):
    files = {f"p3/{n}.png": encode(pixels(n), icc_profile=display_p3()) for n in range(20)}
    data = write(tmp_path / "data", files | {f"plain/{n}.png": png(n) for n in range(19, 30)})
    with monkeypatch.context() as earlier:
        earlier.setattr(reading, "_READERS", 1)
        earlier.setattr(images, "_srgb_transform", lambda image: None)
        before, _ = shard(data, tmp_path / "storage")
    after, ran = shard(data, tmp_path / "storage")
    assert (ran, after.manifest.metrics["decoded"], ids(after)) == (True, 20, ids(before))
    converted = {load_image(each, POLICY).tobytes() for each in files.values()}
    assert contents(after).keys() == converted | {pixels(n).tobytes() for n in range(19, 30)}
    assert after.pixels_digest != before.pixels_digest  # So the VAE is trained again.
    assert digests(after) == digests(shard(data, tmp_path / "fresh")[0])


def test_heic_is_read_once_its_extra_is_installed(tmp_path, monkeypatch):
    file = io.BytesIO()
    photo = pillow_heif.from_pillow(Image.new("RGB", (64, 64), GREEN_IN_P3))
    photo.save(file, quality=-1, icc_profile=display_p3())
    data = write(
        tmp_path / "data", {"a/0.png": png(0), "a/1.png": png(1), "b/2.HEIC": file.getvalue()}
    )
    with monkeypatch.context() as without:
        without.setattr(images, "reads_heic", lambda: False)
        without.setattr(images, "_FORMATS", ("PNG",))
        before, _ = shard(data, tmp_path / "storage", max_reject_rate=0.5)
    assert "needs the heic extra" in before.manifest.details["rejects"][0][2]
    found = contents(shard(data, tmp_path / "storage", max_reject_rate=0.5)[0])
    (heic,) = [image for image, captions in found.items() if captions == ["a photo of a b"]]
    assert list(heic[:3]) == pytest.approx(GREEN, abs=8)
