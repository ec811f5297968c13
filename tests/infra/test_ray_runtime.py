import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from infra.devices.compute import ComputeConfig
from infra.devices.mesh import MeshConfig
from infra.errors import InterruptedRunError, StorageError, UserError
from infra.runtime.ray_runtime import map_on_ray, ray_session
from infra.storage.manifest import DamagedError
from models.config import ModelError
from tasks.jobs.ray_group import wait_for_gpus

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    """One Ray for the module, started beside a user's own `models.py`."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "models.py").write_text("raise SystemExit('the wrong models')")
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        with ray_session() as ray:
            assert signal.getsignal(signal.SIGTERM) is handler
            yield ray


@pytest.fixture
def autoscaler(ray, monkeypatch):
    """Tells Ray, as its autoscaler does, how many nodes with one GPU the cluster may have."""
    from ray.core.generated.autoscaler_pb2 import ClusterConfig
    from ray.experimental import internal_kv

    key = ray._raylet.GCS_AUTOSCALER_CLUSTER_CONFIG_KEY
    namespace = ray._raylet.GCS_AUTOSCALER_STATE_NAMESPACE
    monkeypatch.setenv("RAY_ADDRESS", ray.get_runtime_context().gcs_address)

    def allow(count):
        group = {"name": "workers", "max_count": count, "resources": {"GPU": 1}}
        config = ClusterConfig(node_group_configs=[group]).SerializeToString()
        internal_kv._internal_kv_put(key, config, namespace=namespace)

    yield allow
    internal_kv._internal_kv_del(key, namespace=namespace)


def test_gpus_that_a_cluster_lacks_are_asked_for_if_they_are_named_or_can_come(ray, autoscaler):
    def asked_for(**settings):
        before = ray.util.placement_group_table().keys()
        compute = ComputeConfig(stall_minutes=1e-6, **settings)
        try:
            wait_for_gpus(ray, compute, threading.Event())
        except UserError as error:
            assert "did not get enough GPUs" in str(error)
        groups = [v for k, v in ray.util.placement_group_table().items() if k not in before]
        return sum(bundle["GPU"] for each in groups for bundle in each["bundles"].values())

    if ray.cluster_resources().get("GPU"):
        pytest.skip("needs a machine without a GPU")
    assert asked_for() == 0
    assert asked_for(device="cuda", mesh=MeshConfig(fsdp=4)) == 4
    autoscaler(2)
    assert asked_for() == 1
    assert asked_for(device="cpu") == asked_for(device="cuda", mesh=MeshConfig(fsdp=4)) == 0


def test_no_items_start_no_ray(capsys):
    assert list(map_on_ray(lambda: str, [])) == []
    assert "Ray" not in capsys.readouterr().err


def test_results_keep_their_order_and_survive_a_dead_actor(ray, tmp_path):
    def work(number):
        if number == 3 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return number * number

    assert list(map_on_ray(lambda: work, range(9))) == [n * n for n in range(9)]
    assert (tmp_path / "died").exists()


def test_a_driver_without_the_token_is_refused(ray, tmp_path):
    address = ray.get_runtime_context().gcs_address
    assert address.startswith("127.0.0.1:")
    program = f"import ray._raylet as r; r.GcsClient(address={address!r}).internal_kv_keys(b'')"
    for mode in ("token", "disabled"):
        env = os.environ | {"HOME": str(tmp_path), "RAY_AUTH_MODE": mode}
        env |= {"RAY_AUTH_TOKEN": "0" * 64, "RAY_py_gcs_connect_timeout_s": "3"}
        result = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True)
        assert result.returncode and b"uthenticat" in result.stderr, result.stderr


def test_workers_have_our_packages_and_the_real_home(ray):
    def work(_):
        import models

        return Path(models.__file__).name, Path.home()

    assert list(map_on_ray(lambda: work, [0])) == [("__init__.py", Path.home())]


@pytest.mark.parametrize("kind", [UserError, ModelError, StorageError])
def test_an_error_arrives_as_itself(ray, kind):
    def make_worker():
        raise kind("no such model")

    with pytest.raises(kind) as caught:
        list(map_on_ray(make_worker, [0]))
    assert str(caught.value) == "no such model"


def test_a_damaged_file_is_still_known_by_its_url(ray):
    def work(url):
        raise DamagedError(url, "is missing")

    with pytest.raises(DamagedError) as raised:
        list(map_on_ray(lambda: work, ["/a file"]))
    assert raised.value.url == "/a file"


_LATE = """
import psutil, time
from infra.runtime.ray_runtime import map_on_ray
from ray._private import services

get_node, monotonic, first = services.get_node, time.monotonic, []

def late_once(*arguments):
    services.get_node, time.monotonic = get_node, lambda: monotonic() + 31
    first.extend(p for p in psutil.Process().children() if "reaper" not in str(p.cmdline()))
    raise RuntimeError("No such node yet")

services.get_node = late_once
assert list(map_on_ray(lambda: abs, [-3])) == [3]
assert len(first) > 2
assert not [p for p in first if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
"""


def test_a_late_start_is_cleared_away_and_made_again():
    result = subprocess.run([sys.executable, "-c", _LATE], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Trying again") == 1


def test_a_start_that_is_always_late_is_named(monkeypatch):
    def give_up(*_, **__):
        raise Exception("The current node timed out during startup.")

    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("ray.init", give_up)
    monkeypatch.setattr("ray.shutdown", lambda: None)
    with pytest.raises(InterruptedRunError, match="in 3 attempts"), ray_session():
        pass
