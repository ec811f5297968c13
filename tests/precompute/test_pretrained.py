import shutil

import pytest
import transformers
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from infra.errors import UserError
from models.errors import ModelError
from tasks.precompute.config import EmbedConfig, LatentsConfig
from tasks.precompute.latents import LatentsPlan, LatentsWorker


def plan(**settings):
    return LatentsPlan.of(LatentsConfig(offline=True, **settings))


def test_the_defaults_are_those_of_mosaicmls_script():
    assert LatentsConfig().encoders == {
        "t5": ("google/t5-v1_1-xxl", None),
        "clip": ("stabilityai/stable-diffusion-xl-base-1.0", None),
    }
    assert LatentsConfig(clip="mine").encoders == {"clip": ("mine", None)}


def test_a_name_is_pinned_to_its_commit(t5, tmp_path):
    pinned = plan(t5="google-t5/t5-small", cache_dir=constants.HF_HUB_CACHE)
    assert t5.endswith(f"snapshots/{pinned.description['encoders']['t5']['revision']}")
    assert LatentsWorker(pinned).encode(["a cat"])[0]["T5_LATENTS"].shape == (1, 512, 512)
    with pytest.raises(UserError, match="on this machine"):
        plan(t5="google-t5/t5-small", cache_dir=str(tmp_path))


@pytest.mark.parametrize(("suffix", "subfolder"), [("", None), ("_2", "text_encoder_2")])
def test_a_pipelines_encoder_finds_its_tokenizer(clip, tmp_path, suffix, subfolder):
    model = transformers.CLIPTextModel.from_pretrained(clip)
    model.save_pretrained(tmp_path / f"text_encoder{suffix}")
    transformers.AutoTokenizer.from_pretrained(clip).save_pretrained(
        tmp_path / f"tokenizer{suffix}"
    )
    inside, whole = (
        LatentsWorker(each).encode(["a cat"])[0]
        for each in (plan(clip=str(tmp_path), clip_subfolder=subfolder), plan(clip=clip))
    )
    assert (inside["CLIP_LATENTS"] == whole["CLIP_LATENTS"]).all()


def test_a_folder_is_known_by_its_content_and_must_be_whole(clip, tmp_path):
    copy = shutil.copytree(clip, tmp_path / "copy")
    assert plan(clip=str(copy)).recipe == plan(clip=clip).recipe
    weights = load_file(copy / "model.safetensors")
    del weights["text_model.final_layer_norm.bias"]
    save_file(weights, copy / "model.safetensors")
    assert plan(clip=str(copy)).recipe != plan(clip=clip).recipe
    with pytest.raises(ModelError, match=r"no weights for .*final_layer_norm"):
        LatentsWorker(plan(clip=str(copy)))
    (copy / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(ModelError, match="could not be loaded"):
        LatentsWorker(plan(clip=str(copy)))
    for path in copy.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(UserError, match="no tokenizer"):
        plan(clip=str(copy))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"precision": "float16"}, "float32 or bfloat16"),
        ({"dtype": "int8"}, "float16 or float32"),
        ({"shard_size": 0}, "1 or more"),
        ({"shard_size": 10**7}, "4 GiB"),
        ({"clip_length": 78}, "77 at most"),
        ({"compression": "rar"}, "not a compression"),
        ({"clip": "no/such/folder"}, "There is no model"),
        ({"clip_subfolder": "nope"}, "nope/config.json"),
    ],
)
def test_bad_settings_are_refused_before_any_work(clip, settings, message):
    with pytest.raises(UserError, match=message):
        plan(**{"clip": clip} | settings)


def test_the_wrong_kind_of_model_is_refused(clip):
    with pytest.raises(UserError, match="is a clip model"):
        plan(t5=clip)
    with pytest.raises(UserError, match="three numbers"):
        EmbedConfig(background=(0, 0))
