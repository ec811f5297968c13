"""A served model needs the password on every address, whichever release registered it."""

import base64
import io
import os
import subprocess
import sys
import uuid
from pathlib import Path

import numpy as np
import pytest
import requests
from PIL import Image

from infra import storage, tracking
from infra.services import secret
from infra.tracking import registry, serving_guard
from tasks import load_bundle
from tests.flows.support import serving
from tests.stored.conftest import released, unpacked  # noqa: F401

pytestmark = pytest.mark.slow

BIN = Path(sys.executable).parent
REQUEST = {"dataframe_records": [{"prompt": "a red circle", "seed": 1}]}


def serve_command(model):
    command = [BIN / "mlflow", "models", "serve", "-m", model]
    return [*command, "--env-manager", "local", "--host", "0.0.0.0"]


def variables(**changes):
    path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {"PATH": path, "MLFLOW_TRACKING_URI": tracking.tracking_uri()} | changes


def assert_draws_only_with(password, model, log, env):
    with serving(serve_command(model), "/ping", log, env=env) as url:
        assert requests.get(f"{url}/ping").ok
        options = {"url": f"{url}/invocations", "json": REQUEST, "headers": {"Host": "gpu7:5001"}}
        assert requests.post(**options).status_code == 401
        assert requests.post(**options, auth=("tessera", "")).status_code == 401
        answer = requests.post(**options, auth=("tessera", password))
    assert answer.ok, answer.text
    assert password not in log.read_text()
    image = Image.open(io.BytesIO(base64.b64decode(answer.json()["predictions"][0]["image"])))
    assert np.array_equal(image, load_bundle(model).generate("a red circle", seed=1)[0])


def test_a_published_server_needs_the_password_that_was_set(pair, tmp_path):
    password = uuid.uuid4().hex
    env = variables(TESSERA_PASSWORD=password)
    assert_draws_only_with(password, "models:/pair/1", tmp_path / "log", env)


def test_a_server_that_can_have_no_password_does_not_start(pair, tmp_path):
    (tmp_path / "file").touch()
    env = variables(TESSERA_HOME=str(tmp_path / "file" / "home"))
    result = subprocess.run(serve_command("models:/pair/1"), env=env, capture_output=True)
    assert result.returncode
    assert b"or set TESSERA_PASSWORD" in result.stderr


def test_opening_an_old_registry_guards_its_versions(released, tmp_path):  # noqa: F811
    version = next(each for each in registry.versions() if not each.name.endswith("-vae"))
    assert_draws_only_with(secret.password(), version.uri, tmp_path / "log", variables())


def test_an_old_version_on_a_server_is_guarded_too(tmp_path):
    from mlflow import MlflowClient

    command = [BIN / "mlflow", "server", "--workers", 1, "--backend-store-uri", "sqlite:///db"]
    command += ["--artifacts-destination", tmp_path / "store"]
    env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with serving(command, "/health", tmp_path / "log", cwd=tmp_path, env=env) as url:
        client = MlflowClient(url, url)
        run = client.create_run("0").info
        client.log_text(run.run_id, "", "old/code/tessera_0123456789ab/__init__.py")
        client.create_registered_model("old")
        source = f"{run.artifact_uri}/old"
        client.create_model_version("old", source, run.run_id, {tracking.KEY_TAG: "key"})
        serving_guard.guard_old_versions(client, pytest.fail, ["old"])
    (package,) = (tmp_path / "store").rglob("tessera_*")
    written = {str(each.relative_to(package)): each.read_text() for each in package.rglob("*.py")}
    assert written == serving_guard.guard_files()


def test_an_old_version_in_a_bucket_is_guarded_too(s3):
    package = f"{s3}/old/code/tessera_0123456789ab"
    storage.write_bytes(f"{package}/__init__.py", b"")
    client = tracking.client()
    client.create_registered_model("in-a-bucket")
    client.create_model_version("in-a-bucket", f"{s3}/old", tags={tracking.KEY_TAG: "key"})
    try:
        serving_guard.guard_old_versions(client, pytest.fail, ["another"])
        assert storage.list_names(package) == ["__init__.py"]
        serving_guard.guard_old_versions(client, pytest.fail, ["in-a-bucket"])
    finally:
        client.delete_registered_model("in-a-bucket")
    for name, text in serving_guard.guard_files().items():
        assert storage.read_bytes(f"{package}/{name}").decode() == text
