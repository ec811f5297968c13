"""Runs whose services fail them."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from mlflow import MlflowClient

from infra import storage
from tests.devices.support import free_port
from tests.flows.support import STAGES, command, ran, serving
from tests.support import TESSERA, tessera


def test_a_run_on_s3_trains_without_mlflow_which_later_gets_the_whole_curve(
    pictures, services, s3, tmp_path
):
    for file in pictures.iterdir():
        storage.upload(file, f"{s3}/data/{file.name}")
    changes = [
        f"storage={s3}/runs",
        "vae.train.steps=30",
        "vae.min_code_usage=0",
        "evaluate.samples_per_prompt=1",
    ]
    arguments, port = command(f"{s3}/data", *changes, name="outage"), free_port()
    url = f"http://127.0.0.1:{port}"
    env = os.environ | {"MLFLOW_TRACKING_URI": url, "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
    env["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
    server = [Path(sys.executable).with_name("mlflow"), "server", "--workers", 1]
    server += [
        "--backend-store-uri",
        f"sqlite:///{tmp_path}/db",
        "--default-artifact-root",
        f"{s3}/artifacts",
    ]

    log = tmp_path / "run.log"
    options = {"env": env, "stdout": subprocess.PIPE}
    with (
        log.open("w") as stderr,
        subprocess.Popen(
            [TESSERA, *map(str, arguments), "--json"], stderr=stderr, **options
        ) as run,
    ):
        while "train_vae " not in log.read_text():
            assert run.poll() is None, log.read_text()
            time.sleep(0.1)
        run.send_signal(signal.SIGSTOP)  # Until the server is up, however long that takes.
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(
                    serving(server, "/health", tmp_path / "log", port, cwd=tmp_path, env=env)
                )
            finally:
                run.send_signal(signal.SIGCONT)
            output = run.communicate()[0]
            assert run.returncode == 0, log.read_text()
            client = MlflowClient(url, url)
            found = client.get_run(client.get_model_version("outage", "1").run_id).info
            curve = client.get_metric_history(found.run_id, "train_vae/loss")
    assert log.read_text().count("MLflow cannot be written to") == 1
    assert ran(json.loads(output)) == STAGES
    assert (sorted(point.step for point in curve), found.status) == ([10, 20, 30], "FINISHED")
    assert storage.exists(f"{found.artifact_uri}/vae/previews/step-000000030.png")

    assert "All that was trained is stored" in tessera(*arguments, env=env, status=1).stderr
    gone = tessera("generate", "models:/outage/1", "a cat", env=env, status=1)
    assert "registry does not answer" in gone.stderr
