"""A model prepares its inputs as its own training data were prepared, whatever it started from."""

import base64
import io

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from infra.errors import UserError
from infra.images import ImagePolicy, encode_png, load_image
from tasks import load_bundle
from tasks.artifacts.stored_models import find_model
from tasks.data.shards import ShardSet
from tasks.inference.publishing.export import export_model
from tests.in_process import InProcess

CONFIG = """
data: {eval_fraction: 0.2}
vae:
  model: {stages: [[1, 8]], levels: [5, 5, 5]}
  train: {steps: 10, batch_size: 8}
  min_code_usage: 0
dalle:
  model: {width: 16, num_layers: 1, num_heads: 1}
  text: {vocab_size: 300}
  train: {steps: 2, batch_size: 8}
evaluate: {samples_per_prompt: 1, prompts: [a red circle], task_samples: 2}
promote: {when: always}
"""
PARENTS = ImagePolicy(8, 3, "pad", (0, 0, 255))
WIDE = encode_png(np.random.default_rng(0).integers(256, size=(8, 24, 3), dtype=np.uint8))


@pytest.fixture(scope="module")
def run(images, tmp_path_factory):
    """Runs a config that has no image settings. The model "parent" has those of `PARENTS`."""
    folder = tmp_path_factory.mktemp("image-settings")
    (folder / "plain.yaml").write_text(CONFIG)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TESSERA_HOME", str(folder / "home"))
        pipeline = InProcess(patch)

        def run(name, *changes):
            return pipeline.run(folder / "plain.yaml", images, name, changes)

        run("parent", "data={image_size: 8, fit: pad, background: [0, 0, 255]}")
        yield run


@pytest.mark.parametrize("start", ["dalle.init=models:/parent/1", "vae.reuse=models:/parent-vae/1"])
@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("{}", PARENTS),
        ("{image_size: 8}", PARENTS),
        ("{fit: crop}", ImagePolicy(8, 3, "crop", (0, 0, 255))),
        ("{background: [255, 255, 255]}", ImagePolicy(8, 3, "pad", (255, 255, 255))),
    ],
)
def test_what_is_set_holds_and_the_rest_is_inherited(run, start, given, wanted):
    result = run("child", start, f"data={given}")
    assert ShardSet.open(result["stages"]["shard"]["uri"]).policy == wanted
    assert find_model(result["model"]).policy == wanted


def test_the_new_model_reads_an_image_by_its_own_fit_also_when_served(run, tmp_path):
    model = run("cropping", "dalle.init=models:/parent/1", "data.fit=crop")["model"]
    cropped = load_image(WIDE, ImagePolicy(8))
    mask = np.zeros((8, 24, 3), np.uint8)
    mask[:, 12:] = 255
    (drawn,) = load_bundle(model, "cpu").generate("a red circle", image=WIDE, mask=mask)
    row = {"init_image": WIDE, "mask_image": encode_png(mask)}
    row = {name: base64.b64encode(file).decode() for name, file in row.items()}
    export_model(model, tmp_path / "served")
    answer = mlflow.pyfunc.load_model(tmp_path / "served").predict(
        pd.DataFrame([row | {"prompt": "a circle"}])
    )
    served = Image.open(io.BytesIO(base64.b64decode(answer["image"][0])))
    for image in (drawn, served):  # The half that is kept is the input as the model read it.
        assert np.array_equal(np.asarray(image)[:, :4], cropped[:, :4])


def test_a_champion_hands_its_settings_on_and_the_rerun_is_cached(run):
    first = run("parent", "dalle.init=champion", "seed=1")
    assert find_model(first["model"]).policy == PARENTS
    assert run("parent", "dalle.init=champion", "seed=1")["model"] == first["model"]


@pytest.mark.parametrize("change", ["data.image_size=16", "data.channels=1"])
def test_a_setting_that_the_weights_cannot_take_is_refused(run, change):
    with pytest.raises(UserError, match=r"set data\.image_size=8 and data\.channels=3"):
        run("refused", "dalle.init=models:/parent/1", change)
