"""A batch does only the parts that are missing, and finds those that format 2 finished."""

import inspect
import json
from pathlib import Path

import pytest

from flows.batch import batch
from infra import storage
from models.errors import ModelError
from models.request import SETTINGS
from tests.generation.conftest import IMAGE, MASK

PROMPTS = "a red circle\na blue square"
# The folder of each request's first part, as the release e91b9ab named it.
RELEASED = {
    "plain": ({"prompts": PROMPTS}, "cfd9ea5c160e/00000-4f53cda1"),
    "sampling": (
        {"prompts": PROMPTS, "n": 2, "seed": 3, "guidance": 2.0, "top_k": 0, "steps": 16},
        "bf5439f3ed48/00000-4f53cda1",
    ),
    "edges": (
        {"prompts": PROMPTS, "edges": IMAGE, "best_of": 2, "batch_size": 4},
        "f39b4b7ce5b8/00000-8400b10d",
    ),
    "edit": (
        {"prompts": PROMPTS, "image": IMAGE, "mask": MASK, "strength": 1.0, "negative_prompt": "a"},
        "16fa2698e7d8/00000-71adb539",
    ),
    "upscale": (
        {"prompts": f"a\t{IMAGE}", "task": "upscale", "mode": "low-level"},
        "47050b2193c6/00000-8400b10d",
    ),
    "caption": (
        {"prompts": f"{IMAGE}\nmemory://batches/lost.png", "task": "caption"},
        "0932d0dabd79/00000-8400b10d",
    ),
}


@pytest.mark.parametrize("name", RELEASED)
def test_a_part_has_the_folder_that_it_had_in_format_2(model, in_process, tmp_path, name):
    arguments, folder = RELEASED[name]
    batch(model, out=str(tmp_path), **arguments)
    assert (tmp_path / folder / "manifest.jsonl").exists()


def test_a_rerun_makes_only_unfinished_parts_and_those_whose_image_changed(
    model, in_process, tmp_path, monkeypatch
):
    files = [tmp_path / f"{number}.png" for number in range(3)]
    for file in files:
        file.write_bytes(storage.read_bytes(IMAGE))

    def run():
        lines = "\n".join(map(str, files))
        return batch(model, lines, str(tmp_path / "out"), "caption", part_size=1)

    out = Path(run()["uri"])
    next(out.glob("00000-*/manifest.jsonl")).unlink()
    files[2].write_bytes(b"no longer an image")
    metrics = run()["metrics"]
    assert (metrics["computed_parts"], metrics["errors"]) == (2, 1)
    rows = map(json.loads, (out / "manifest.jsonl").read_text().splitlines())
    assert [row["inputs"] for row in rows] == [[str(file)] for file in files]

    monkeypatch.delattr("infra.runtime.mapping.map_on_this_machine")  # No worker may start.
    assert run()["metrics"]["computed_parts"] == 0


def test_the_flow_takes_every_setting_with_the_requests_default():
    parameters = inspect.signature(batch.fn).parameters
    for name, setting in SETTINGS.items():
        assert parameters[name].default == setting.default


def test_a_setting_of_another_task_is_refused_by_name(model, in_process, tmp_path):
    with pytest.raises(ModelError, match="best_of is for generate alone"):
        batch(model, f"a\t{IMAGE}", str(tmp_path), "upscale", best_of=2)
