"""A pipeline that is named on the Hub, for which a server on loopback stands in."""

import shutil

import diffusers
import numpy as np
import pytest
import torch

from infra.errors import UserError
from tasks import load_bundle
from tasks.artifacts.stored_models import find_model
from tests.flows.support import ran
from tests.frames import LANDSCAPE, write_frames
from tests.pipelines.test_tuning import BRIEF, drawn
from tests.published.hub import serving, use_cache

NAME = "someone/pipeline"


@pytest.fixture
def hub(folder_of, monkeypatch, tmp_path):
    monkeypatch.setenv("TESSERA_HOME", str(tmp_path / "home"))
    with serving(monkeypatch, tmp_path / "cache") as hub:
        hub.publish(NAME, folder_of("sdxl"))
        # Real repositories hold their weights again, in one file and in a second precision.
        hub.commit(NAME, {"whole.safetensors": b"", "unet/model.fp16.safetensors": b""})
        yield hub


def weights(hub):
    return [file for _, file in hub.downloads if file.endswith(".safetensors")]


def test_a_gated_one_is_refused_before_any_image_is_read(hub, in_process, tmp_path):
    hub.gated.add(NAME)
    with pytest.raises(UserError, match=r"is gated\. Accept its terms"):
        in_process.run("lora", tmp_path / "absent", "gated", [f"dalle.init=hf:{NAME}"])


def test_naming_one_downloads_no_weights(hub):
    assert find_model(f"hf:{NAME}").spec.base["revision"] == list(hub.history[NAME])[-1]
    assert weights(hub) == []


def draw(model):
    return load_bundle(model, "cpu").generate("a cat", steps=1)


def test_without_the_hub_a_whole_copy_draws_and_a_part_is_refused(hub, in_process, tmp_path):
    find_model(f"hf:{NAME}")  # Only the small files are cached now.
    hub.status = 429
    with pytest.raises(UserError, match=r"cache has not all of someone/pipeline.*HTTP 429"):
        in_process.run("lora", tmp_path / "absent", "part", [f"dalle.init=hf:{NAME}"])

    hub.status = None
    before = draw(f"hf:{NAME}")
    hub.status = 503
    assert np.array_equal(draw(f"hf:{NAME}"), before)


def test_weights_that_are_only_there_in_fp16_are_read(hub, folder_of, tmp_path):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder_of("sdxl"), dtype=torch.float16)
    half = tmp_path / "half"
    pipeline.save_pretrained(half, variant="fp16", max_shard_size="400KB")
    assert list(half.glob("unet/*.index.fp16.json"))
    hub.publish("someone/half", half)
    both = shutil.copytree(half, tmp_path / "both")
    pipeline.save_pretrained(both)
    hub.publish("someone/both", both)

    expected = draw("hf:someone/both")
    assert not [file for file in weights(hub) if "fp16" in file]
    assert np.array_equal(draw("hf:someone/half"), expected)
    assert np.array_equal(draw(f"hf:{half}"), expected)
    assert len(weights(hub)) == len(set(weights(hub)))


@pytest.mark.slow
def test_a_version_keeps_its_base_and_only_new_weights_train_again(
    hub, in_process, monkeypatch, tmp_path
):
    data = write_frames(tmp_path / "data", [LANDSCAPE] * 12)
    changes = [*BRIEF, f"dalle.init=hf:{NAME}", "dalle.train.steps=2"]
    model = in_process.run("lora", data, "from-hub", changes)["model"]
    before = drawn(load_bundle(model, "cpu"))
    assert len(weights(hub)) == len(set(weights(hub)))
    assert not {"whole.safetensors", "unet/model.fp16.safetensors"} & set(weights(hub))

    hub.edit_cards()
    assert ran(in_process.run("lora", data, "from-hub", changes)) == []

    *_, files = hub.history[NAME].values()
    file = max(name for name in weights(hub) if name.startswith("unet/"))
    changed = bytearray(files[file])
    changed[-2] ^= 1
    hub.commit(NAME, {file: bytes(changed)})
    assert ran(in_process.run("lora", data, "from-hub", changes, "train_dalle")) == ["train_dalle"]

    use_cache(monkeypatch, tmp_path / "another-machine")
    assert np.array_equal(drawn(load_bundle(model, "cpu")), before)

    hub.history[NAME] = {"0" * 40: files}  # The history is squashed, with the first weights.
    use_cache(monkeypatch, tmp_path / "a-third-machine")
    assert np.array_equal(drawn(load_bundle(model, "cpu")), before)
