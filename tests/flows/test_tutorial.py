"""Every command in the nightly tutorial, in order, as someone with an empty home types it.

Only the sizes differ: there are a few drawings in place of the photographs, and a few steps.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml
from PIL import Image

from tasks.demo import shapes
from tests.devices.support import free_port
from tests.support import TESSERA, hub_model

DOCS = Path(__file__).parents[2] / "docs"
SERVERS = ("tessera serve", "tessera up")
READY = "Ctrl-C stops it"
"""What each of those commands prints once it is ready. They keep running."""


def blocks(language, page="tutorials/nightly.md"):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (DOCS / page).read_text())


def write_project(folder):
    for number, pair in enumerate(shapes.TRAINED[::4]):
        (place := folder / ("photos" if number else "new-photos")).mkdir(exist_ok=True)
        Image.fromarray(shapes.draw(*pair, 24, 24, 15)).save(place / f"IMG_{number}.jpg")
    (config,) = map(yaml.safe_load, blocks("yaml"))
    files = "*.json", "*.txt", "*.jinja", "model.safetensors"
    config["curate"]["captioner"] = str(hub_model(config["curate"]["captioner"], files))
    config["curate"]["caption_tokens"] = 4
    config["dalle"] = {"train": {"steps": 4, "batch_size": 4}}
    config["evaluate"] = {"samples_per_prompt": 1}
    config["promote"] = {"when": "always", "min_caption_gain": None}
    (folder / "fruit.yaml").write_text(yaml.safe_dump(config))


@contextlib.contextmanager
def shell(script, log, **options):
    with (
        log.open("w") as output,
        subprocess.Popen(
            ["bash", "-eo", "pipefail", "-c", script],
            stdout=output,
            stderr=output,
            start_new_session=True,
            **options,
        ) as process,
    ):
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.slow
def test_the_tutorial_leads_from_uncaptioned_images_to_a_served_model_that_retrains(tmp_path):
    home, project = tmp_path / "home", tmp_path / "project"
    home.mkdir()
    project.mkdir()
    write_project(project)
    ours = ("TESSERA_HOME", "PREFECT_", "MLFLOW_TRACKING")
    env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    env |= {"HOME": str(home), "PATH": f"{Path(TESSERA).parent}{os.pathsep}{env['PATH']}"}
    prefect, served, said = free_port(), free_port(), ""
    ports = {"4200": prefect, "8000": served}
    ports["tessera up"] = f"tessera up --prefect-port {prefect} --mlflow-port {free_port()}"

    with contextlib.ExitStack() as running:
        for number, block in enumerate(blocks("sh")):
            script = re.sub("|".join(ports), lambda match: str(ports[match[0]]), block)
            log = tmp_path / f"{number}.log"
            process = running.enter_context(shell(script, log, cwd=project, env=env))
            if block.startswith(SERVERS):
                while READY not in log.read_text():
                    assert process.poll() is None, log.read_text()
                    time.sleep(0.2)
            else:
                assert process.wait() == 0, log.read_text()
            if block.startswith("tessera"):
                assert not re.search(r"Traceback|\| INFO", log.read_text()), log.read_text()
                assert not (home / ".prefect").exists()
            shutil.rmtree(home / ".prefect", ignore_errors=True)  # Prefect's own command makes it.
            said += log.read_text()

        # The guide's example of OpenAI's client gets the same server.
        (example,) = blocks("python", "guides/serving.md")
        command = [sys.executable, "-c", example.replace("8000", str(served))]
        assert subprocess.check_output(command, cwd=project, env=env) == b"models:/fruit/2\n"

    assert Image.open(project / "robin.png").size == (32, 32)
    assert "Set curate.captioner" in said
    assert "models:/fruit/1 (now the champion)" in said
    assert "Drew 32 into samples" in said
    assert Image.open(project / "banana.png").size == (32, 32)
    assert json.loads((project / "answer.json").read_text())["model"] == "models:/fruit/2"
    assert "models:/fruit/2 @champion" in said and "PSNR" not in said
