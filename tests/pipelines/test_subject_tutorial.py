"""Every command and program in the tutorial for a subject, in order, on a tiny klein.

The commands run in this process. Only the base, the judges, the device and the sizes differ.
"""

import contextlib
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors import safe_open
from typer.testing import CliRunner

from flows.cli import app
from tests.pipelines import test_subject

PAGE = (Path(__file__).parents[2] / "docs" / "tutorials" / "subject.md").read_text()
NAME = "tutorial-dog"

brief = test_subject.brief


def blocks(language, changes):
    text = PAGE
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, new)
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)


def type_command(words, settings):
    if words[0] != "tessera":
        return subprocess.check_output(words, text=True)
    if words[1] in ("plan", "run"):
        words = words + [word for each in settings for word in ("--set", each)]
    result = CliRunner().invoke(app, words[1:], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def distance(first, second):
    return np.abs(np.asarray(first, int) - np.asarray(second, int)).max()


@pytest.mark.slow
def test_it_leads_from_a_folder_to_an_adapter_that_diffusers_draws_with(
    brief, folder_of, in_process, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("infra.services.embedded.prefect_api", contextlib.nullcontext)
    photos = test_subject.photos(tmp_path / "my-dog")
    Image.open(photos / "0.png").save(photos / "copy.jpg", quality=95)
    Image.new("RGB", (32, 32)).save(photos / "black.png")
    loras = tmp_path / "ComfyUI" / "models" / "loras"
    loras.mkdir(parents=True)
    settings = [each for each in brief if not each.startswith("data.trigger")]
    settings.append(f"storage={tmp_path / 'storage'}")

    script = "".join(blocks("sh", {"rex": NAME, "--step 1080": "--step 6"})).replace("\\\n", "")
    said = "".join(type_command(shlex.split(line), settings) for line in script.splitlines())

    assert "copy.jpg" in said and "black.png" in said
    assert f"models:/{NAME}/1 (now the champion)" in said
    assert Path(re.search(r"Report: +(.+)", said)[1]).exists()
    assert re.search(rf"Step 6 is (models:/{NAME}/\d)\. The champion is \1\.", said)
    assert "5 to train on" in (tmp_path / NAME / "README.md").read_text()
    with safe_open(loras / f"{NAME}.safetensors", "pt") as file:
        assert file.metadata()["modelspec.trigger_phrase"] == "sks dog"

    changes = {
        "rex": NAME,
        "black-forest-labs/FLUX.2-klein-base-4B": str(folder_of("klein")),
        "bfloat16": "float32",
        '"cuda"': '"cpu"',
        "1024": "32",
        '"num_inference_steps": 50': '"num_inference_steps": 2, "max_sequence_length": 48',
    }
    (program,) = blocks("python", changes)
    ours = Image.open(min((tmp_path / "samples").glob("*.png")))
    exec(program, {})
    assert distance(Image.open("moon.png"), ours) <= 1
    exec(re.sub(r".*load_lora_weights.*", "", program), {})
    assert distance(Image.open("moon.png"), ours) > 1
