"""A model that is fine-tuned for every task, and the commands that use it."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from infra.storage.manifest import Manifest
from tasks import load_bundle
from tasks.artifacts.stored_models import find_model
from tasks.stages.train_dalle.config import DalleSettings
from tasks.stages.train_dalle.parents import inherit
from tasks.stages.train_vae.config import VaeSettings
from tests.support import tessera, tessera_here, tessera_json, tessera_json_here

MODEL = "models:/multi@champion"


@pytest.fixture(scope="module")
def bundle(multi):
    return load_bundle(MODEL)


def listed(folder):
    return [json.loads(line) for line in (folder / "manifest.jsonl").read_text().splitlines()]


def test_fine_tuning_keeps_the_parents_parts_and_goes_on_from_its_weights(first, multi):
    parent, child = (find_model(f"models:/multi/{n}") for n in (1, 2))
    for name in ("vae-00000.safetensors", "tokenizer.json"):
        assert child.files[name].sha256 == parent.files[name].sha256
    assert child.spec.config.width == 64
    assert child.spec.config.condition_norm

    def first_loss(result):
        return json.loads(
            Manifest.load(result["stages"]["train_dalle"]["uri"]).files["curves.json"].read()
        )[0]["image_loss"]

    assert first_loss(multi.result) < first_loss(first.result) - 0.5


def test_a_parents_tasks_are_still_practised(multi, tmp_path):
    _, settings = inherit(VaeSettings(), DalleSettings(init=MODEL), str(tmp_path))
    assert list(settings.tasks.shares().values()) == pytest.approx([0.69, 0.1, 0.1, 0.1], abs=0.01)


def test_evaluation_has_figures_and_a_sheet_for_each_task(multi):
    evaluation = Manifest.load(multi.result["stages"]["evaluate"]["uri"])
    tasks = ["image_to_text", "super_resolution", "edges_to_image"]
    metrics = ["caption_word_f1", "rank_accuracy", "upscale_psnr", "seam_ratio", "edge_f1"]
    assert {*metrics, *(f"{task}_loss" for task in tasks)} <= evaluation.metrics.keys()
    assert {f"{task}.png" for task in tasks} <= evaluation.files.keys()


def test_caption_and_rank_keep_each_images_place(bundle, images):
    files = [images / "0.png", images / "captions.jsonl", images / "9.png"]
    result = tessera("caption", MODEL, *files, "--json", status=2)
    one, other = bundle.caption(files[::2])
    assert json.loads(result.stdout)["captions"] == [one, None, other]
    assert "captions.jsonl: Cannot read the image: not an image" in result.stderr
    scores = tessera_json("rank", MODEL, "a red circle", *files)["scores"]
    assert (scores[1], scores) == (None, pytest.approx(bundle.rank("a red circle", files)))


def test_upscale_from_a_file_with_ids(bundle, images, tmp_path):
    (tmp_path / "q.tsv").write_text(f"../x\ta red circle\t{images}/0.png\n")
    tessera(
        "upscale", MODEL, "--prompts", tmp_path / "q.tsv", "--seed", 3, "--out", tmp_path / "out"
    )
    (row,) = listed(tmp_path / "out")
    assert row["file"] == "x/00000-a-red-circle.png"
    expected = bundle.upscale(images / "0.png", "a red circle", seed=3)[0]
    assert expected.size == (64, 64)
    assert np.array_equal(Image.open(tmp_path / "out" / row["file"]), expected)


def test_the_interactive_loop_survives_a_bad_line(bundle, images, tmp_path):
    options = ["--edges", images / "0.png", "--best-of", 3, "--out", tmp_path]
    result = tessera("generate", MODEL, "-i", *options, input="a\tb\tc\n\na red circle\n")
    assert "Expected [ID<tab>]TEXT" in result.stderr
    (row,) = listed(tmp_path)
    (expected,) = bundle.generate("a red circle", best_of=3, edges=images / "0.png")
    assert np.array_equal(Image.open(tmp_path / row["file"]), expected)
    assert row["score"] == pytest.approx(expected.info["score"])


def test_a_missing_task_is_refused(multi, images):
    error = tessera_here("caption", "models:/multi/1", images / "0.png", status=2).stderr
    assert "dalle.tasks.image_to_text=1" in error


def test_a_batch_on_workers_resumes_and_equals_the_bundle(bundle, tmp_path):
    prompts = [f"a red circle {n}" for n in range(7)]
    (tmp_path / "p.txt").write_text("\n".join(prompts))
    arguments = ["batch", MODEL, tmp_path / "p.txt", tmp_path / "out", "-n", 2, "--part-size", 3]
    out = Path(tessera_json(*arguments)["uri"])
    next(out.glob("00001-*/manifest.jsonl")).unlink()  # As if it was killed in that part.
    assert tessera_json_here(*arguments)["metrics"]["computed_parts"] == 1
    found = np.stack([Image.open(out / row["file"]) for row in listed(out)])
    # A worker has one thread, and convolutions round differently with another number of them.
    assert np.abs(found.astype(int) - np.stack(bundle.generate(prompts, 2))).max() <= 1


def test_an_export_has_a_card_and_draws_the_same(bundle, tmp_path):
    tessera("models", "export", MODEL, tmp_path)
    _, header, card = (tmp_path / "README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(header)["pipeline_tag"] == "text-to-image"
    assert "| Caption gain |" in card
    suffixes = {path.suffix or path.name for path in tmp_path.iterdir()}
    for_mlflow = {"MLmodel", "code", ".txt", ".yaml"}
    assert suffixes == {".json", ".safetensors", ".md", ".png"} | for_mlflow
    assert np.array_equal(load_bundle(tmp_path).generate("a")[0], bundle.generate("a")[0])
    listed = [line.split("  ")[0] for line in tessera("models", "list").stdout.splitlines()]
    assert listed[listed.index("models:/multi/2 @champion") + 1] == "models:/multi/1"


def test_a_batch_whose_workers_cannot_read_its_image_names_the_file(multi, tmp_path):
    (tmp_path / "p.txt").write_text("a red circle")
    arguments = ["batch", MODEL, tmp_path / "p.txt", tmp_path / "out"]
    error = tessera_here(*arguments, "--edges", tmp_path / "lost.png", status=2).stderr
    assert "lost.png: There is no such file." in error
