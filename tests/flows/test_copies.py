"""No comparison uses an image of which either model, or an ancestor, has seen a copy."""

import json
import shutil

import pyarrow.compute as pc
import pytest

from flows.comparison import comparison
from infra.errors import UserError
from infra.storage.manifest import Manifest
from tasks.artifacts.kinds import source
from tasks.data.ingest import sharding
from tasks.data.shards import ShardSet
from tasks.evaluation.held_out.matching import entries
from tasks.evaluation.held_out.selection import unseen_images
from tasks.evaluation.held_out.training_history import history_of
from tasks.maintenance.garbage import collect
from tests.data.test_copies import COUNT, Album

_CONFIG = {
    "data": {"image_size": 32, "eval_fraction": 0.3, "caption_template": "photograph {name}"},
    "vae": {
        "model": {"stages": [[1, 8], [1, 8]], "stack_factor": 2, "levels": [3, 3, 3]},
        "train": {"steps": 2, "batch_size": 8},
        "min_code_usage": 0,
    },
    "dalle": {
        "model": {"width": 16, "num_layers": 1, "num_heads": 2},
        "train": {"steps": 2, "batch_size": 8},
    },
    "evaluate": {"samples_per_prompt": 1},
}


class Trainer:
    def __init__(self, runner, folder):
        self.album = Album(folder)
        self.root = str(self.album.root)
        self._runner = runner
        self._config = folder / "album.yaml"
        self._config.write_text(json.dumps(_CONFIG))

    def train(self, *overrides):
        """Return the URIs of the model and of its tokens."""
        overrides = [f"storage={self.root}", *overrides]
        result = self._runner.run(self._config, self.album.source, "", overrides, "train_dalle")
        self.stages = result["stages"]
        return self.stages["train_dalle"]["uri"], self.stages["encode"]["uri"]

    def compared(self, tokens_uri, model):
        """List the photographs on which the model would be compared with another."""
        return sorted(map(number_of, unseen(tokens_uri, model, self.root).entries))


def unseen(tokens_uri, model, root):
    shards = ShardSet(source(Manifest.load(tokens_uri), "shards"))
    return unseen_images(shards, [history_of(model, root)])


def number_of(entry):
    return int(entry.origin.rpartition("/")[2].partition("-")[0])


def numbers_in(tokens_uri, split):
    every = entries(Manifest.load(tokens_uri), pc.scalar(True))
    return {number_of(each) for each in every if each.split == split}


@pytest.fixture
def trainer(in_process, tmp_path):
    return Trainer(in_process, tmp_path)


@pytest.fixture
def given(tmp_path):
    """Held-out data of the user's own: smaller copies of the photographs from 30 on."""
    album = Album(tmp_path / "given")
    album.add(range(30, COUNT), "smaller.jpg")
    return f"data.eval_source={album.source}"


def test_held_out_copies_of_one_image_count_once(trainer):
    trainer.album.add(range(COUNT), "original.jpg", "recompressed.jpg", "smaller.jpg")
    model, tokens = trainer.train()
    assert numbers_in(tokens, "eval").isdisjoint(numbers_in(tokens, "train"))
    assert trainer.compared(tokens, model) == sorted(numbers_in(tokens, "eval"))


def test_a_leaky_workspace_stays_cached_and_is_compared_on_its_clean_images(trainer, monkeypatch):
    trainer.album.add(range(COUNT), "original.jpg")
    trainer.album.add(range(40), "recompressed.jpg", "smaller.jpg")
    with monkeypatch.context() as earlier:
        earlier.setattr(sharding, "choose_leaders", lambda *_: None)
        model, tokens = trainer.train()
    for path in trainer.album.root.rglob("*.npz"):
        path.unlink()
    assert trainer.train() == (model, tokens)
    assert {each["status"] for each in trainer.stages.values()} == {"cached"}
    held_out = numbers_in(tokens, "eval")
    clean = held_out - numbers_in(tokens, "train")
    assert len(clean) < len(held_out) / 2
    assert trainer.compared(tokens, model) == sorted(clean)


def test_copies_in_an_eval_source_are_left_out(trainer, given):
    trainer.album.add(range(45), "original.jpg")
    model, tokens = trainer.train(given)
    assert trainer.compared(tokens, model) == list(range(45, COUNT))


def test_cropped_copies_are_left_out_whichever_was_trained_on(trainer, tmp_path):
    held_out = Album(tmp_path / "given")
    trainer.album.add(range(1, 20, 2), "original.jpg")
    held_out.add(range(1, 20, 2), "cropped.jpg")
    trainer.album.add(range(21, 40, 2), "cropped.jpg")
    held_out.add(range(21, COUNT, 2), "original.jpg")
    model, tokens = trainer.train(f"data.eval_source={held_out.source}")
    assert trainer.compared(tokens, model) == list(range(41, COUNT, 2))


def test_a_copy_that_only_an_ancestor_saw_counts_after_it_is_deleted(trainer, given, tmp_path):
    trainer.album.add(range(40), "original.jpg")
    model, _ = trainer.train(given)
    for pattern in ("3[0-4]-*", "3[5-9]-*"):
        trainer.album.remove(pattern)
        model, tokens = trainer.train(given, f"dalle.init={model}")
        assert trainer.compared(tokens, model) == list(range(40, COUNT))
    assert numbers_in(tokens, "train") == set(range(30))

    # The record that has been stored must serve after a collection, and in a root that has moved.
    collect(trainer.root, 1, True)
    moved = str(shutil.move(trainer.root, tmp_path / "moved"))
    tokens, model = (each.replace(trainer.root, moved) for each in (tokens, model))
    assert len(unseen(tokens, model, moved)) == 20


def test_models_compare_refuses_data_that_are_all_copies(trainer, tmp_path):
    trainer.album.add(range(COUNT), "original.jpg")
    model, tokens = trainer.train()
    other = Album(tmp_path / "other")
    other.add(numbers_in(tokens, "train"), "other.webp")
    second, _ = trainer.train("dalle.train.lr=0.01")
    with pytest.raises(UserError, match="Only 0 of the"):
        naming = ["data.caption_template=photograph {name}"]
        comparison([model, second], str(other.source), naming, str(tmp_path))
