"""What is refused before any image is read. The runs here have a source that does not exist."""

import json
import shutil

import diffusers
import pytest

from infra.errors import UserError
from models.errors import ModelError
from tasks import load_bundle
from tasks.artifacts.stored_models import find_model


@pytest.fixture
def refusal(in_process, tmp_path):
    def run(folder, *changes):
        changes = [f"dalle.init=hf:{folder}", "data.image_size=64", *changes]
        with pytest.raises((UserError, ModelError)) as caught:
            in_process.run("lora", tmp_path / "absent", "refused", changes, "train_dalle")
        return str(caught.value)

    return run


def edited(folder, copy, file="model_index.json", **changes):
    shutil.copytree(folder, copy)
    (copy / file).write_text(json.dumps(json.loads((copy / file).read_text()) | changes))
    return copy


def test_an_unknown_pipeline_is_named_with_those_that_are_known(folder_of, refusal, tmp_path):
    other = edited(folder_of("sdxl"), tmp_path / "a", _class_name="StableDiffusionPipeline")
    assert "is a StableDiffusionPipeline. The pipelines" in refusal(other)
    assert find_model(f"hf:{other}").autoencoder.latents.channels == 4  # It serves in vae.reuse.
    shutil.rmtree(other / "vae")
    assert "Flux2KleinPipeline, StableDiffusionXLPipeline" in refusal(other)


def test_a_distilled_base_draws_and_names_the_one_to_train_on(folder_of, refusal, tmp_path):
    klein = edited(folder_of("klein"), tmp_path / "a", is_distilled=True)
    turbo = edited(folder_of("z_image"), tmp_path / "b", "scheduler/scheduler_config.json", shift=3)
    named = shutil.copytree(folder_of("sdxl"), tmp_path / "sdxl-turbo")
    assert "dalle.init=hf:black-forest-labs/FLUX.2-klein-base-4B" in refusal(klein)
    assert "dalle.init=hf:Tongyi-MAI/Z-Image." in refusal(turbo)
    assert "is distilled" in refusal(named)
    assert "absent" in refusal(turbo, "dalle.model.allow_distilled=true")
    sampling = load_bundle(f"hf:{turbo}", "cpu").sampling
    assert (sampling.guidance, sampling.steps) == (1, 8)


def test_a_model_that_will_not_fit_is_refused(folder_of, refusal, tmp_path):
    config = "transformer/config.json"
    huge = edited(folder_of("klein"), tmp_path / "a", config, num_attention_heads=2**14)
    assert "Training the generator needs about" in refusal(huge)


def test_what_xla_cannot_train_is_refused_by_name(folder_of, refusal):
    for name, noun in {"sdxl": "XL", "z_image": "Z-Image", "qwen_image": "Qwen-Image"}.items():
        assert f"{noun} model runs on GPUs" in refusal(folder_of(name), "compute.device=xla")
    klein = folder_of("klein"), "compute.device=xla", "data.image_size=64"
    assert "absent" in refusal(*klein)
    assert "no weights in fp8 or nf4" in refusal(*klein, "dalle.train.frozen_weights=nf4")


def test_a_missing_component_is_named(folder_of, refusal, tmp_path):
    copy = shutil.copytree(folder_of("sdxl"), tmp_path / "a")
    for path in (copy / "text_encoder_2").glob("model*"):
        path.unlink()
    assert "has no text_encoder_2/model.safetensors" in refusal(copy)
    assert find_model(f"hf:{copy}").autoencoder.latents.channels == 4  # It serves in vae.reuse.


def test_sdxl_with_another_kind_of_noise_schedule_is_not_tuned(folder_of, refusal, tmp_path):
    copy = shutil.copytree(folder_of("sdxl"), tmp_path / "a")
    diffusers.EDMEulerScheduler().save_pretrained(copy / "scheduler")
    assert "not trained with SDXL's noise schedule" in refusal(copy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("data.image_size=72", "multiples of 16"),
        ("dalle.tasks.image_to_text=1", "cannot learn to caption"),
        ("dalle.text.encoder=google-t5/t5-small", "has its own text encoder"),
        ("dalle.text.max_tokens=600", "from 8 to 512"),
        ("dalle.model.width=64", "has no setting dalle.model.width"),
        ("vae.train.frozen_weights=fp8", "frozen_weights is for"),
    ],
)
def test_a_setting_that_it_cannot_take_is_refused(folder_of, refusal, change, message):
    assert message in refusal(folder_of("z_image"), change)
