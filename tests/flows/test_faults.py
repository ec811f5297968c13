"""Runs whose data, storage and artifacts are in a bucket, and whose services fail them."""

import contextlib
import http.server
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests
from mlflow import MlflowClient

from infra import storage
from tasks.maintenance.inventory import take_inventory
from tests.flows.support import STAGES, command, ran, serving
from tests.support import TESSERA, environment, tessera, tessera_here

_SHORT = ["vae.train.steps=30", "vae.min_code_usage=0", "evaluate.samples_per_prompt=1"]
_SHORT += ["vae.train.checkpoint_every=20", "dalle.train.checkpoint_every=100"]


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    """A real server behind a relay, which hangs up on everyone while `is_down`."""
    folder = tmp_path_factory.mktemp("mlflow")
    state = SimpleNamespace(is_down=False)

    class Relay(http.server.BaseHTTPRequestHandler):
        def relay(self):
            if state.is_down:
                return
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            kind = {"Content-Type": "application/json"}
            answer = requests.request(self.command, real + self.path, data=body, headers=kind)
            self.send_response(answer.status_code)
            # Without it, the client guesses the encoding.
            self.send_header("Content-Type", answer.headers.get("Content-Type", "text/plain"))
            self.end_headers()
            self.wfile.write(answer.content)

        do_GET = do_POST = do_PATCH = do_DELETE = relay

        def log_message(self, *arguments):
            pass

    server = [Path(sys.executable).with_name("mlflow"), "server", "--workers", 1]
    server += ["--backend-store-uri", f"sqlite:///{folder}/db"]
    env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with (
        serving(server, "/health", folder / "log", cwd=folder, env=env) as real,
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Relay) as relay,
    ):
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        state.client = MlflowClient(real, real)
        state.env = {
            "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{relay.server_port}",
            "MLFLOW_HTTP_REQUEST_MAX_RETRIES": 0,
        }
        yield state
        relay.shutdown()


def in_bucket(images, bucket, name):
    for file in images.iterdir():
        storage.upload(file, f"{bucket}/data/{file.name}")
    places = [f"storage={bucket}/runs", f"artifacts={bucket}/artifacts"]
    return command(f"{bucket}/data", *_SHORT, *places, name=name)


@contextlib.contextmanager
def started(arguments, env, log):
    """Gives a function that waits for some words, and checks at the end that every stage ran."""

    def wait_for(words):
        while words not in log.read_text():
            assert run.poll() is None, log.read_text()
            time.sleep(0.05)

    line = [TESSERA, *map(str, arguments), "--json"]
    options = {"stdout": subprocess.PIPE}
    with (
        log.open("w") as stderr,
        subprocess.Popen(line, env=environment(env), stderr=stderr, **options) as run,
    ):
        yield wait_for
        output = run.communicate()[0]
    assert run.returncode == 0, log.read_text()
    assert log.read_text().count("MLflow cannot be written to") == 1
    assert "without a password" not in log.read_text()
    assert ran(json.loads(output))[-5:] == STAGES[1:]


def check_record(mlflow, bucket, name):
    found = mlflow.client.get_run(mlflow.client.get_model_version(name, "1").run_id).info
    for curve, steps in {"train_vae": [10, 20, 30], "train_dalle": [10, 20, 30, 40]}.items():
        points = mlflow.client.get_metric_history(found.run_id, f"{curve}/loss")
        assert sorted(point.step for point in points) == steps
    assert found.status == "FINISHED"
    assert found.artifact_uri.startswith(f"{bucket}/artifacts/{name}/")
    assert storage.exists(f"{found.artifact_uri}/dalle/previews/step-000000040.png")
    ages = [time.time() - each.modified for each in take_inventory(f"{bucket}/runs").values()]
    assert 5 < max(ages) < 900


def test_on_s3_with_mlflow_down_at_the_start_and_at_the_end(images, services, mlflow, s3, tmp_path):
    arguments = in_bucket(images, s3, "late")
    mlflow.is_down = True
    with started(arguments, mlflow.env, tmp_path / "log") as wait_for:
        wait_for("train_vae ")
        mlflow.is_down = False
    check_record(mlflow, s3, "late")

    mlflow.is_down = True
    error = tessera_here(*arguments, env=mlflow.env, status=1).stderr
    assert "All that was trained is stored" in error
    for asked in (["generate", "models:/late/1", "a cat"], ["gc", f"{s3}/runs"]):
        assert "registry does not answer" in tessera_here(*asked, env=mlflow.env, status=1).stderr


def test_on_gs_with_a_failing_bucket_and_mlflow_lost_in_the_middle(
    images, services, mlflow, gs, tmp_path, monkeypatch
):
    from gcp_storage_emulator.server import RequestHandler

    arguments = in_bucket(images, gs, "lost")
    mlflow.is_down = False
    upload = RequestHandler.do_POST
    statuses = [503, 429, 200, 200, 403]

    def failing(handler):
        is_big = int(handler.headers.get("Content-Length", 0)) > 250_000  # A checkpoint's.
        if not (is_big and statuses) or (status := statuses.pop(0)) == 200:
            return upload(handler)
        handler.rfile.read(int(handler.headers["Content-Length"]))
        return handler.send_error(status)

    # The first checkpoint's two files get through after retries, and the next is refused.
    monkeypatch.setattr(RequestHandler, "do_POST", failing)
    error = tessera_here(*arguments, env=mlflow.env, status=1).stderr
    assert f"Cannot write {gs}/runs/jobs/" in error
    with started(arguments, mlflow.env, tmp_path / "log") as wait_for:
        wait_for("Resuming from the checkpoint at step 20")
        wait_for("encode ")
        mlflow.is_down = True
        wait_for("train_dalle ")
        mlflow.is_down = False
    check_record(mlflow, gs, "lost")
    tessera("generate", "models:/lost/1", "a cat", "--out", tmp_path, env=mlflow.env)
