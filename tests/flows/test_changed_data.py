"""Data that break overnight must not cost the champion its place."""

import random
import re
import shutil

import numpy as np
import pyarrow.compute as pc
import pytest
from PIL import Image

from infra.errors import UserError
from infra.tracking import registry
from tasks.artifacts.lineage import ancestry, shards_of
from tasks.data.shards import ShardSet
from tasks.evaluation.held_out.matching import entries
from tasks.evaluation.held_out.selection import unseen_images
from tasks.evaluation.held_out.training_history import TrainingHistory
from tasks.evaluation.promotion import data_change
from tasks.evaluation.promotion.config import PromoteConfig
from tasks.maintenance.garbage import collect
from tests.flows.catalogue import NUM_IMAGES, Catalogue
from tests.stored.conftest import released, unpacked  # noqa: F401

ACCEPT = "promote.accept_data_change=true"


@pytest.fixture(scope="module")
def champion(tmp_path_factory):
    """No test replaces it."""
    return Catalogue(tmp_path_factory.mktemp("shop"), "shop").night()["model"]


@pytest.fixture
def shop(champion, tmp_path):
    return Catalogue(tmp_path, "shop")


def lose_most(shop):
    shop.rows = {file: text for file, text in shop.rows.items() if re.search("red|blue", text)}


def shuffle_captions(shop):
    captions = random.Random(0).sample(list(shop.rows.values()), len(shop.rows))
    shop.rows = dict(zip(shop.rows, captions, strict=True))


def lose_captions(shop):
    shop.rows = dict.fromkeys(shop.rows, "untitled")


def add_broken_files(shop):
    for number in range(12):
        shop.draw(f"broken-{number}.png", number)
        (shop.folder / f"broken-{number}.png").write_text("404")
    shop.draw("new.png", 1000)


def replace_every_image(shop):
    for number in range(NUM_IMAGES):
        shop.draw(f"{number}.png", 1001 + number)


def test_a_large_change_stops_the_run_before_any_training_unless_it_is_accepted(tmp_path):
    shop = Catalogue(tmp_path, "replaced")
    complete, one = dict(shop.rows), shop.night()["model"]
    for change, message in [
        (lose_most, r"fell from 150 to 60.*max_shrink=0.2.\n  60% .* removed.*max_removed=0.2"),
        (shuffle_captions, r"[78]\d.?\d?% of its images were recaptioned, such as .*\.png"),
        (lose_captions, "100% of its images were recaptioned"),
        (add_broken_files, "Rejected rows rose from 0% to 7.36%.*max_reject_rise=0.05"),
        (replace_every_image, "100% of its images were removed or replaced"),
    ]:
        shop.rows = dict(complete)
        change(shop)
        with pytest.raises(UserError, match=f"(?s){one}.*{message}.*{ACCEPT}"):
            shop.night()
        assert shop.jobs == []
    assert len(registry.versions(shop.name)) == 1

    # The last change was deliberate.
    result = shop.night(ACCEPT)
    assert (result["promoted"], "champion's own" in result["reason"]) == (True, False)
    assert shop.night()["reason"].startswith("Nothing changed")


def test_growth_stops_a_run_only_if_it_has_a_limit(shop, capsys):
    for number in range(NUM_IMAGES, NUM_IMAGES + 60):
        shop.draw(f"{number}.png", number)
    with pytest.raises(UserError, match="rose from 150 to 210"):
        shop.night("promote.max_growth=0.3")
    capsys.readouterr()
    data = ShardSet.open(shop.night(until="shard")["stages"]["shard"]["uri"])
    data_change.check_data("shop", data, PromoteConfig(), None, may_stop=True)
    data_change.check_data("shop", data, PromoteConfig(max_growth=0.3), None, may_stop=False)
    assert capsys.readouterr().err.count("Since models:/shop/1") == 2


def test_without_limits_the_champions_own_data_keep_it_in_place_even_after_gc(tmp_path):
    shop, root = Catalogue(tmp_path, "guarded"), str(tmp_path / "storage")
    complete, champion = dict(shop.rows), shop.night(f"storage={root}")["model"]
    lose_most(shop)
    shop.night(f"storage={root}", until="shard")
    assert collect(root, 0, True)["garbage"]
    changes = f"storage={root}", "promote={max_shrink: null, max_removed: null}"
    result = shop.night(*changes)
    assert (result["promoted"], result["champion"]) == (False, champion)
    assert re.search("it is better. On .* champion's own held-out .* it is worse", result["reason"])
    shop.rows = complete
    assert shop.night(f"storage={root}")["reason"].endswith(f"{champion}, which is the champion.")

    # Had the change been deliberate, the version that was held back would be judged again.
    lose_most(shop)
    again = shop.night(*changes)
    assert re.match(f"Nothing changed.* held back.* champion is {champion}", again["reason"])
    accepted = shop.night(*changes, ACCEPT)
    assert (accepted["model"], accepted["promoted"], shop.jobs) == (result["model"], True, [])


@pytest.mark.parametrize(
    ("change", "why"), [(shuffle_captions, "allowed for noise"), (lose_captions, "same caption")]
)
def test_captions_that_say_nothing_fail_the_gate_even_if_the_change_is_accepted(shop, change, why):
    change(shop)
    result = shop.night(ACCEPT, "dalle.retrain.length=0.3", "promote.min_caption_gain=0")
    assert not result["promoted"]
    assert re.match(f"Its caption_gain .*{why}", result["reason"])


def test_images_that_are_saved_again_are_still_the_same_images(shop):
    """Here with their colours adjusted. Every hash changes, and so the split is drawn anew."""
    for file in shop.rows:
        pixels = np.asarray(Image.open(shop.folder / file))
        Image.fromarray((255 * (pixels / 255) ** 0.9).astype(np.uint8)).save(shop.folder / file)
    stages = shop.night("dalle.train.steps=1", until="encode")["stages"]
    (champion,) = ancestry(f"models:/{shop.name}/1")
    before, now = ShardSet(shards_of(champion.model)), ShardSet.open(stages["shard"]["uri"])
    assert before.pixels_digest != now.pixels_digest
    assert not any(each.amount for each in data_change.data_changes(before, now))

    def held_out(shards):
        return {e.origin for e in entries(shards.manifest, pc.scalar(True)) if e.split == "eval"}

    unseen = unseen_images(now, [TrainingHistory(champion.tokens)])
    assert len(unseen) == len(held_out(before) & held_out(now)) < len(held_out(now))


def test_the_shares_of_a_large_dataset_come_from_a_fair_sample(shop, monkeypatch):
    before = ShardSet(shards_of(f"models:/{shop.name}/1"))
    lose_most(shop)
    now = ShardSet.open(shop.night(until="shard")["stages"]["shard"]["uri"])
    monkeypatch.setattr(data_change, "_IMAGES_FOLLOWED", 100)
    amounts = {each.limit: each.amount for each in data_change.data_changes(before, now)}
    assert 0 < abs(amounts["max_removed"] - 0.6) < 0.08


def test_a_champion_of_format_1_is_guarded_too(released, in_process, tmp_path):  # noqa: F811
    images = shutil.copytree(released / "images", tmp_path / "images")
    rows = (images / "captions.jsonl").read_text().splitlines()
    (images / "captions.jsonl").write_text("\n".join(row for row in rows if "green" not in row))
    changes = ["promote={when: better, min_samples: 4, min_caption_gain: null}"]
    changes += ["dalle.init=champion", "dalle.retrain={length: 2, lr: 1}"]
    with pytest.raises(UserError, match="fell from 27 to 23"):
        in_process.run(released / "kept.yaml", images, "", [*changes, "promote.max_shrink=0.1"])
    result = in_process.run(released / "kept.yaml", images, "", [*changes, "promote.margin=0"])
    assert "of the champion's own held-out images" in result["reason"]


def test_an_evaluation_of_format_1_is_given_a_margin_too(released, in_process, monkeypatch):  # noqa: F811
    changes = ["promote={when: better, margin: 1000}"]
    # At 8 px, two of its five held-out shapes look just like others that it trained on.
    monkeypatch.setattr("tasks.evaluation.promotion.rule._FEWEST_SAMPLES", 3)
    result = in_process.run(released / "kept.yaml", name="anew", overrides=changes)
    assert result["stages"]["evaluate"]["status"] == "cached"
    assert re.search("Its caption_gain .* allowed for noise", result["reason"])


def test_a_run_whose_ids_are_not_the_champions_is_told_how_to_keep_the_split(shop, capsys):
    shop.night(until="train_dalle")
    assert "image_ids" not in capsys.readouterr().err
    shop.night("data.image_ids=resized", until="train_dalle")
    assert "add --set data.image_ids=original" in capsys.readouterr().err
