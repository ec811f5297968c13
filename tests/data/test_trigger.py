"""`data.trigger`: every caption names the subject."""

import pytest

from infra.errors import UserError
from tasks.data.config import DataConfig
from tasks.data.ingest.sharding import shard_dataset
from tests.curation.support import curate, save, scenes
from tests.data.formats.support import png
from tests.data.support import CAPTIONS, WRITERS, images, read, write

FLAT = {"a.png": png(0), "b.png": png(1)}


@pytest.mark.parametrize(
    ("trigger", "caption", "expected"),
    [
        ("ohwx dog", "[trigger] beside [TRIGGER]", "ohwx dog beside ohwx dog"),
        ("ohwx dog", "a photo of Ohwx Dog.", "a photo of Ohwx Dog."),
        ("ohwx dog", "ohwx dogs", "ohwx dog, ohwx dogs"),
        (" sks ", "two tasks", "sks, two tasks"),
        ("sks", "", "sks"),
        ("<c++>", "in <c++> style", "in <c++> style"),
        (r"a\1", "[trigger]", r"a\1"),
        ("小白", "沙发上的小白在睡觉", "沙发上的小白在睡觉"),
        (None, "[trigger] asleep", "[trigger] asleep"),
    ],
)
def test_a_caption_names_the_trigger_once(trigger, caption, expected):
    config = DataConfig(trigger=trigger)
    assert config.with_trigger(caption) == config.with_trigger(expected) == expected


def test_a_blank_trigger_is_refused():
    with pytest.raises(ValueError, match="trigger is blank"):
        DataConfig(trigger=" ")


@pytest.mark.parametrize("format", ["csv", "sidecars", "parquet", "webdataset", "mds"])
def test_every_format_gets_it(tmp_path, format):
    WRITERS[format](tmp_path)
    assert read(tmp_path, trigger="sks").captions == sorted(f"sks, {each}" for each in CAPTIONS)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, ["sks", "sks"]),
        ({"a.txt": "a barn"}, ["sks", "sks, a barn"]),
        ({"a.txt": "a barn", "b.txt": "\n"}, ["sks", "sks, a barn"]),
        ({"c.csv": "image,caption\na.png,a barn"}, ["sks", "sks, a barn"]),
        ({"c.csv": "image,caption\na.png,a barn\nb.png,"}, ["sks", "sks, a barn"]),
    ],
)
def test_an_image_without_a_caption_gets_it_alone(tmp_path, files, expected):
    found = read(write(tmp_path, FLAT | files), trigger="sks")
    assert (found.captions, found.rejects) == (expected, [])


def test_a_template_holds_and_unread_captions_are_not_hidden(tmp_path):
    write(tmp_path, {"barn/a.png": png(0)})
    found = read(tmp_path, trigger="sks", caption_template="a {label} by [trigger]")
    assert found.captions == ["a barn by sks"]
    with pytest.raises(UserError, match=r"list\.txt"):
        read(write(tmp_path, {"list.txt": "a red door"}), trigger="sks")
    write(tmp_path, {"c.csv": "image,blurb\nbarn/a.png,a red door"})
    assert "the fields are image, blurb" in read(tmp_path, trigger="sks").problem


def test_another_trigger_gives_other_captions_without_decoding(tmp_path):
    source = str(write(tmp_path / "data", images()))

    def shard(trigger):
        return shard_dataset(DataConfig(source, image_size=8, trigger=trigger), str(tmp_path))[0]

    first = shard("sks")
    second = shard("ohwx")
    assert first.inputs["captions"] != second.inputs["captions"]
    assert (second.inputs["pixels"], second.metrics["decoded"]) == (first.inputs["pixels"], 0)


def test_a_captioner_still_writes_and_its_captions_get_it(tmp_path):
    source = save(tmp_path / "data", scenes(3), {"0.png": [], "1.png": [], "2.png": []})
    for trigger in ("sks", "ohwx"):
        found = curate(
            source, tmp_path, {"trigger": trigger}, captioner="echo", caption_prompt="seen"
        )
        assert found.kept["0.png"]["captions"] == [f"{trigger}, seen 96"]
    silent = {"answer": lambda requests: [b""] * len(requests), "captioner": "echo"}
    assert curate(source, tmp_path, {"trigger": "sks"}, **silent).kept["0.png"]["captions"] == [
        "sks"
    ]
