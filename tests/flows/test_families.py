"""Each family refuses what it cannot use, by name and before any work."""

import json
from pathlib import Path

import numpy as np
import pytest

from flows.config import load_config
from infra.errors import UserError
from infra.storage.manifest import Manifest

IGNORED_BEFORE = [
    "attention_dropout=0.1",
    "z_loss=0.1",
    "sandwich_norm=true",
    "caption_modulation=true",
]


@pytest.mark.parametrize("setting", IGNORED_BEFORE)
def test_a_flow_model_refuses_a_transformers_setting(setting):
    name = f"dalle.model.{setting.partition('=')[0]}"
    with pytest.raises(UserError, match=f"flow model has no setting {name}"):
        load_config("flow", overrides=[f"dalle.model.{setting}"])


def test_a_transformer_refuses_a_flow_models_setting():
    with pytest.raises(UserError, match=r"transformer has no setting dalle\.model\.patch_size"):
        load_config("small", overrides=["dalle.model.patch_size=2"])


def test_a_recipe_for_another_family_can_be_built_on():
    assert load_config("small").dalle.model.caption_modulation
    changes = ["dalle.model.type=flow", "dalle.tasks.image_to_text=0"]
    model = load_config("small", overrides=changes).dalle.model
    assert model.type == "flow"
    assert not hasattr(model, "caption_modulation")


def test_a_config_that_format_2_stored_with_its_run_loads():
    stored = Path(__file__).parents[1] / "stored" / "format-2-flow-config.json"
    assert json.loads(stored.read_text())["dalle"]["model"]["z_loss"] == 0.5
    assert load_config(str(stored)).dalle.model.type == "flow"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["vae.model.levels=[64,64,64,64,64]"], "levels"),
        (["vae.model.levels=[1000,1000,1000,1000]"], "levels give 1,000,000,000,000 codes"),
        (
            ["dalle.model.type=flow", "vae.model.type=pixels", "dalle.model.patch_size=5"],
            "patch_size",
        ),
        (
            [
                "data.image_size=15",
                "vae.model.type=pixels",
                "dalle.model={type: flow, patch_size: 3}",
                "dalle.tasks.super_resolution=1",
            ],
            "cannot be halved",
        ),
        (["data.image_width=30"], r"data\.image_width is 30"),
        (["vae.model.type=pixels"], "flow"),
    ],
)
def test_a_model_that_could_not_work_is_refused_at_once(in_process, images, settings, message):
    with pytest.raises(UserError, match=message):
        in_process.run("smoke", images, overrides=settings)
    assert not in_process.jobs


def test_pixels_are_stored_as_bytes(in_process, images):
    settings = ["vae.model.type=pixels", "dalle.model.type=flow"]
    result = in_process.run("smoke", images, "bytes", settings, "encode")
    files = Manifest.load(result["stages"]["encode"]["uri"]).files
    latents = np.load(files["train/00000.npy"].url)
    assert (latents.dtype, latents.shape[1:]) == (np.uint8, (32, 32, 3))
