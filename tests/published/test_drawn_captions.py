"""Wherever a model draws a training caption in place of a prompt, it says which."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from flows.batch import batch
from models.text import anchors
from tasks import load_bundle
from tasks.inference.origins import origin_of
from tasks.inference.playground.handlers import Question, answer
from tasks.inference.playground.model_cache import OpenModel
from tasks.inference.publishing.export import export_model
from tests.in_process import InProcess
from tests.published.test_finetuning import BRIEF, TINY_OWN
from tests.support import tessera_here

LABELS = ["red", "green square", "a blue circle"]
PROMPT = "zebra crossing"
MODEL = "models:/labels/1"
_ARCHIVE = Path(__file__).parents[1] / "stored" / "format-2-published-home.tar.xz"


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """Trains on three labels, through a small SigLIP."""
    folder = tmp_path_factory.mktemp("labels")
    shutil.unpack_archive(_ARCHIVE, folder, filter="data")
    listing = folder / "images" / "captions.jsonl"
    rows = [json.loads(line) for line in listing.read_text().splitlines()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TESSERA_HOME", str(folder / "own-home"))
        pipeline = InProcess(patch)

        def train(name, labels, *changes):
            labelled = [row | {"caption": labels[n % len(labels)]} for n, row in enumerate(rows)]
            listing.write_text("".join(json.dumps(row) + "\n" for row in labelled))
            changes = [*BRIEF, *TINY_OWN, f"dalle.text.encoder={folder}/models/siglip", *changes]
            return pipeline.run("smoke", folder / "images", name, changes)["model"]

        train("labels", LABELS, "dalle.tasks={super_resolution: 1, image_to_text: 1}")
        yield train


@pytest.fixture(scope="module")
def caption(train):
    """The one label for which the model draws the very pixels that it draws for the prompt."""
    bundle = load_bundle(MODEL, "cpu")
    drawn = {text: np.stack(bundle.generate(text, 8, guidance=9)) for text in [PROMPT, *LABELS]}
    (same,) = [label for label in LABELS if np.array_equal(drawn[label], drawn[PROMPT])]
    return same


def test_python_says_it_in_each_images_info_also_without_the_data(caption, tmp_path):
    export_model(MODEL, tmp_path / "exported")
    for model in (MODEL, tmp_path / "exported"):
        bundle = load_bundle(model, "cpu")
        images = bundle.generate([PROMPT, LABELS[0], ""], 2, best_of=3)
        assert [each.info.get("drawn_caption") for each in images] == [caption] * 2 + [None] * 4
        assert bundle.upscale(images[0], PROMPT)[0].info["drawn_caption"] == caption
        assert bundle.reading(f" {LABELS[1]} ") == {}


def test_generate_says_it_in_its_output_the_png_and_the_manifest(caption, tmp_path):
    arguments = ["generate", MODEL, PROMPT, LABELS[0], "--out", tmp_path]
    result = tessera_here(*arguments, "--json")
    assert f'reads this prompt as "{caption}"' in " ".join(result.stderr.split())
    replaced, own = json.loads(result.stdout)["images"]
    listed = json.loads((tmp_path / "manifest.jsonl").read_text().splitlines()[0])
    for record in (replaced, listed, origin_of(tmp_path / replaced["file"])):
        assert (record["prompt"], record["drawn_caption"]) == (PROMPT, caption)
    assert "drawn_caption" not in own
    negative = ["generate", MODEL, LABELS[0], "--negative-prompt", PROMPT, "--out", tmp_path]
    assert f'Note on "{PROMPT}"' in tessera_here(*negative).stderr
    assert "reads" not in tessera_here("rank", MODEL, PROMPT, tmp_path / own["file"]).stderr


def test_a_batch_lists_and_counts_them(caption, tmp_path):
    result = batch(MODEL, f"{PROMPT}\n{LABELS[0]}", str(tmp_path), n=2)
    rows = map(json.loads, Path(result["uri"], "manifest.jsonl").read_text().splitlines())
    assert [row.get("drawn_caption") for row in rows] == [caption] * 2 + [None] * 2
    assert result["metrics"]["replaced"] == 2


def test_a_served_model_says_it_in_a_column_that_is_otherwise_absent(
    caption, tmp_path, monkeypatch
):
    import mlflow.pyfunc

    export_model(MODEL, tmp_path)
    served = mlflow.pyfunc.load_model(str(tmp_path))
    assert {"drawn_caption", "nearest_caption"} <= set(
        served.metadata.get_output_schema().input_names()
    )

    def predict(*prompts):
        return served.predict(pd.DataFrame({"prompt": prompts}))

    assert list(predict(PROMPT, LABELS[0])["drawn_caption"]) == [caption, None]
    assert list(predict(LABELS[0]).columns) == ["prompt", "seed", "image"]

    # No prompt is sure to lie between the labels of a random encoder, so its states are put there.
    frozen = sys.modules[served.loader_module.replace(".pyfunc", ".models.text.frozen")]
    encode = frozen.FrozenEncoder.__call__

    def between_labels(encoder, texts):
        first, second = encode(encoder, LABELS[:2])
        return [0.7 * first + 0.3 * second]

    monkeypatch.setattr(frozen.FrozenEncoder, "__call__", between_labels)
    reply = predict("a blend", PROMPT)  # The states of the second are remembered.
    assert list(reply["nearest_caption"]) == [LABELS[0], None]
    assert list(reply["drawn_caption"]) == [None, caption]


def test_the_playground_says_it(caption):
    found = answer("draw", OpenModel(MODEL, "cpu"), Question(model=MODEL, prompt=PROMPT))
    assert f'reads this prompt as "{caption}"' in found.notes[0]


def test_a_child_can_name_its_parents_captions(train, caption):
    child = train("child", [LABELS[0]], f"dalle.init={MODEL}", "promote.accept_data_change=true")
    assert load_bundle(child, "cpu").reading(PROMPT) == {"drawn_caption": caption}


def test_a_blend_and_a_sequence_of_states_are_told_from_a_replacement():
    states = np.random.default_rng(0).standard_normal((8, 160), np.float32)
    few, names = anchors.Anchors(states[:4]), anchors.names_of(states[:4])
    captions = {"first": names[:2], "second": names[2:]}
    far = states[:4] + 2 * states[4:]

    def read(prompt, captions=captions):
        reading = few.reading(prompt, names, captions)
        return reading and reading.as_json()

    assert read(states[:2]) is None
    assert read(far[2:]) == {"drawn_caption": "second"}
    assert read(far[1:]) == {"nearest_caption": "second"}
    assert read(states[:1] + 0.5 * states[2:3]) == {"nearest_caption": "first"}
    assert read(far[:1], {}) == {"drawn_caption": None}
