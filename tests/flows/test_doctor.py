"""`tessera doctor` names each fault with its remedy, and one fault hides no other."""

import contextlib
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from flows import doctor
from flows.planning import device_check
from tests.support import tessera_here, tessera_json_here


class _WhoAmI(BaseHTTPRequestHandler):
    def do_GET(self):
        status = {"Bearer good": 200, "Bearer busy": 429}.get(self.headers["Authorization"], 401)
        self.send_response(status)
        self.end_headers()

    def log_message(self, *_): ...


@pytest.fixture(autouse=True)
def alone(monkeypatch, tmp_path):
    """A new home, and a Hub on loopback that knows one token."""
    monkeypatch.setenv("TESSERA_HOME", str(tmp_path / "home"))
    for name in ("HF_TOKEN", "PREFECT_API_URL", "MLFLOW_TRACKING_URI", "RAY_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with ThreadingHTTPServer(("127.0.0.1", 0), _WhoAmI) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        yield
        hub.shutdown()


@contextlib.contextmanager
def closed_port():
    """It is bound, so nothing else can answer there."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def checks(*arguments, status=0, **variables):
    found = tessera_json_here("doctor", *arguments, status=status, env=variables)
    assert found["ok"] == (status == 0)
    return {each["name"]: f"{each['status']}: {each['message']}" for each in found["checks"]}


def test_a_sound_machine_passes_and_nothing_is_started(tmp_path):
    said = tessera_here("doctor", "--set=compute.device=cpu").stdout
    assert said.startswith("Device    ok      Training runs on the CPU, in fp32.")
    names = [line.split()[0] for line in said.splitlines() if line[0] != " "]
    assert " ".join(names) == "Device Driver Packages Memory Disk Storage Hub Prefect MLflow"
    assert not list((tmp_path / "home").rglob("*.db"))


def test_the_token_is_checked_and_never_shown():
    assert "gated models need `hf auth login`" in checks()["Hub"]
    assert checks(HF_TOKEN="good")["Hub"].endswith("and accepts the token.")
    assert checks(HF_TOKEN="busy")["Hub"].startswith("warning")
    refused = checks(HF_TOKEN="expired", status=2)
    assert "refuses the token. Run `hf auth login`" in refused["Hub"]
    assert "expired" not in str(refused)


def test_every_fault_is_named_with_its_remedy(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr(device_check, "gpu_names", lambda: ["NVIDIA A100"])
    monkeypatch.setattr(device_check, "why_torch_cannot_use_gpus", lambda: "the driver is too old")
    full = shutil.disk_usage(tmp_path)._replace(free=2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    with closed_port() as nowhere:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://{nowhere}")
        found = checks(
            "lora",
            f"--set=storage={tmp_path / 'file' / 'below'}",
            f"--set=dalle.init=hf:{tmp_path}",
            status=2,
            MLFLOW_TRACKING_URI=f"http://someone:secret@{nowhere}",
            RAY_ADDRESS=nowhere,
        )
    remedies = {
        "Device": "update the driver",
        "Disk": "tessera gc",
        "Storage": "Set another `storage`",
        "Model": str(tmp_path),
        "MLflow": "Start its server",
        "Ray": "Start the cluster",
    }
    for name, remedy in remedies.items():
        assert found[name].startswith("failed") and remedy in found[name]
    assert found["Hub"].startswith("warning") and "HF_ENDPOINT" in found["Hub"]
    assert "secret" not in str(found)


def test_a_check_that_hangs_fails_alone(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(doctor, "SECONDS", 0.1)
    monkeypatch.setattr(doctor, "_CHECKS", {"Storage": lambda _: released.wait()})
    try:
        assert "no answer within" in checks(status=2)["Storage"]
    finally:
        released.set()
