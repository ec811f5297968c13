"""Ray for the length of one stage: embedded on loopback, or the cluster at `RAY_ADDRESS`."""

import contextlib
import itertools
import logging
import os
import secrets
import signal
import site
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import psutil

from infra.errors import InterruptedRunError, UserError
from infra.progress import console
from infra.runtime import Item, MakeWorker, Result, processes, telemetry
from infra.runtime.memory import collect_garbage_seldom, keep_freed_memory
from infra.storage.fetch import reading_ahead

_PACKAGES = ("flows", "tasks", "models", "infra")
_CALLS_IN_FLIGHT_PER_ACTOR = 2
_ACTOR_RESTARTS = 3
_START_ATTEMPTS = 3
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# Only work orders and small results pass through Ray; the data go through storage.
_OBJECT_STORE_BYTES = 512 * 2**20
# Keeps other users of the machine out of an embedded Ray, which reads it once in each process.
_TOKEN = secrets.token_hex(32)


def map_on_ray(
    make_worker: MakeWorker[Item, Result],
    items: Iterable[Item],
    *,
    use_gpu: bool = False,
    max_workers: int | None = None,
) -> Iterator[Result]:
    """Yield the result for each item, in order, from Ray actors.

    The arguments are those of `mapping.map_shards`. If there are no items, Ray is not started.
    """
    items = iter(items)
    first = list(itertools.islice(items, 1))
    if not first:
        return
    with ray_session() as ray:
        resources = ray.cluster_resources()
        num_cpus = max(1, int(resources.get("CPU", 1)))
        num_gpus = int(resources.get("GPU", 0)) if use_gpu else 0
        if use_gpu and not num_gpus and most_gpus(ray):  # Asking for one starts a node.
            num_gpus = 1
        num_actors = min(num_gpus or num_cpus, max_workers or num_cpus)
        actor_class = ray.remote(_Actor).options(
            num_cpus=1,
            num_gpus=min(num_gpus, 1),
            max_restarts=_ACTOR_RESTARTS,
            max_task_retries=_ACTOR_RESTARTS,
        )
        actors: list[Any] = []

        def submit(number: int, item: Item) -> Any:
            if len(actors) < num_actors:  # An actor starts only if it gets work.
                actors.append(actor_class.remote(make_worker))
            return actors[number % num_actors].run.remote(item)

        try:
            calls = map(submit, itertools.count(), itertools.chain(first, items))
            for call in reading_ahead(calls, num_actors * _CALLS_IN_FLIGHT_PER_ACTOR):
                yield ray.get(call)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error  # Ray's own has a traceback for its message.
        finally:
            for actor in actors:
                ray.kill(actor)


def most_gpus(ray: Any) -> int | None:
    """Return how many GPUs the cluster may grow to, or None if no autoscaler has told Ray."""
    try:
        limits = ray._private.state.state.get_max_resources_from_cluster_config()
    except Exception:  # Ray has no public call for it, and this one fails through ray://.
        return None
    return None if limits is None else limits.get("GPU", 0)


class _Actor:
    def __init__(self, make_worker: Callable[[], Callable[[Any], Any]]) -> None:
        collect_garbage_seldom()
        keep_freed_memory()
        self._make_worker = make_worker
        self._worker: Callable[[Any], Any] | None = None

    def run(self, item: Any) -> Any:
        # Made here, not in the constructor, whose errors Ray reports only as a dead actor.
        if self._worker is None:
            self._worker = self._make_worker()
        return self._worker(item)


@contextlib.contextmanager
def ray_session(num_cpus: int | None = None) -> Iterator[Any]:
    """Yield the `ray` module, connected. A connection that the caller already has is kept.

    `num_cpus` sizes an embedded Ray; by default it has the machine's cores.
    """
    telemetry.switch_off()
    address = os.environ.get("RAY_ADDRESS")
    if not address:
        # Read when Ray is imported. Despite the name, it puts a Linux node on 127.0.0.1 too.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    import ray

    if ray.is_initialized():
        yield ray
        return
    # Not under TMPDIR: socket paths are capped near 100 bytes, and on macOS that one is long.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as temp:
        try:
            # Workers get the driver's working folder on their path, where a user's `models.py`
            # would hide ours.
            with _keeping_sigterm_handler(), contextlib.chdir(temp):
                if address:
                    _connect(ray, address)
                else:
                    _start(ray, Path(temp), num_cpus)
            yield ray
        finally:
            with _keeping_sigterm_handler():
                ray.shutdown()


def _connect(ray: Any, address: str) -> None:
    """Join the user's cluster, and send our packages to its workers."""
    root = Path(__file__).parents[2]
    code = {"py_modules": [str(root / name) for name in _PACKAGES], "excludes": ["__pycache__"]}
    try:
        ray.init(address, runtime_env=code, log_to_driver=False, logging_level=logging.ERROR)
    except ConnectionError as error:
        raise UserError(
            f"No Ray cluster answers at RAY_ADDRESS={address}. Start it, or unset RAY_ADDRESS "
            "to use this machine."
        ) from error
    except RuntimeError as error:
        if not str(error).startswith("Version mismatch"):
            raise
        raise UserError(
            f"{error}Run Tessera with the same versions of Ray and Python as the cluster at "
            f"RAY_ADDRESS={address}, or start the cluster from Tessera's environment."
        ) from error


def _start(ray: Any, temp: Path, num_cpus: int | None) -> None:
    """Start an embedded Ray on loopback, with its files in `temp`."""
    console.print("Starting Ray", style="dim")
    # A Ray head asks the cloud metadata service where it is unless this file is in its home.
    # Workers get the real home back, for the user's cloud credentials, and Python is told where
    # `pip install --user` put its packages.
    (temp / "ray_bootstrap_config.yaml").write_text("{}")
    worker_environment = {"env_vars": {"HOME": str(Path.home()), "GLOO_SOCKET_IFNAME": _LOOPBACK}}
    private = {"HOME": str(temp), "PYTHONUSERBASE": site.getuserbase(), "RAY_AUTH_TOKEN": _TOKEN}
    for attempts_left in reversed(range(_START_ATTEMPTS)):
        try:
            with processes.environment(private):
                ray.init(
                    "local",
                    num_cpus=num_cpus,
                    # Ray would count Apple's GPU, which no group of workers can use.
                    num_gpus=0 if sys.platform == "darwin" else None,
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    runtime_env=worker_environment,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                    _temp_dir=str(temp),
                )
            return
        except Exception as error:  # Ray has no class for it, and no setting for the time.
            _end_what_was_started(temp)
            if "timed out during startup" not in str(error):
                raise
            if not attempts_left:
                raise InterruptedRunError(
                    f"Ray did not start within its 30 seconds in {_START_ATTEMPTS} attempts, as "
                    "happens on a very busy machine. Run the same again to go on."
                ) from error
            console.print("Ray was slow to start. Trying again.", style="dim")
            ray.shutdown()


def _end_what_was_started(temp: Path) -> None:
    """Kill the processes of a node that failed to start.

    Ray keeps no hold of them. They are those of our own children that use its folder.
    """
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.environ().get("HOME") == str(temp) or str(temp) in str(process.cmdline()):
                process.kill()


@contextlib.contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """Put the handler of SIGTERM back after the block.

    Ray replaces Prefect's handler when it starts, and resets it to the default when it stops.
    Either would turn a cancelled run into a crashed one, which gives nothing back.
    """
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
