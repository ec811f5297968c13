"""A model whose images are not square, through the commands, a server and the playground."""

import base64
import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from models.tasks import TASKS
from tasks import load_bundle
from tasks.inference.playground.handlers import Question, answer
from tasks.inference.playground.model_cache import OpenModel
from tasks.inference.publishing.export import export_model
from tests.flows.support import BRIEF
from tests.in_process import InProcess
from tests.stored.make_home import PROMPT, write_images
from tests.support import tessera_json_here

MODEL = "models:/oblong/1"
SIZE = (24, 16)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Trains the model, and gives an image and a mask of its left half, in other proportions."""
    folder = tmp_path_factory.mktemp("oblong")
    write_images(folder / "images")
    changes = [*BRIEF, "data.image_size=16", "data.image_width=24", "evaluate.task_samples=2"]
    changes += [f"dalle.tasks.{task}=1" for task in TASKS]
    with pytest.MonkeyPatch.context() as patch:
        InProcess(patch).run("smoke", folder / "images", "oblong", changes)
    with Image.open(folder / "images" / "0.png") as image:
        image.resize((40, 40)).save(folder / "image.png")
    mask = Image.new("L", (40, 40))
    mask.paste(255, (0, 0, 20, 40))
    mask.save(folder / "mask.png")
    return folder / "image.png", folder / "mask.png"


@pytest.fixture(scope="module")
def bundle(files):
    return load_bundle(MODEL, "cpu")


def decoded(text):
    return Image.open(io.BytesIO(base64.b64decode(text.rpartition(",")[2])))


def test_the_commands_draw_edit_and_upscale_it(bundle, files, tmp_path):
    image, mask = files

    def drawn(command, *arguments):
        result = tessera_json_here(command, MODEL, *arguments, "--device", "cpu", "--out", tmp_path)
        assert (tmp_path / result["sheet"]).exists()
        return Image.open(tmp_path / result["images"][0]["file"])

    assert drawn("generate", PROMPT).size == SIZE
    traced = drawn("generate", PROMPT, "--edges", image)
    assert np.array_equal(traced, bundle.generate(PROMPT, edges=image)[0])
    edited = np.asarray(drawn("generate", PROMPT, "--image", image, "--mask", mask))
    is_kept = edited == bundle.reader.pixels(image)
    assert is_kept[:, 12:].all() and not is_kept[:, :12].all()
    assert drawn("upscale", image).size == (48, 32)
    assert drawn("upscale", image, "--mode", "low-level").size == SIZE


def test_the_served_model_takes_every_column_and_parameter(bundle, files, tmp_path):
    import mlflow.pyfunc

    export_model(MODEL, tmp_path)
    served = mlflow.pyfunc.load_model(str(tmp_path))
    image, mask = files
    image_text, mask_text = (base64.b64encode(each.read_bytes()).decode() for each in files)

    def drawn(row, **params):
        reply = served.predict(pd.DataFrame([{"prompt": PROMPT} | row]), params)
        return np.stack([decoded(each) for each in reply["image"]])

    row = {"init_image": image_text, "mask_image": mask_text, "negative_prompt": "a", "seed": 2}
    settings = {"best_of": 3, "strength": 1.0, "guidance": 2.0, "top_k": 5, "top_p": 0.9}
    expected = bundle.generate(
        PROMPT, 2, seed=2, image=image, mask=mask, negative_prompt="a", **settings
    )
    assert np.array_equal(drawn(row, count=2, **settings), np.stack(expected))
    greedy = bundle.generate(PROMPT, temperature=0)  # Here 0 is a value, and not "unset".
    assert np.array_equal(drawn({}, temperature=0.0), np.stack(greedy))
    upscaled = drawn({"input_image": image_text}, task="upscale")
    assert np.array_equal(upscaled, np.stack(bundle.upscale(image, PROMPT)))


def test_the_playground_shows_both_sides_and_takes_no_path_for_an_image(bundle, files):
    model = OpenModel(MODEL, "cpu")
    upload = {"name": "a.png", "content": base64.b64encode(files[0].read_bytes())}

    def tiles(tab, **fields):
        return answer(tab, model, Question(model=MODEL, prompt=PROMPT, **fields)).tiles

    labels = [each.label for each in tiles("upscale", files=[upload], mode="low-level")]
    assert labels == ["Input, 12 by 8 px", "Upscaled, 24 by 16 px"]
    across = [{"points": [(0, 0.5), (1, 0.5)], "width": 0.2}]
    edges, _ = tiles("edges", strokes=across)
    assert np.asarray(decoded(edges.url)).sum(1).tolist() == [0] * 8 + [24 * 255] + [0] * 7
    assert {decoded(each.url).size for each in tiles("edit", files=[upload], strokes=across)} == {
        SIZE
    }
    (plain,) = tiles("draw", edges=str(files[0]))
    assert np.array_equal(decoded(plain.url), bundle.generate(PROMPT)[0])
