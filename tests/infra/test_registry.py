import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from flows.config import load_config
from flows.planning.preflight import check
from infra import tracking
from infra.errors import UserError
from infra.tracking import registry


def test_two_first_downloads_of_a_model_both_get_it_and_fetch_it_once(monkeypatch, tmp_path):
    monkeypatch.setenv("TESSERA_HOME", str(tmp_path))
    client = SimpleNamespace(get_model_version_download_uri=lambda *_: "s3://bucket/model")
    monkeypatch.setattr(tracking, "client", lambda: client)
    fetches = []
    both_fetch = threading.Event()

    def download_artifacts(source, dst_path, tracking_uri):
        fetches.append(source)
        both_fetch.wait(0.5) if len(fetches) == 1 else both_fetch.set()
        Path(dst_path).mkdir()
        Path(dst_path, "MLmodel").write_text(source)
        return dst_path

    monkeypatch.setattr("mlflow.artifacts.download_artifacts", download_artifacts)
    with ThreadPoolExecutor(2) as pool:
        folders = list(pool.map(registry.download, [registry.Version("birds", 1)] * 2))
    assert [(each / "MLmodel").read_text() for each in folders] == ["s3://bucket/model"] * 2
    assert len(fetches) == 1


@pytest.mark.parametrize("variable", ["MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"])
@pytest.mark.parametrize("uri", ["databricks", "databricks://profile", "databricks-uc"])
def test_a_registry_on_databricks_is_refused(monkeypatch, variable, uri):
    monkeypatch.setenv(variable, uri)
    with pytest.raises(UserError, match=f"{variable}={uri} puts the model registry on Databricks"):
        check(load_config("smoke"), "register")
