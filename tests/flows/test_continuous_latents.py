"""Flow models on continuous latents, of an autoencoder that is trained here or published."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from flows.config import RunConfig, load_config
from infra.errors import UserError
from infra.runtime.ray_runtime import map_on_ray
from infra.storage.manifest import Manifest
from models.autoencoders.continuous import ContinuousAutoencoder
from models.errors import ModelError
from models.io.loading import ModelFiles
from tasks import load_bundle
from tasks.artifacts.bundles import locator
from tasks.artifacts.stored_models import find_model
from tasks.evaluation.metrics.junk import junk_warning
from tasks.inference.publishing.card import model_card
from tasks.stages.encode import task as encode_task
from tasks.stages.train_vae import job, objective
from tasks.training.data.datasets import TokenDataset
from tests.interruptions import Lost, lose_at
from tests.published.test_continuous import LEVELS, random_model
from tests.stored.make_home import write_images

BRIEF = [
    "data={image_size: 16, image_width: 24, eval_fraction: 0.3}",
    "dalle.model={patch_size: 1, stages: [[1, 8]], width: 24, num_layers: 1}",
    "dalle.train={steps: 4, batch_size: 4}",
    "evaluate={samples_per_prompt: 1, prompts: [a red circle], task_samples: 2}",
    "sampling.steps=2",
]
KL = [
    "vae.model={type: kl, stages: [[1, 8], [2, 8]], latent_channels: 3}",
    "vae.train={steps: 6, batch_size: 4, checkpoint_every: 2, lr: 0.01, warmup_steps: 0}",
]


@pytest.fixture
def images(monkeypatch, tmp_path):
    monkeypatch.setenv("TESSERA_HOME", str(tmp_path / "home"))
    write_images(tmp_path / "images")
    return tmp_path / "images"


def published(folder, **options):
    random_model("AutoencoderKL", **LEVELS, **options).save_pretrained(folder / "pipeline/vae")
    return f"vae.reuse=hf:{folder}/pipeline"


def output(result, stage):
    return Manifest.load(result["stages"][stage]["uri"])


def autoencoder(result):
    return ModelFiles(locator(output(result, "train_vae").files)).load_autoencoder("cpu")


def stored_latents(result, mirrored=False):
    """Return the latents of the first shard of training images, and those images."""
    described = autoencoder(result).spec.latents
    train = TokenDataset(output(result, "encode"), "train", described, mirrored)
    latents = train.latents(0)
    return latents, np.stack([train.pixels(np.array([0, row])) for row in range(len(latents))])


def assert_normalised(result):
    latents = stored_latents(result)[0].astype(np.float32)
    assert latents.mean((0, 1, 2)) == pytest.approx([0] * 3, abs=0.1)
    assert latents.std((0, 1, 2)) == pytest.approx([1] * 3, abs=0.1)


def assert_draws_without_a_word_of_codes(result, said):
    (image,) = load_bundle(result["model"]).generate("a red circle")
    assert image.size == (24, 16)
    names = [name for stage in result["stages"].values() for name in stage["metrics"]]
    assert "psnr" in names and not [name for name in names if name.startswith("code")]
    words = (said + model_card(find_model(result["model"]))).lower().split()
    assert not {"codes", "codebook"} & {word.strip(".,:") for word in words}


def test_a_kl_autoencoder_is_trained_and_a_flow_model_draws_with_it(in_process, images, capsys):
    result = in_process.run("flow", images, overrides=[*BRIEF, *KL, "vae.train.ema_decay=0.9"])
    assert_normalised(result)
    assert_draws_without_a_word_of_codes(result, capsys.readouterr().err)
    vae = output(result, "train_vae")
    assert len(list(Path(vae.uri).glob("*.safetensors"))) == 1

    with pytest.raises((UserError, ModelError), match="gives continuous latents"):
        in_process.first_job("smoke", images, overrides=[BRIEF[0], f"vae.reuse={vae.uri}"])


def test_a_kl_autoencoder_is_trained_on_buckets_and_reused_on_squares(in_process, images):
    for number, path in enumerate(sorted(images.glob("*.png"))):
        Image.open(path).resize([(48, 24), (24, 48), (32, 32)][number % 3]).save(path)
    changes = [*BRIEF[1:], "data={image_size: 32, eval_fraction: 0.3}"]
    result = in_process.run("flow", images, "", [*changes, *KL, "data.fit=bucket"], "encode")
    files = output(result, "encode").files
    stored = [np.load(file.url) for name, file in files.items() if re.match("train.*npy", name)]
    assert len({each.shape[1:] for each in stored}) == 3
    cells = np.concatenate([each.reshape(-1, 3) for each in stored]).astype(np.float32)
    assert cells.mean(0) == pytest.approx([0] * 3, abs=0.1)
    assert cells.std(0) == pytest.approx([1] * 3, abs=0.1)

    changes += [f"vae.reuse={output(result, 'train_vae').uri}", "data.fit=pad"]
    squares = in_process.run("flow", images, "", changes, "encode")
    assert stored_latents(squares)[0].shape[1:] == (8, 8, 3)
    name = "vae-00000.safetensors"  # The statistics are not measured again.
    assert len({output(each, "train_vae").files[name].sha256 for each in (result, squares)}) == 1


def test_kl_training_ignores_microbatches_and_interruptions(in_process, images, monkeypatch):
    def train(storage, *changes):
        own = [*BRIEF, *KL, "vae.model.kl_weight=1", f"storage={images.parent / storage}", *changes]
        return in_process.run("flow", images, overrides=own, until="encode")

    def weights(result):
        return torch.cat([each.flatten() for each in autoencoder(result).state_dict().values()])

    def batch(self, step, *others):
        inputs = real(self, step, *others)
        keys.update(inputs[-1].tolist())
        return inputs

    whole = weights(train("whole"))
    split = weights(train("split", "vae.train.microbatch_size=1"))
    torch.testing.assert_close(split, whole, atol=1e-4, rtol=1e-3)

    keys = set()
    real = objective.VaeObjective.batch
    monkeypatch.setattr(objective.VaeObjective, "batch", batch)
    lose_at(monkeypatch, objective.VaeObjective, 5)
    with pytest.raises(Lost):
        train("broken")
    # The latents of an unfinished model are measured when it is reused.
    (checkpoints,) = images.parent.glob("broken/jobs/vae-*/checkpoints")
    assert_normalised(train("unfinished", f"vae.reuse={checkpoints}"))
    assert torch.equal(weights(train("broken")), whole)
    assert len(keys) >= 6 * 4  # Every row of every step has noise of its own.


def test_a_published_one_is_reused_and_never_said_to_need_training(in_process, images, capsys):
    result = in_process.run("flow", images, overrides=[*BRIEF, published(images.parent)])
    assert_draws_without_a_word_of_codes(result, capsys.readouterr().err)
    warning = junk_warning(result["stages"]["evaluate"]["metrics"])  # Its weights are random.
    assert "dB: raise data.image_size, or name another in vae.reuse." in warning


@pytest.mark.parametrize("on_ray", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_latents_and_their_mirrors_are_encoded_once_in_16_bits(
    in_process, images, monkeypatch, on_ray
):
    if on_ray:
        monkeypatch.setattr(encode_task, "_suits_one_process", lambda *_: False)
        monkeypatch.setattr("tasks.stages.encode.on_ray.map_on_ray", map_on_ray)
    changes = [*BRIEF, published(images.parent), "dalle.mirror=true"]
    result = in_process.run("flow", images, overrides=changes, until="encode")
    assert ("tokens" in [each.kind for each in in_process.jobs]) != on_ray
    model = autoencoder(result)
    (plain, originals), (mirrored, mirrors) = (stored_latents(result, m) for m in (False, True))
    assert np.array_equal(mirrors, originals[:, :, ::-1])
    for latents, pixels in [(plain, originals), (mirrored, mirrors)]:
        assert (latents.dtype, latents.shape[1:]) == (np.float16, (4, 6, 4))
        wanted = model.encode(torch.from_numpy(pixels))
        np.testing.assert_allclose(latents, wanted, rtol=1e-3, atol=1e-5)
    assert not np.allclose(mirrored, plain[:, :, ::-1], atol=0.01)
    again = in_process.run("flow", images, overrides=changes, until="encode")
    assert again["stages"]["encode"]["status"] == "cached"


def test_latents_that_overflow_16_bits_stop_the_run(in_process, images, monkeypatch):
    changes = [*BRIEF, published(images.parent, scaling_factor=1e7)]
    with pytest.raises((UserError, ModelError), match="cannot be stored in 16 bits"):
        in_process.run("flow", images, overrides=changes, until="train_vae")
    # Encoding looks too, since the images that were assessed may have been tamer.
    monkeypatch.setattr("tasks.evaluation.metrics.reconstruction.check_fits_float16", id)
    with pytest.raises((UserError, ModelError), match="cannot be stored in 16 bits"):
        in_process.run("flow", images, overrides=changes, until="encode")


def test_a_costly_published_one_is_assessed_on_few_images(in_process, images, monkeypatch):
    def encode(self, pixels):
        encoded.extend(pixels)
        return real(self, pixels)

    encoded = []
    real = ContinuousAutoencoder.encode
    monkeypatch.setattr(ContinuousAutoencoder, "encode", encode)
    monkeypatch.setattr(job, "_ASSESSED_ON_A_CPU", 1)
    changes = [*BRIEF, published(images.parent), "data.eval_fraction=0.7"]
    result = in_process.run("flow", images, overrides=changes, until="train_vae")
    assert result["stages"]["shard"]["metrics"]["num_eval"] > 10
    assert len(encoded) == 10 + 10  # For the metrics, and for the sheet.


@pytest.mark.parametrize(
    ("recipe", "options", "change", "message"),
    [
        ("smoke", {}, "", "gives continuous latents. It needs dalle.model.type=flow"),
        ("flow", {}, "vae.pixel_range=[0,1]", "Leave vae.pixel_range out"),
        ("flow", {}, "data.image_size=30", "Set data.image_size=32"),
        ("flow", {"in_channels": 4, "out_channels": 4}, "", "takes images of 4 channels"),
    ],
)
def test_a_published_one_is_refused_before_any_work(
    in_process, images, recipe, options, change, message
):
    with pytest.raises((UserError, ModelError), match=message):
        in_process.run(recipe, images, overrides=[published(images.parent, **options), change])
    assert not list(images.parent.glob("home/storage/shards/*"))


@pytest.mark.parametrize(
    ("recipe", "change", "message"),
    [
        ("smoke", "vae.model.type=kl", "gives continuous latents"),
        ("photos", "vae.model={type: kl, levels: [5, 5]}", "kl has no setting vae.model.levels"),
        ("photos", "vae={model: {type: kl}, min_code_usage: 0.5}", "no setting vae.min_code_usage"),
        ("photos", "vae.model.latent_channels=8", "vae has no setting vae.model.latent_channels"),
    ],
)
def test_settings_that_a_kind_lacks_are_refused_by_name(recipe, change, message):
    with pytest.raises(UserError, match=message):
        load_config(recipe, overrides=[change])


def test_a_recipe_for_another_kind_and_the_config_stored_from_it_both_load():
    run = load_config("photos", overrides=["vae.model.type=kl"])
    assert run.vae.model.kl_weight == 1e-4
    assert RunConfig.of(json.loads(run.model_dump_json())).vae == run.vae
    unweighted = load_config("photos", overrides=["vae.model={type: kl, kl_weight: 0}"])
    assert unweighted.vae.model.kl_weight == 0
