"""Holding out by count: enough images, and never one that a model may have learned from."""

import json
import shutil
from pathlib import Path

import pytest

from flows.config import load_config
from infra.runtime.mapping import map_here
from tasks.data.config import DataConfig
from tasks.data.ingest import scans
from tasks.data.ingest.sharding import shard_dataset
from tasks.data.shards import SPLITS, ShardSet, read_index
from tests.data.formats.support import png


class Shop:
    def __init__(self, folder):
        self.folder, self.root, self.numbers = folder / "images", folder / "storage", set()
        self.folder.mkdir()

    def night(self, added=(), removed=(), **settings):
        """Return the numbers of the images that are trained on, and of those that are held out."""
        for number in added:
            (self.folder / f"{number}.png").write_bytes(png(number))
        self.numbers = (self.numbers | {*added}) - {*removed}
        rows = ({"image_path": f"{n}.png", "caption": "a", "set": n // 4} for n in self.numbers)
        (listing := self.folder / "captions.jsonl").write_text("\n".join(map(json.dumps, rows)))
        config = DataConfig(str(listing), **{"image_size": 8, "eval_images": 1000} | settings)
        self.output, self.ran = shard_dataset(config, str(self.root), mapper=map_here)
        indexes = ([read_index(s.index) for s in ShardSet(self.output).shards(x)] for x in SPLITS)
        return [
            {int(Path(name).stem) for index in own for name in index["origin"].to_pylist()}
            for own in indexes
        ]


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path)


@pytest.mark.parametrize(
    ("count", "wanted", "held_out"), [(5, 1000, 1), (40, 1000, 6), (200, 1000, 30), (200, 12, 12)]
)
def test_enough_are_held_out_and_a_bounded_share_of_a_small_set(shop, count, wanted, held_out):
    assert len(shop.night(range(count), eval_images=wanted)[1]) == held_out


def test_a_run_holds_out_by_count_unless_a_fraction_was_set():
    def wanted(recipe, *changes):
        return load_config(recipe, overrides=changes).data.num_to_hold_out(20_000)

    assert wanted("flow") == wanted("lora") == 1000
    assert wanted("flow", "data.eval_fraction=0.02") == wanted("demo") == 0
    assert wanted("flow", "data.eval_source=elsewhere") == 0
    assert wanted("demo", "data.eval_images=7") == 7


@pytest.mark.parametrize("large", [1, 10**6], ids=["incremental", "full"])
def test_no_image_changes_sides_as_images_come_and_go(shop, monkeypatch, large):
    monkeypatch.setattr(scans, "_LARGE", large)
    trained, held_out = shop.night(range(100))
    for night in range(1, 7):
        # The held-out images are those that are deleted, so there are too few of them.
        removed = sorted(held_out & shop.numbers)[: night % 3 * 3]
        now_trained, now_held_out = shop.night(range(80 + 20 * night, 100 + 20 * night), removed)
        assert trained.isdisjoint(now_held_out) and held_out.isdisjoint(now_trained)
        trained |= now_trained
        held_out |= now_held_out
    # A large source is topped up only on the night after it falls a fifth short.
    assert (0.1 if large == 1 else 0.14) <= len(now_held_out) / len(shop.numbers) <= 0.16
    key = shop.output.key
    shop.night()
    assert (shop.output.key, shop.ran) == (key, False)


def test_an_older_split_is_kept_and_grows_from_new_images(shop):
    trained, held_out = shop.night(range(200), eval_images=None)
    key = shop.output.key
    assert shop.night() == [trained, held_out] and (shop.output.key, shop.ran) == (key, False)
    now_trained, now_held_out = shop.night(range(200, 260))
    assert trained < now_trained and held_out < now_held_out
    assert 10 < len(now_held_out - held_out) < 30  # About a third, where 35 are wanted.


def test_the_split_is_kept_at_another_size_and_in_another_place(shop):
    shop.night(range(60))
    sides = shop.night(range(60, 120))
    assert shop.night(image_size=12) == sides
    shop.folder = Path(shutil.move(shop.folder, shop.folder.with_name("moved")))
    assert shop.night() == sides


def test_a_run_with_a_fraction_of_its_own_gets_that_and_disturbs_nothing(shop, tmp_path):
    sides = shop.night(range(100))
    (tmp_path / "other").mkdir()
    flat = {"eval_images": None, "eval_fraction": 0.05}
    assert shop.night(**flat) == Shop(tmp_path / "other").night(range(100), **flat) != sides
    assert shop.night() == sides


@pytest.mark.parametrize("older", [False, True])
def test_the_split_is_made_again_if_its_output_is_lost(shop, older):
    shop.night(range(60), eval_images=None if older else 1000)
    outputs = [shop.output.uri]
    sides = shop.night(range(60, 120))
    for each in [*outputs, shop.output.uri]:
        shutil.rmtree(each)
    assert shop.night() == sides


def test_a_group_is_held_out_whole_and_only_if_all_of_it_is_new(shop):
    first, _ = shop.night(range(0, 160, 2), eval_images=None, group_column="set")
    trained, held_out = shop.night([*range(1, 160, 2), *range(160, 320)], group_column="set")
    assert {n // 4 for n in trained}.isdisjoint(n // 4 for n in held_out)
    assert first.isdisjoint(held_out) and 40 <= len(held_out) <= 48
