"""Every test runs in a private home, behind a guard that refuses all but loopback."""

import contextlib
import os
import runpy
import shutil
import sqlite3
import sys
import tempfile
from pathlib import Path

import pytest

from infra import storage
from infra.runtime import telemetry
from infra.services import embedded as servers
from infra.services import secret

_GUARD = Path(__file__).parent / "guard"
_SCRATCH = Path(tempfile.mkdtemp(prefix="tessera-tests-"))
_CONNECTIONS = _SCRATCH / "connections.log"
_PREFECT_ADDRESS = _SCRATCH / "prefect-address"
# The graph passes and the partitioner are whole. Polishing the CPU's machine code, which no TPU
# runs, would be four fifths of the time of the XLA tests.
_QUICK_XLA = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
)
_USERS_VARIABLES = (
    *("PREFECT_API_URL", "MLFLOW_TRACKING_URI", "RAY_ADDRESS"),
    *("TESSERA_ALLOW_PIPE", "TESSERA_PASSWORD"),
)
_SLOW_FIXTURES = {"services", "first", "up", "cloud", "gs", "s3", "bucket"}

telemetry.switch_off()  # Some libraries read their switch when another conftest imports them.


def pytest_configure(config):
    config.add_cleanup(lambda: shutil.rmtree(_SCRATCH, ignore_errors=True))
    for name in _USERS_VARIABLES:
        os.environ.pop(name, None)
    os.environ.update(
        TESSERA_HOME=str(_SCRATCH / "home"),
        PREFECT_HOME=str(_SCRATCH / "prefect"),
        TESSERA_TEST_CONNECTIONS=str(_CONNECTIONS),
        PYTHONPATH=os.pathsep.join(filter(None, [str(_GUARD), os.environ.get("PYTHONPATH")])),
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        XLA_FLAGS=_QUICK_XLA,
        RAY_worker_niceness="0",  # Or the other tests starve Ray's workers.
    )
    if hasattr(config, "workerinput"):  # Threads that wait for a busy core do so by spinning.
        os.environ["OMP_NUM_THREADS"] = "1"
        # Each worker has its own home, and they share one Prefect server.
        (storage.home() / "password").write_text(config.workerinput["password"])
    _CONNECTIONS.touch()
    runpy.run_path(str(_GUARD / "sitecustomize.py"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share costly fixtures go to one worker, and the longest groups start first."""

    def group(item):
        folder = item.path.parent.name
        if "first" in item.fixturenames or "up" in item.fixturenames:
            return "first"
        return folder if folder == "tpu" else f"{folder}-{item.path.stem}"

    for item in items:
        item.add_marker(pytest.mark.xdist_group(group(item)))
        if _SLOW_FIXTURES.intersection(item.fixturenames) or item.path.parent.name == "precompute":
            item.add_marker(pytest.mark.slow)
    slow = ("first", "flows-test_devices", "tpu", "devices", "flows", "precompute")
    items.sort(key=lambda item: "up" in item.fixturenames)  # Last, so that its servers never idle.
    items.sort(key=lambda item: [not group(item).startswith(each) for each in slow])


def pytest_configure_node(node):
    node.workerinput["prefect_address"] = str(_PREFECT_ADDRESS)
    node.workerinput["password"] = secret.password()


@pytest.hookimpl(wrapper=True)
def pytest_sessionstart(session):
    """Workers share a Prefect server, which starts while they collect. Even idle, one is costly."""
    yield
    config = session.config
    if config.pluginmanager.has_plugin("dsession") and config.option.markexpr != "not slow":
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        servers.configure()
        _PREFECT_ADDRESS.write_text(stack.enter_context(servers.prefect_server()))


@pytest.fixture(autouse=True)
def only_loopback():
    """Fail the test during which any process tried to reach another host."""
    yield
    attempts = _CONNECTIONS.read_text()
    _CONNECTIONS.write_text("")
    assert not attempts


@pytest.fixture(autouse=True)
def exact_floats():
    """A job that a test runs in this process switches denormal numbers off for good."""
    yield
    if torch := sys.modules.get("torch"):
        torch.set_flush_denormal(False)


@pytest.fixture(scope="session", autouse=True)
def shared_mlflow_tables():
    """MLflow's migrations take seconds, so this process runs them once and copies the tables."""
    from mlflow.store.db import utils

    migrate = utils._initialize_tables
    tables = sqlite3.connect(":memory:", check_same_thread=False)

    def initialize(engine):
        if engine.name != "sqlite":
            migrate(engine)
            return
        with contextlib.closing(sqlite3.connect(engine.url.database)) as database:
            if tables.execute("SELECT * FROM sqlite_master").fetchone():
                tables.backup(database)
            else:
                migrate(engine)
                database.backup(tables)

    with contextlib.closing(tables), pytest.MonkeyPatch.context() as patch:
        patch.setattr(utils, "_initialize_tables", initialize)
        yield


@pytest.fixture(scope="session")
def services(request):
    """One Prefect server for flows and commands: that of all the workers, or else its own.

    `PREFECT_API_URL` names it from then on. MLflow is the SQLite store in `TESSERA_HOME`.
    """
    if worker := getattr(request.config, "workerinput", None):
        servers.configure()
        api = servers.using_prefect(Path(worker["prefect_address"]).read_text())
    else:
        api = servers.prefect_api()
    with api:
        yield


@pytest.fixture
def in_process():
    """Runs flows in this process. For a wider scope, make an `InProcess` in the same way."""
    from tests.in_process import InProcess

    with pytest.MonkeyPatch.context() as patch:
        yield InProcess(patch)
