"""`make gpu-check`, rehearsed on the CPU with only the packages that it may count on."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from benchmarks.gpu_check.__main__ import main

ABSENT = (
    "pic_scale",
    "cloudpickle",
    "prefect",
    "ray",
    "mlflow",
    "pydantic",
    "tenacity",
    "ijson",
    "braceexpand",
    "cramjam",
    "pyarrow",
)


@pytest.mark.slow
def test_the_rehearsal_writes_its_figures_and_a_sample_sheet(tmp_path):
    for name in ABSENT:
        (tmp_path / f"{name}.py").write_text("raise ImportError('A GPU machine may lack this.')")
    path = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])
    command = [
        sys.executable,
        "-m",
        "benchmarks.gpu_check",
        "--rehearse",
        "--out",
        tmp_path / "out",
    ]
    ended = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path}, cwd=Path(__file__).parents[2]
    )
    assert ended.returncode == 0, [each.read_text() for each in tmp_path.glob("out/*.log")]
    results = {each.stem: json.loads(each.read_text()) for each in tmp_path.glob("out/*.json")}
    assert {each["device"] for each in results.values()} == {"a rehearsal on the CPU"}
    for part, count in {"correctness": 22, "resuming": 2, "compiling": 1}.items():
        assert f" {count} passed" in results[part]["last_line"]
    written = sorted(results, key=lambda part: (tmp_path / f"out/{part}.json").stat().st_mtime)
    assert written[:4] == ["correctness", "resuming", "memory", "train-1b"]
    memory = results["memory"]["transformer"]
    assert memory["planned_gib"].keys() == memory["measured_gib"].keys()
    assert memory["measured_gib"]["step"] > 0
    assert results["train-1b"]["ours"] > 0 < results["sample-1b"]["ours"]
    assert results["training"]["vae"]["last_loss"] < results["training"]["vae"]["first_loss"]
    assert Image.open(tmp_path / "out" / "samples.png").width > 100


@pytest.mark.slow
def test_a_part_whose_library_is_absent_is_skipped_by_name(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(["train-1b", "memory", "--rehearse", "--out", str(tmp_path)]) == 0
    results = {each.stem: json.loads(each.read_text()) for each in tmp_path.glob("*.json")}
    assert results["train-1b"]["skipped"] == "it needs transformers"
    assert results["memory"]["passed"]
