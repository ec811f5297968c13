"""Nights of a small flow model: what it is asked before training, and what each decision keeps."""

import re
import time

import numpy as np
import pytest
from PIL import Image

from infra.errors import UserError
from infra.tracking import registry
from tasks.demo import shapes
from tasks.evaluation.promotion import record
from tests.in_process import InProcess

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("nights")]

COLOURS = ("red", "green", "blue")
SMALL = [
    "data.image_size=8",
    "dalle.model={stages: [], width: 32, mlp_width: 64, num_layers: 1, num_heads: 2}",
    "dalle.train={steps: 100, batch_size: 16, warmup_steps: 5, precision: fp32}",
    "dalle.init=champion",
    "evaluate={samples_per_prompt: 1, task_samples: 2}",
    "sampling.steps=2",
    "promote.allow_junk=true",
]


def add(folder, numbers, colours=COLOURS, offset=0):
    """Put circles in the folders of their colours, or with an `offset` in those of others."""
    for number in numbers:
        own, named = (colours[(number + each) % len(colours)] for each in (0, offset))
        place = np.random.default_rng(number).uniform([14, 14, 12], [34, 34, 24])
        (folder / named).mkdir(parents=True, exist_ok=True)
        Image.fromarray(shapes.draw(own, "circle", *place)).save(folder / named / f"{number}.png")


def night(folder, *changes, until="register"):
    with pytest.MonkeyPatch.context() as patch:
        return InProcess(patch).run("flow", folder, folder.name, [*SMALL, *changes], until)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nights")
    add(folder, range(400))
    result = night(folder)
    assert result["promoted"] and result["stages"]["shard"]["metrics"]["num_eval"] == 60
    return folder


@pytest.fixture
def folder(first):
    """The first night's images. Those that a test adds are taken away again."""
    before = set(first.glob("*/*"))
    yield first
    for path in set(first.glob("*/*")) - before:
        path.unlink()


class Passed(BaseException):
    """The run got as far as training."""


@pytest.fixture
def until_training(monkeypatch):
    def stop(*_):
        raise Passed

    monkeypatch.setattr("flows.pipeline._train_vae", stop)


def test_new_images_in_the_wrong_folders_stop_the_run(folder, until_training):
    add(folder, range(1000, 1060), offset=1)
    with pytest.raises(UserError, match="do not fit their captions") as caught:
        night(folder)
    assert len(re.findall(r"\n  \w+/10\d\d.png: a photo of a \w+", str(caught.value))) == 5
    with pytest.raises(Passed):
        night(folder, "promote.accept_data_change=true")


@pytest.mark.parametrize("colours", [COLOURS, ("red",), ("yellow",)], ids="-".join)
def test_more_of_every_class_or_of_one_and_a_new_class_pass(
    folder, until_training, colours, capsys
):
    add(folder, range(2000, 2060), colours)
    with pytest.raises(Passed):
        night(folder)
    assert ("prefers an image's own caption" in capsys.readouterr().err) == ("red" in colours)


def test_a_close_try_is_looked_at_again_and_counted(folder, monkeypatch):
    champion = registry.holder(folder.name, "champion")
    assert record.Record.of(champion) == (1, 0)
    strict = "promote={margin: 12, min_caption_gain: null}"
    close = night(folder, "dalle.retrain={length: 0.01, lr: 1.0e-3}", "seed=1", strict)
    assert re.search("at 16 noise levels .* the same to within", close["reason"])
    assert record.Record.of(champion).num_tries == 2
    with monkeypatch.context() as patch:
        patch.setattr(record, "_MONTH", -time.time())
        assert record.Record.of(champion).num_tries == 1

    better = night(folder, "dalle.retrain={length: 1, lr: 1}", "seed=2")
    assert re.search("at 4 noise levels .* so it is better", better["reason"])
    assert record.Record.of(registry.resolve(better["model"])) == (1, 0)


def test_data_with_one_caption_need_no_setting(tmp_path, capsys):
    add(tmp_path / "dog", range(5), ["red"])
    assert night(tmp_path / "dog", "dalle.train.steps=2")["promoted"]
    assert "and these data have 1." in capsys.readouterr().err
