"""What is dropped, how people overrule it, and what it leaves of the split."""

import shutil
import tarfile

import numpy as np
import pytest
from PIL import Image

from benchmarks.planted import blank
from flows.config import load_config
from infra.errors import UserError
from infra.images import load_image
from tasks.data.config import DataConfig, SourceConfig
from tasks.data.dedup import duplicates
from tasks.data.ingest.sharding import shard_dataset
from tasks.data.shards import ShardSet
from tasks.stages.curate import decisions
from tasks.stages.curate.config import CurateConfig
from tasks.stages.curate.curation import Curation
from tasks.stages.curate.output import dropped
from tests.curation.support import curate, save, scene, scenes

JUNK = {"blank": True, "min_side": 16, "max_aspect": 4, "near_duplicates": True}


@pytest.fixture
def messy(tmp_path):
    images = scenes(12) | {f"blank/{n}.png": blank(n) for n in range(5)}
    images |= {"tiny.png": scene(20, (12, 12)), "strip.png": scene(21, (400, 30))}
    images |= {"small.jpg": scene(3, (60, 50)), "large.png": scene(4, (192, 160))}
    folder = save(tmp_path / "data", images, {"small.jpg": ["one", "two"], "5.png": ["For SALE"]})
    with (tmp_path / "data/captions.jsonl").open("a") as file:
        file.write('{"image_path": "gone.png", "caption": "lost"}\n')
    return folder


def test_each_fault_has_its_reason_and_the_rest_keep_their_pixels(messy, tmp_path):
    found = curate(messy, tmp_path, drop_paths=("7.*",), drop_captions=(r"\bsale",), **JUNK)
    assert found.reasons == {f"blank/{n}.png": "blank" for n in range(5)} | {
        "tiny.png": "tiny",
        "strip.png": "extreme shape",
        "small.jpg": "near duplicate",
        "4.png": "near duplicate",
        "7.png": "path pattern",
        "5.png": "caption pattern",
    }
    assert {"image": "small.jpg", "detail": "of 3.png", "rows": 2}.items() <= next(
        each for each in found.dropped if each["image"] == "small.jpg"
    ).items()
    assert (found.metrics["rejected"], found.metrics["dropped"]) == (1, 12)
    passed_on = {"3.png": ["one", "two"], "large.png": ["picture 4.png"]}
    for name, row in found.kept.items():
        expected = load_image((tmp_path / "data" / name).read_bytes(), found.shards.policy)
        assert np.array_equal(row["pixels"], expected)
        assert set(row["captions"]) == {f"picture {name}", *passed_on.get(name, [])}
    tars = {file for name, file in found.files.items() if name.endswith(".tar")}
    assert tars <= set(found.shards.manifest.files.values())


def test_the_lists_overrule_and_a_stray_entry_is_noted(messy, tmp_path):
    (tmp_path / "keep.txt").write_text("blank/3.png\r\nsmall.jpg\r\n\r\nnone.png\r\n", "utf-8-sig")
    keep = str(tmp_path / "keep.txt"), "7.png"
    found = curate(messy, tmp_path, keep=keep, drop=("large.png",), drop_paths=("7.*", "x"), **JUNK)
    assert {"blank/3.png", "small.jpg", "3.png", "7.png", "4.png"} <= found.kept.keys()
    assert found.reasons["large.png"] == "drop list"
    assert found.kept["small.jpg"]["split"] == found.kept["3.png"]["split"]
    assert [note[:36] for note in found.details["notes"]] == [
        "Entries of curate.keep that name no ",
        "x in curate.drop_paths matches no im",
    ]
    (tmp_path / "keep.txt").write_text("")
    assert "small.jpg" in curate(messy, tmp_path, keep=keep, drop=("large.png",), **JUNK).reasons


def test_a_group_is_held_out_only_if_no_copy_could_have_been_trained_on(tmp_path):
    """The copies are cropped, since sharding puts the other kinds on one side by itself."""
    copies = {f"copy-{n}.png": scene(n, (120, 100)).crop((9, 7, 120, 100)) for n in range(20)}
    source = save(tmp_path / "data", scenes(20) | copies)
    before = curate(source, tmp_path, {"eval_fraction": 0.6}).kept
    after = curate(source, tmp_path, {"eval_fraction": 0.6}, near_duplicates=True).kept
    sides = {name: {before[name]["split"], before[name[5:]]["split"]} for name in copies}
    assert {"train", "eval"} in sides.values() and {"eval"} in sides.values()
    assert {name: row["split"] for name, row in after.items()} == {
        name: max(each) for name, each in sides.items()
    }


def test_a_held_out_image_stays_and_its_larger_copy_in_training_goes(tmp_path):
    source = save(tmp_path / "train", scenes(4))
    held_out = save(tmp_path / "test", {"0.png": scene(9), "1.png": scene(2, (48, 40))})
    found = curate(source, tmp_path, {"eval_source": held_out}, near_duplicates=True)
    assert found.reasons == {"2.png": "near duplicate"}
    assert sorted(row["origin"] for row in found.rows if row["split"] == "eval") == [
        "0.png",
        "1.png",
    ]
    assert all(row["captions"] == [f"picture {row['origin']}"] for row in found.rows)


def test_a_test_image_of_the_sources_own_split_never_follows_its_copy_into_training(tmp_path):
    images = {f"train/{name}": image for name, image in scenes(6).items()}
    images |= {"test/other.png": scene(9), "test/small.png": scene(2, (48, 40))}
    images |= {"test/large.png": scene(3, (192, 160)), "test/kept.png": scene(4, (60, 50))}
    source = save(tmp_path / "data", images)
    found = curate(source, tmp_path, near_duplicates=True, keep=("train/4.png",))
    assert found.reasons == dict.fromkeys(["train/2.png", "train/3.png"], "near duplicate")
    held_out = {name for name, row in found.kept.items() if row["split"] == "eval"}
    assert held_out == {"train/4.png", *(name for name in images if name.startswith("test"))}
    assert all(row["captions"] == [f"picture {row['origin']}"] for row in found.rows)
    with pytest.raises(UserError, match="too few images"):
        curate(source, tmp_path, drop_paths=("train/*",))


def test_after_a_change_few_pairs_are_compared_and_the_result_is_that_from_nothing(tmp_path):
    copies = {f"copy-{n}.png": scene(n % 8, (70 + n, 60 + n)) for n in range(24)}
    source = save(tmp_path / "data", scenes(8) | copies)
    first = curate(source, tmp_path / "root", near_duplicates=True)
    save(tmp_path / "data", {"larger.png": scene(0, (192, 160)), "new.png": scene(30)})
    (tmp_path / "data/1.png").unlink()
    after = curate(source, tmp_path / "root", near_duplicates=True)
    assert 0 < after.metrics["compared"] < first.metrics["compared"] / 2

    for part in (tmp_path / "root/curation-parts").glob("*/verdicts-*"):
        part.write_bytes(b"damaged")
    shutil.rmtree(tmp_path / "root/curated")
    anew = curate(source, tmp_path / "root", near_duplicates=True)
    assert anew.metrics["compared"] > 2 * after.metrics["compared"]
    assert (anew.key, anew.inputs, anew.files) == (after.key, after.inputs, after.files)
    assert after.reasons["0.png"] == "near duplicate"


def test_an_image_keeps_the_captions_of_its_copies_but_none_that_a_model_wrote(tmp_path):
    flags = {"france.png": scene(50), "clipperton.png": scene(50), "small.jpg": scene(50, (60, 50))}
    captions = {"france.png": ["France"], "clipperton.png": ["Clipperton Island"], "small.jpg": []}
    source = save(tmp_path / "data", scenes(6) | flags, captions)
    found = curate(source, tmp_path, near_duplicates=True, captioner="echo")
    assert found.reasons == dict.fromkeys(["clipperton.png", "small.jpg"], "near duplicate")
    assert found.kept["france.png"]["captions"] == ["Clipperton Island", "France"]


def test_what_was_curated_under_the_first_rules_for_copies_stays_until_it_changes(
    tmp_path, monkeypatch
):
    source = save(tmp_path / "data", scenes(6) | {"copy.png": scene(0, (60, 50))})
    with monkeypatch.context() as earlier:
        earlier.setattr(duplicates, "VERSION", 1)
        earlier.setattr(decisions, "_pass_on_captions", lambda table: None)
        before = curate(source, tmp_path, near_duplicates=True)
    after = curate(source, tmp_path, near_duplicates=True)
    assert (after.uri, after.inputs, after.ran) == (before.uri, before.inputs, False)
    save(tmp_path / "data", scenes(1, start=6))
    changed = curate(source, tmp_path, near_duplicates=True)
    assert changed.kept["0.png"]["captions"] == ["picture 0.png", "picture copy.png"]


def test_an_emptied_split_gets_an_image_and_an_emptied_dataset_an_error(tmp_path):
    source = save(tmp_path / "data", scenes(6))
    held_out = tuple(
        n for n, row in curate(source, tmp_path).kept.items() if row["split"] == "eval"
    )
    assert curate(source, tmp_path, drop=held_out).metrics["num_eval"] == 1
    with pytest.raises(UserError, match=r"too few images.* 5 path pattern"):
        curate(source, tmp_path, drop_paths=("[0-4].png",))


def test_data_that_curation_leaves_alone_keep_their_digests_and_junk_changes_none(tmp_path):
    source = save(tmp_path / "data", scenes(8))
    same = curate(source, tmp_path, **JUNK)
    assert same.shards.manifest.inputs["pixels"] == same.inputs["pixels"]
    assert same.shards.manifest.inputs["captions"] == same.inputs["captions"]
    digests = []
    for number in (0, 3):
        save(tmp_path / "data", {f"blank-{number}.png": blank(number)})
        digests.append([curate(source, tmp_path, **JUNK).inputs[n] for n in ("pixels", "captions")])
    assert digests[0] == digests[1]
    assert curate(source, tmp_path, drop=("1.png",), **JUNK).inputs["pixels"] != digests[0][0]


def test_sources_have_their_own_settings_weights_and_figures(tmp_path):
    art = {f"rings/{n}.png": scene(100 + n) for n in range(40)}
    sources = (
        SourceConfig(save(tmp_path / "shop", scenes(10)), weight=2.5),
        SourceConfig(
            save(tmp_path / "art", art, dict.fromkeys(art, ())),
            caption_template="clip art of {label}",
            max_samples=20,
        ),
    )
    found = curate(sources, tmp_path, drop=("shop/1.png",))
    assert found.kept["shop/0.png"]["captions"] == ["picture 0.png"]
    assert {row["captions"][0] for row in found.rows if row["source"] == "art"} == {
        "clip art of rings"
    }
    names = [row["origin"] for row in found.rows]
    times = {(row["source"], row["split"], names.count(row["origin"])) for row in found.rows}
    assert times == {("shop", "train", 2), ("shop", "train", 3), ("art", "train", 1)} | {
        (name, "eval", 1) for name in ("shop", "art")
    }
    shop, clips = found.details["by_source"]
    assert (shop["read"], shop["kept"], shop["dropped"], clips["read"]) == (10, 9, 1, 20)
    trained = [row["source"] for row in found.rows if row["split"] == "train"]
    assert shop["share"] == trained.count("shop") / len(trained)


def test_images_inside_a_tar_are_named_by_their_keys(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for key, image in enumerate([scene(0), scene(1), scene(2), Image.new("RGB", (40, 40))]):
            image.save(tmp_path / "image.png")
            (tmp_path / "text").write_text("a picture")
            tar.add(tmp_path / "image.png", f"{key}.png")
            tar.add(tmp_path / "text", f"{key}.txt")
    assert curate(str(tmp_path / "a.tar"), tmp_path / "root", blank=True).reasons == {
        "a.tar:3": "blank"
    }


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["curate.drop_captions=['(']"], "not a regular expression"),
        (["curate.caption_prompt=A {label}"], "may use {folder} and {name}, not {label}"),
        (["curate.caption_mode=replace"], "needs a model in captioner"),
        (["curate.drop_least_similar=5"], "curate.drop_least_similar cannot be 5"),
        (["curate.keep=a.png", "curate.drop=a.png"], "a.png is in both"),
        (["curate.drop=none.txt"], "none.txt does not exist"),
        (["curate.captioner=no/such/folder"], "There is no model"),
        (["data.source=[{path: a/x}, {path: b/x}]"], "Two sources are called 'x'"),
        (
            ["data.source=[{path: a, wieght: 2}]"],
            "^Check `wieght` in an entry of data.source.*key.$",
        ),
        (["data.source=[{path: a, weight: 0}]"], "greater than 0"),
        (["data.source=[{path: a, caption_mode: add}]"], "needs a curate.captioner"),
    ],
)
def test_a_mistake_is_named_before_anything_is_read(settings, message, in_process, tmp_path):
    with pytest.raises(UserError, match=message):
        in_process.run("smoke", overrides=[f"storage={tmp_path}", *settings], until="curate")
    assert not (tmp_path / "shards").exists()


def test_there_is_no_such_stage_unless_it_is_asked_for():
    assert load_config("smoke").stages("curate") == ("shard",)
    for setting in ["curate.blank=true", "data.source=[{path: a, weight: 2}, b]"]:
        assert load_config("smoke", overrides=[setting]).stages("curate") == ("shard", "curate")


def test_an_image_that_has_gone_since_sharding_is_dropped_and_any_script_is_kept(tmp_path):
    texts = ["a 🐈 on a mat", 'the "big" \\ one', "قطة", "猫"]
    data = DataConfig(save(tmp_path / "data", scenes(9), {"0.png": texts}), image_size=8)
    shards = ShardSet(shard_dataset(data, str(tmp_path))[0])
    whole, _ = Curation.of(data, CurateConfig()).run(str(tmp_path), shards)
    assert whole.inputs["captions"] == shards.captions_digest
    (tmp_path / "data/1.png").unlink()
    output, _ = Curation.of(data, CurateConfig(blank=True)).run(str(tmp_path), shards)
    assert [(each["image"], each["reason"]) for each in dropped(output)] == [
        ("1.png", "not found again")
    ]
