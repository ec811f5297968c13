"""An image's copies lie on one side of the split, whenever they arrive."""

import functools
import io
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from skimage import data

from infra.runtime.mapping import map_here
from tasks.data.config import DataConfig
from tasks.data.dedup import neighbours
from tasks.data.dedup.search import first_copies
from tasks.data.dedup.thumbnails import UNKNOWN, from_bytes, shrink
from tasks.data.ingest import scans, sharding
from tasks.data.ingest.rows import RANKS, split_score
from tasks.data.shards import SPLITS, ShardSet, read_index
from tasks.demo import shapes

COUNT = 60
SHARE = 0.3
KINDS = ("recompressed.jpg", "smaller.jpg", "other.webp", "smaller.png")


@functools.cache
def photograph(number):
    """Cut a piece, of which no two overlap, out of a real photograph."""
    whole = [data.astronaut, data.immunohistochemistry][number % 2]()
    row, column = divmod(number // 2, 6)
    return Image.fromarray(whole[60 * row :, 80 * column :][:60, :80]).resize((120, 90))


def encoded(image, kind):
    if kind.startswith("smaller"):
        image = image.resize((image.width * 5 // 9, image.height * 5 // 9))
    if kind.startswith("cropped"):
        image = image.crop((6, 2, image.width - 2, image.height - 6))
    file = io.BytesIO()
    format = Image.registered_extensions()[Path(kind).suffix]
    image.save(file, format, quality=95 if kind.startswith("original") else 50)
    return file.getvalue()


class Album:
    """Files are called NUMBER-KIND, and those with one number are copies."""

    def __init__(self, folder):
        self.source = folder / "album"
        self.root = folder / "storage"
        (self.source / "photograph").mkdir(parents=True)

    def add(self, numbers, *kinds):
        for number in numbers:
            for kind in kinds:
                path = self.source / "photograph" / f"{number}-{kind}"
                path.write_bytes(encoded(photograph(number), kind))

    def remove(self, pattern):
        for path in self.source.glob(f"photograph/{pattern}"):
            path.unlink()

    def shard(self, **settings):
        """Return each file's split."""
        settings = {"image_size": 32, "eval_fraction": SHARE, "shard_size": 32} | settings
        config = DataConfig(str(self.source), **settings)
        self.output, self.ran = sharding.shard_dataset(config, str(self.root), mapper=map_here)
        return {Path(row["origin"]).name: split for split, row in rows_of(self.output)}


def rows_of(output):
    for split in SPLITS:
        for shard in ShardSet(output).shards(split):
            yield from ((split, row) for row in read_index(shard.index).to_pylist())


def on_both_sides(splits):
    sides = defaultdict(set)
    for name, split in splits.items():
        sides[name.partition("-")[0]].add(split)
    return [number for number, own in sides.items() if len(own) == 2]


def is_split_by_ids(output, share=SHARE):
    return all(
        (split == "eval") == (split_score(row["id"], None) < share * RANKS)
        for split, row in rows_of(output)
    )


@pytest.fixture
def album(tmp_path):
    return Album(tmp_path)


@pytest.fixture(params=["full", "incremental"])
def either_scan(request, monkeypatch):
    if request.param == "incremental":
        monkeypatch.setattr(scans, "_LARGE", 1)
        monkeypatch.setattr(scans, "_MOST_CHANGED", 100)


@pytest.mark.parametrize(
    "settings", [{}, {"image_ids": "resized"}, {"fit": "pad", "codec": "jpeg"}, {"channels": 1}]
)
def test_copies_lie_on_one_side_and_as_many_groups_are_held_out_as_images_would_be(album, settings):
    album.add(range(COUNT), "original.jpg", *KINDS)
    splits = album.shard(**settings)
    assert not on_both_sides(splits)
    assert 0.15 < list(splits.values()).count("eval") / len(splits) < 0.45
    assert "look like copies" in album.output.details["notes"][-1]


def test_data_without_copies_are_split_by_their_ids_and_have_no_further_input(album):
    album.add(range(COUNT), "original.jpg")
    album.shard()
    assert is_split_by_ids(album.output)
    assert album.output.inputs.keys() == {"pixels", "captions", "layout", "rejects", "source"}


def test_later_copies_join_their_images_and_stay_when_those_are_deleted(album, either_scan):
    album.add(range(COUNT), "smaller.jpg")
    placed = album.shard()
    for kind in ("original.jpg", "other.webp"):  # The first is larger than the image that it joins.
        album.add(range(COUNT), kind)
        splits = album.shard()
        assert album.output.metrics["decoded"] == COUNT
        assert placed.items() <= splits.items() and not on_both_sides(splits)
        placed = splits
    album.remove("*-smaller.jpg")
    assert album.shard().items() <= placed.items()


def test_a_copy_that_replaces_its_image_takes_its_side(album, either_scan):
    album.add(range(COUNT), "original.jpg")
    before = album.shard()
    album.remove("*")
    album.add(range(COUNT), "recompressed.jpg")
    assert not on_both_sides(before | album.shard())


def test_small_nights_whose_tars_are_merged_keep_copies_together(album, either_scan):
    album.add(range(COUNT - 12), "original.jpg")
    album.shard()
    for number in range(COUNT - 12, COUNT):
        album.add([number], "original.jpg")
        album.shard()
    assert list(album.root.glob("shards/parts/*/merged-*.tar"))
    album.add(range(COUNT - 12, COUNT), "smaller.jpg")
    assert not on_both_sides(album.shard())


def test_the_split_outlives_a_move_another_size_and_a_lost_history(album):
    album.add(range(COUNT), "smaller.jpg")
    album.shard()
    album.add(range(COUNT), "original.jpg", "other.webp")
    placed = album.shard()
    assert album.shard(image_size=24) == placed
    shutil.rmtree(album.root / "shards/sources")
    assert album.shard() == placed
    # These originals are left with no copy to remind of their side.
    album.remove("*[05]-[so][mt]*")
    album.source = album.source.rename(album.source.with_name("moved"))
    assert album.shard().items() <= placed.items()


def test_shards_of_an_earlier_release_keep_their_split_and_new_copies_go_to_training(
    album, monkeypatch, either_scan
):
    album.add(range(COUNT), "original.jpg", "smaller.jpg")
    with monkeypatch.context() as earlier:
        earlier.setattr(sharding, "choose_leaders", lambda *_: None)
        before = album.shard()
    for path in album.root.rglob("*.npz"):
        path.unlink()
    key = album.output.key
    assert (album.shard(), album.output.key, album.ran) == (before, key, False)

    leaked = on_both_sides(before)
    album.add(range(COUNT), "other.webp")
    after = album.shard()
    assert before.items() <= after.items() and on_both_sides(after) == leaked != []
    assert {after[f"{number}-other.webp"] for number in leaked} == {"train"}
    album.source = album.source.rename(album.source.with_name("moved"))
    assert album.shard() == after


@pytest.mark.parametrize(
    "pattern", ["*.npz", "shards/*/leaders-*", "sources/*/leaders-*", "contents-*"]
)
def test_damaged_files_are_made_again(album, pattern):
    album.add(range(COUNT), "original.jpg", "smaller.jpg")
    before = album.shard()
    damaged = list(album.root.rglob(pattern))
    assert damaged
    for path in damaged:
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 255
        path.write_bytes(content)
    album.add(range(COUNT), "other.webp")
    after = album.shard()
    assert before.items() <= after.items() and not on_both_sides(after)


def test_copies_of_a_single_image_can_still_be_trained_on(album):
    album.add([0], "original.jpg", *KINDS)
    assert set(album.shard().values()) == {"train", "eval"}


def test_drawings_that_are_much_alike_are_split_by_their_ids(album):
    for night in range(2):
        for number in range(night, 200, 2):
            row, column = divmod(number, 20)
            image = Image.fromarray(shapes.draw("red", "square", 20 + column / 2, 20 + row / 2, 14))
            image.save(album.source / "photograph" / f"{number}.png")
        album.shard(image_size=48, shard_size=16, eval_fraction=0.1)
        assert list(album.root.glob("shards/parts/*/merged-*.tar"))
        assert is_split_by_ids(album.output, 0.1)
        for path in album.root.rglob("*.npz"):  # As an earlier release leaves its shards.
            path.unlink()


def groups_among(images):
    pixels = [shrink(np.asarray(each.convert("RGB"))) for each in images]
    return first_copies(from_bytes(pixels, [UNKNOWN] * len(pixels)))


def test_the_frames_of_a_slow_pan_do_not_chain_into_one_group():
    whole = Image.fromarray(data.astronaut())
    sizes = np.bincount(groups_among(whole.crop((n, 0, n + 320, 320)) for n in range(190)))
    assert 1 < sizes.max() <= 20


def test_nearly_empty_pages_are_no_copies_of_one_another():
    def page(number):
        image = Image.new("L", (256, 256), 255)
        ImageDraw.Draw(image).text((30 + 20 * number, 100), "note", 128)
        return image

    assert groups_among(map(page, range(8))).tolist() == list(range(8))


def test_thousands_of_copies_of_one_image_are_one_group(monkeypatch):
    monkeypatch.setattr(neighbours, "_MAX_CROWD", 64)
    pixels = np.asarray(photograph(0).resize((32, 32)))
    noise = np.random.default_rng(0).integers(-2, 3, (2000, *pixels.shape))
    images = (pixels + noise).clip(0, 255).astype(np.uint8)
    assert not groups_among(map(Image.fromarray, images)).any()


def test_the_cells_find_the_neighbours_that_comparing_every_pair_would():
    normal = np.random.default_rng(0).normal
    references = normal(0, 20, (5000, 18)).astype(np.float32)
    queries = references[::2] + normal(0, 0.7, (2500, 18)).astype(np.float32)
    pairs = neighbours.nearest_pairs(queries, references, 4)
    assert pairs.tolist() == [[n, 2 * n] for n in range(2500)]
