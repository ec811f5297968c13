"""The registered model as a colleague meets it: through a server, without Tessera."""

import base64
import io
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import requests
from PIL import Image

from tasks import load_bundle
from tests.flows.support import assert_refuses_foreign_pages, serving
from tests.support import tessera_json_here, unavailable

BIN = Path(sys.executable).parent
CONSTRAINTS = Path(__file__).parents[2] / "constraints.txt"


@pytest.fixture(scope="module")
def tracking_server(multi, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlflow")
    arguments = [BIN / "mlflow", "server", "--workers", 1, "--artifacts-destination", folder]
    arguments += ["--backend-store-uri", f"sqlite:///{folder}/db"]
    env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with serving(arguments, "/health", folder / "log", cwd=folder, env=env) as url:
        tessera_json_here(*multi.arguments, env={"MLFLOW_TRACKING_URI": url})
        yield url


@pytest.fixture(scope="module")
def ask(tracking_server, tmp_path_factory):
    from mlflow import MlflowClient

    home = tmp_path_factory.mktemp("colleague")
    source = MlflowClient(tracking_server, tracking_server).get_model_version("multi", "1").source
    assert source.startswith("mlflow-artifacts:/")  # So no file of ours is within its reach.
    path = source.removeprefix("mlflow-artifacts:")
    listing = requests.get(
        f"{tracking_server}/api/2.0/mlflow-artifacts/artifacts{path}/requirements.txt"
    )
    (home / "requirements.txt").write_text(listing.text)
    subprocess.run([BIN / "uv", "venv", "-q", "--python", sys.executable, home / "env"], check=True)
    python = home / "env/bin/python"
    install = [BIN / "uv", "pip", "install", "--python", python, "-r", home / "requirements.txt"]
    if (result := subprocess.run([*install, "-c", CONSTRAINTS], capture_output=True)).returncode:
        unavailable(f"The model's requirements could not be installed: {result.stderr[-300:]}")
    for package in ("tasks", "prefect", "ray"):
        assert subprocess.run(
            [python, "-c", f"import {package}"], cwd=home, capture_output=True
        ).returncode

    env = {k: v for k, v in os.environ.items() if k != "TESSERA_HOME" and k[:7] != "PREFECT"}
    env |= {"HOME": str(home), "MLFLOW_TRACKING_URI": tracking_server}
    env["PATH"] = f"{python.parent}{os.pathsep}{os.defpath}"
    arguments = [python.with_name("mlflow"), "models", "serve", "-m", "models:/multi@champion"]
    with serving(
        [*arguments, "--env-manager", "local"], "/ping", home / "log", cwd=home, env=env
    ) as url:
        assert requests.post(f"{url}/invocations").status_code == 401
        login = ("tessera", (home / ".tessera" / "password").read_text().strip())
        assert login[1] not in (home / "log").read_text()
        assert_refuses_foreign_pages(f"{url}/version", auth=login)
        yield lambda rows, **params: requests.post(
            f"{url}/invocations", json={"dataframe_records": rows, "params": params}, auth=login
        )


@pytest.fixture(scope="module")
def bundle(multi):
    return load_bundle("models:/multi@champion")


def answers(response, column):
    assert response.ok, response.text
    values = [row[column] for row in response.json()["predictions"]]
    if column == "image":
        return np.stack([Image.open(io.BytesIO(base64.b64decode(text))) for text in values])
    return values


def test_every_task_answers_as_the_bundle_does(ask, bundle, images):
    file, prompt = images / "0.png", "a red circle"
    row = {"prompt": prompt, "input_image": base64.b64encode(file.read_bytes()).decode()}
    assert answers(
        ask([{"input_image": row["input_image"]}], task="caption"), "caption"
    ) == bundle.caption(file)
    scores = answers(ask([row | {"input_image": str(file)}, row], task="rank"), "score")
    assert scores == [None, pytest.approx(bundle.rank(prompt, file)[0])]
    for params, expected in [
        ({"task": "upscale"}, bundle.upscale(file, prompt)),
        ({"task": "upscale", "mode": "low-level"}, bundle.upscale(file, prompt, mode="low-level")),
        (
            {"count": 2, "best_of": 3, "guidance": 2},
            bundle.generate(prompt, 2, best_of=3, edges=file, guidance=2),
        ),
    ]:
        assert np.array_equal(answers(ask([row], **params), "image"), np.stack(expected))


def test_concurrent_requests_get_their_own_answers(ask, bundle):
    with ThreadPoolExecutor(6) as pool:
        responses = list(pool.map(lambda seed: ask([{"prompt": "a cat", "seed": seed}]), range(6)))
    for seed, response in enumerate(responses):
        assert np.array_equal(answers(response, "image")[0], bundle.generate("a cat", seed=seed)[0])


def test_bad_requests_get_400_and_the_server_carries_on(ask, images):
    cat = [{"prompt": "a cat"}]
    for rows, params, message in [
        (cat, {"task": "paint"}, "The task is one of"),
        (cat, {"count": 0}, "at least 1"),
        (cat, {"count": 10**9}, "at most 256"),
        (cat, {"count": "many"}, "count"),
        (cat, {"top_p": 7}, "top_p"),
        (cat, {"guidence": 2}, "Did you mean guidance?"),
        (cat, {"task": "caption"}, "input_image"),
        ([{"text": "a cat"}], {}, "prompt"),
        ([{"prompt": None}], {}, "prompt"),
        ([{"prompt": "a cat", "seed": "x"}], {}, "seed"),
        ([{"input_image": str(images / "0.png")}], {"task": "caption"}, "base64"),
        ([{"input_image": "anVuaw=="}], {"task": "upscale"}, "not an image"),
    ]:
        response = ask(rows, **params)
        assert (response.status_code, message in response.text) == (400, True), response.text
    assert ask(cat).ok
