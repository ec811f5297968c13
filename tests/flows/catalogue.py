"""A small dataset that changes from night to night, and a model that is retrained on it."""

import json

import numpy as np
import pytest
from PIL import Image

from infra import storage, tracking
from tasks.demo import shapes
from tests.in_process import InProcess

NUM_IMAGES = 150
_CONFIG = {
    "data": {"image_size": 8, "eval_fraction": 0.3, "shard_size": 64},
    "vae": {
        "model": {"stages": [[1, 8]], "levels": [3, 3, 3]},
        "train": {"steps": 40, "batch_size": 8, "lr": 0.02, "warmup_steps": 4},
        "min_code_usage": 0,
    },
    "dalle": {
        "init": "champion",
        # The first version has much left to learn, so that the next is clearly better.
        "retrain": {"length": 2, "lr": 1},
        "model": {"width": 16, "num_layers": 1, "num_heads": 2},
        "train": {"steps": 15, "batch_size": 32, "lr": 0.01, "warmup_steps": 4},
    },
    "evaluate": {"samples_per_prompt": 1},
    "promote": {"allow_junk": True, "min_samples": 10, "min_caption_gain": None},
}


class Catalogue:
    """`rows` has each file's caption. Every catalogue starts the same, so stages are shared."""

    def __init__(self, folder, name):
        self.name, self.rows, self.config = name, {}, folder / "nightly.yaml"
        # Models with equal weights are one parent in a root, under the name that came first.
        root = {} if name == "nightly" else {"storage": str(storage.home() / "catalogues")}
        self.config.write_text(json.dumps(_CONFIG | root))
        self.folder = folder / "images"
        self.folder.mkdir()
        for number in range(NUM_IMAGES):
            self.draw(f"{number}.png", number)

    def draw(self, file, seed):
        colour = ["red", "green", "blue", "yellow", "purple"][seed % 5]
        place = np.random.default_rng(seed).uniform([16, 16, 20], [32, 32, 30])
        Image.fromarray(shapes.draw(colour, "circle", *place)).save(self.folder / file)
        self.rows[file] = shapes.caption(colour, "circle")

    def night(self, *overrides, until="register"):
        rows = [json.dumps({"image_path": k, "caption": v}) for k, v in self.rows.items()]
        listing = self.folder / "captions.jsonl"
        if not listing.exists() or listing.read_text() != "\n".join(rows):
            listing.write_text("\n".join(rows))
        with pytest.MonkeyPatch.context() as patch:
            runner = InProcess(patch)
            self.jobs = runner.jobs
            return runner.run(self.config, listing, self.name, overrides, until)


def card(name, number):
    return tracking.client().get_model_version(name, str(number)).description
