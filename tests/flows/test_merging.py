"""Small shards that nightly additions leave are merged, and their images not encoded again."""

import json
import shutil

import numpy as np
import torch
from PIL import Image

from infra.storage.manifest import Manifest
from models.io.loading import ModelFiles
from tasks.artifacts.bundles import locator
from tasks.demo import shapes
from tasks.training.data.datasets import TokenDataset
from tests.flows.support import BRIEF


def test_each_night_encodes_only_its_own_images(pair, images, in_process, tmp_path):
    data = shutil.copytree(images, tmp_path / "data")
    changes = [*BRIEF, "vae.reuse=models:/pair/1", "dalle.mirror=true", "data.codec=jpeg"]
    held_out = 0
    for night in range(7):
        with (data / "captions.jsonl").open("a") as captions:
            for number, kind in enumerate(shapes.TRAINED[:3]):
                name = f"{night}-{number}.png"
                Image.fromarray(shapes.draw(*kind, 16 + night, 20, 9)).save(data / name)
                print(json.dumps({"image_path": name, "caption": f"in {name}"}), file=captions)
        stages = in_process.run("smoke", data, "merging", changes, "encode")["stages"]
        before = held_out
        held_out = stages["shard"]["metrics"]["num_eval"]
        if night:  # A training image is encoded mirrored too.
            assert stages["encode"]["metrics"]["encoded"] == 6 - (held_out - before)

    tokens = Manifest.load(stages["encode"]["uri"])
    assert len(tokens.details["shard_sizes"]["train"]) <= 4
    vae_files = Manifest.load(stages["train_vae"]["uri"]).files
    vae = ModelFiles(locator(vae_files)).load_autoencoder("cpu")
    train = TokenDataset(tokens, "train", vae.spec.latents)
    for each in (train, train.mirror):
        samples = each.spread(len(each))
        pixels = torch.from_numpy(np.stack([each.pixels(sample) for sample in samples]))
        assert np.array_equal(vae.encode(pixels), [latents for latents, _ in each[samples]])
