"""A workspace whose keys hold the Hub's commits, and whose Janus chose codes by the wrong rule."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from filelock import FileLock

from benchmarks.published import references
from infra.storage.manifest import Manifest
from tasks import load_bundle
from tasks.artifacts.bundles import autoencoder_of, vae_digest
from tasks.artifacts.kinds import source
from tasks.artifacts.stored_models import find_model
from tasks.training.data.datasets import TokenDataset
from tests.in_process import InProcess
from tests.published.hub import serving, use_cache
from tests.serving.support import served
from tests.stored.make_home import PROMPT, place_of
from tests.stored.make_published import RUNS, publish, run

_NAME = "format-2-published-home"
_UNCHANGED = [name for name in RUNS if name != "padded"]


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """The workspace in the place where it was made, and a Hub with the commits that it used."""
    place = place_of(_NAME)
    with (
        FileLock(f"{place}.lock"),
        pytest.MonkeyPatch.context() as patch,
        serving(patch, tmp_path_factory.mktemp("hub-cache")) as hub,
    ):
        shutil.rmtree(place, ignore_errors=True)
        shutil.unpack_archive(Path(__file__).with_name(f"{_NAME}.tar.xz"), place, filter="data")
        patch.setenv("TESSERA_HOME", str(place / "home"))
        publish(hub, place)
        pipeline = InProcess(patch)

        def rerun(name, *changes, **options):
            pipeline.jobs.clear()
            return run(pipeline, place, name, *changes, **options)

        yield SimpleNamespace(place=place, hub=hub, run=rerun, jobs=pipeline.jobs)
        shutil.rmtree(place)


def output(result, stage):
    return Manifest.load(result["stages"][stage]["uri"])


@pytest.mark.parametrize("name", _UNCHANGED)
def test_it_stays_cached_even_after_a_card_is_edited(old, name, monkeypatch, tmp_path):
    for cache in ("before", "after"):  # With an empty cache, only the storage knows the commits.
        use_cache(monkeypatch, tmp_path / cache)
        result = old.run(name)
        assert (result["model"], old.jobs) == (f"models:/{name}/1", [])
        assert result["stages"]["encode"]["status"] == "cached"
        old.hub.edit_cards()
    parts = (old.place / "home/storage/curation-parts").glob("*/manifest.json")
    made_at = (old.place / f"{name}.npy").stat().st_mtime + 3600
    assert not [part for part in parts if part.stat().st_mtime > made_at]


@pytest.mark.parametrize("name", RUNS)
def test_its_models_draw_what_they_drew(old, name):
    drawn = np.stack(load_bundle(f"models:/{name}/1", "cpu").generate(PROMPT, 2)).astype(int)
    assert np.abs(drawn - np.load(old.place / f"{name}.npy")).max() <= 1  # Another CPU's rounding.


@pytest.mark.parametrize("name", ["nightly", "every-kind"])
def test_its_models_are_served(old, name):
    with served(f"models:/{name}/1") as server:
        drawn = server.draw(PROMPT, 2, seed=0).astype(int)
    assert np.abs(drawn - np.load(old.place / f"{name}.npy")).max() <= 1


@pytest.mark.parametrize("name", ["janus", "nightly", "child", "janus-codes"])
def test_new_training_gets_deepseeks_codes_and_is_not_compared_by_loss(old, name):
    folder = old.place / "models" / "janus"
    janus = transformers.JanusForConditionalGeneration.from_pretrained(folder).eval()
    processor = transformers.JanusProcessor.from_pretrained(folder)

    def share_of_right_codes(result):
        latents = autoencoder_of(output(result, "train_vae").files).latents
        tokens = TokenDataset(output(result, "encode"), "train", latents)
        samples = tokens.spread(len(tokens))
        images = np.stack([tokens.pixels(sample) for sample in samples])
        codes = torch.from_numpy(np.stack([each for each, _ in tokens[samples]]).astype(int))
        return (codes.flatten(1) == references.janus_codes(janus, processor, images)).float().mean()

    assert share_of_right_codes(old.run(name)) < 0.8
    result = old.run(name, "dalle.train.lr=0.01")
    assert share_of_right_codes(result) > 0.99
    assert source(output(result, "train_dalle"), "tokens").key == output(result, "encode").key
    assert not result["promoted"] and "its image loss is" not in result["reason"]
    # From here on it has the VAE of any model that starts from the base, and can be compared.
    fresh = old.run("janus", "dalle.train.lr=0.01", until="train_vae")
    assert vae_digest(output(result, "train_vae")) == vae_digest(output(fresh, "train_vae"))
    old.run(name, "dalle.train.lr=0.01")
    assert old.jobs == []


def test_a_model_that_lost_its_fit_gets_it_back_without_training(old):
    before = find_model("models:/padded/1")
    result = old.run("padded")
    after = find_model(result["model"])
    assert "dalle" not in [job.kind for job in old.jobs]
    assert [each.policy.fit for each in (before, after)] == ["crop", "pad"]
    drawn = [np.stack(load_bundle(each.uri, "cpu").generate(PROMPT, 2)) for each in (before, after)]
    assert np.array_equal(*drawn)


def test_its_model_names_the_caption_that_it_draws(old):
    listing = (old.place / "images" / "captions.jsonl").read_text()
    (caption,) = load_bundle("models:/every-kind/1", "cpu").reading("zebra crossing").values()
    assert f'"{caption}"' in listing
