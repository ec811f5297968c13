"""A new image tokenizer and a new generator, each one module, go through the whole pipeline."""

import json
import logging
from pathlib import Path

import pytest
import torch

from infra.errors import UserError
from infra.storage.manifest import Manifest
from models import autoencoders as image_tokenizers
from models import generators
from models.errors import ModelError
from models.io.weights import StoredTensors
from tasks import load_bundle
from tasks.artifacts.bundles import locator
from tests.stored.make_home import write_images

SETTINGS = [
    "vae.model={type: palette, stages: [[1, 1]], stack_factor: 4, levels: [4, 4]}",
    "dalle.model.type=cells",
    "vae.train.steps=5",
    "dalle.train.steps=5",
    "vae.min_code_usage=0",
    "data.eval_fraction=0.2",
]


@pytest.fixture(autouse=True)
def new_modules(monkeypatch, tmp_path):
    monkeypatch.setenv("TESSERA_HOME", str(tmp_path / "home"))
    for package in (generators, image_tokenizers):
        folder = Path(__file__).with_name("new_models") / package.__name__.rpartition(".")[2]
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(folder)])
    write_images(tmp_path / "images")


def stored(result, name):
    files = Manifest.load(result["stages"]["train_dalle"]["uri"]).files
    return StoredTensors("transformer", locator(files)).read(name, ())


def test_they_are_trained_registered_fine_tuned_and_used(in_process, tmp_path, monkeypatch, caplog):
    first = in_process.run("smoke", tmp_path / "images", overrides=SETTINGS)
    assert [image.size for image in load_bundle(first["model"]).generate("red", 2)] == [
        (32, 32)
    ] * 2
    assert stored(first, "frozen") == 2
    assert stored(first, "num_seen").equal(torch.tensor(2**40 + 5 * 16))

    monkeypatch.setattr(f"{generators.__name__}.cells.Cells.GROWN", True)
    tuning = [*SETTINGS, f"dalle.init={first['model']}"]
    with caplog.at_level(logging.WARNING):
        second = in_process.run("smoke", tmp_path / "images", "tuned", tuning, "train_dalle")
    assert "The parent lacks 1 of the model's tensors, which start anew: added." in caplog.text
    assert stored(second, "num_seen") == 2**40 + 10 * 16

    (listing,) = (
        path
        for path in tmp_path.rglob("artifacts/smoke/**/bundle.json")
        if "cells" in path.read_text()
    )
    contents = json.loads(listing.read_text())
    types = {name: each["type"] for name, each in contents["components"].items()}
    assert types == {"vae": "palette", "transformer": "cells", "tokenizer": "tokenizers"}
    assert {n for each in contents["components"].values() for n in each["files"]} == {
        *contents["files"]
    }
    contents["components"]["adapter"] = {"type": "lora", "files": []}
    listing.write_text(json.dumps(contents))
    with pytest.raises(ModelError, match=r"component adapter.*Upgrade Tessera"):
        load_bundle(listing.parent)


def test_an_unknown_type_is_refused_with_the_known_ones(in_process):
    with pytest.raises(
        UserError, match="type should be one of cells, flow, janus, transformer, not 'gan'"
    ):
        in_process.run("smoke", overrides=["dalle.model.type=gan"])
