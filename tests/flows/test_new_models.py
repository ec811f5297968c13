"""A family that is one module, and one line in a table, goes through the whole product."""

import logging
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from infra.errors import UserError
from infra.storage.manifest import Manifest
from models.generators import FAMILIES
from models.io.weights import StoredTensors
from tasks import load_bundle
from tasks.artifacts.bundles import locator
from tests.flows import toy_family
from tests.support import tessera_here, tessera_json_here

CONFIG = """
data: {image_size: 16, image_width: 24, eval_fraction: 0.3}
vae:
  model: {type: blocks}
  train: {steps: 5, batch_size: 16, lr: 0.0001}
dalle:
  model: {type: toy}
  train: {steps: 60, batch_size: 16, lr: 0.02}
"""
COLOURS = {"red": 0, "green": 1, "blue": 2}


@pytest.fixture(autouse=True)
def toy(monkeypatch, tmp_path):
    monkeypatch.setitem(FAMILIES, "toy", toy_family.__name__)
    monkeypatch.setenv("TESSERA_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    Path("toy.yaml").write_text(CONFIG)
    Path("images").mkdir()
    random = np.random.default_rng(0)
    for number in range(90):
        colour = [*COLOURS][number % 3]
        pixels = random.integers(0, 90, (4, 6, 3), np.uint8).repeat(8, 0).repeat(8, 1)
        pixels[:, :24, COLOURS[colour]] += 160
        Image.fromarray(pixels).save(f"images/{number}.png")
        Path(f"images/{number}.txt").write_text(f"{colour} on the left")


def stored(result, name):
    files = Manifest.load(result["stages"]["train_dalle"]["uri"]).files
    return StoredTensors("transformer", locator(files)).read(name, ())


def test_it_is_trained_promoted_drawn_from_and_fine_tuned(in_process, monkeypatch, caplog):
    first = tessera_json_here("run", "toy.yaml", "--data", "images")
    assert first["champion"] == "models:/toy/1", first["reason"]

    tessera_here("generate", "models:/toy@champion", "green on the left", "--out", "drawn")
    drawn = np.asarray(Image.open(min(Path("drawn").glob("*green*.png"))))
    assert drawn.shape == (16, 24, 3)
    assert drawn[:, :12, 1].min() > 150 > max(drawn[:, 12:].max(), drawn[..., ::2].max())
    assert load_bundle("models:/toy/1").generate("red on the left")[0].size == (24, 16)
    assert stored(first, "frozen") == 2
    assert stored(first, "num_seen").equal(torch.tensor(2**40 + 60 * 16))

    monkeypatch.setattr(toy_family.Toy, "HAS_GROWN", True)
    tuning = [f"dalle.init={first['model']}"]
    with caplog.at_level(logging.WARNING):
        second = in_process.run("toy.yaml", "images", "tuned", tuning, "train_dalle")
    assert "The parent lacks 1 of the model's tensors, which start anew: added." in caplog.text
    assert stored(second, "num_seen") == 2**40 + 120 * 16


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (
            "dalle.model.type=gan",
            "type should be one of flow, janus, .*toy, transformer, z_image, not 'gan'",
        ),
        ("dalle.model.width=64", "width"),
        ("vae.model.type=pixels", "A toy needs vae.model.type=blocks"),
    ],
)
def test_what_it_cannot_take_is_refused_before_any_work(in_process, setting, message):
    with pytest.raises(UserError, match=message):
        in_process.run("toy.yaml", "images", overrides=[setting])
    assert not in_process.jobs
