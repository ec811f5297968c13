"""`python -m tasks.jobs.ray_group JOB_URL` runs a job on a group of workers, through Ray Train.

It is a process of its own, so that Ray takes the group down when it goes, however it goes.
"""

import importlib
import logging
import math
import os
import signal
import sys
import threading
import time
from typing import Any

from pyarrow.fs import FSSpecHandler, PyFileSystem

from infra import storage
from infra.devices.compute import ComputeConfig
from infra.devices.local_gpus import driver_trouble
from infra.errors import UserError
from infra.progress import console
from infra.runtime.ray_runtime import most_gpus, ray_session
from tasks.jobs import exit_status
from tasks.jobs.exit_status import ExitStatus
from tasks.jobs.job import Job
from tasks.jobs.status import STOP


def main(url: str) -> None:
    job = Job.read(url)
    stopping = threading.Event()

    def stop(*_: Any) -> None:
        stopping.set()
        storage.write_bytes(job.url(STOP), b"")

    signal.signal(signal.SIGTERM, stop)
    try:
        with ray_session() as ray:
            wait_for_gpus(ray, job.compute, stopping)
            if not stopping.is_set():
                _run(job, url, _scaling(job.compute, ray.nodes()), stopping)
    except UserError as error:
        ExitStatus("refused", str(error)).write(job)


def wait_for_gpus(ray: Any, compute: ComputeConfig, stopping: threading.Event) -> None:
    """Ask an autoscaler for the GPUs that the job wants and the cluster lacks, and wait."""
    needed = compute.mesh.min_devices
    present = ray.cluster_resources().get("GPU", 0)
    if compute.device == "cpu" or present >= needed or not os.environ.get("RAY_ADDRESS"):
        return
    most = most_gpus(ray)
    if most is None:  # It may still grow, so the settings decide.
        names_a_gpu = compute.device == "cuda" or compute.accelerator
        if present or not names_a_gpu:
            return
    elif most < needed:
        return
    console.print(f"Waiting for the Ray cluster to have enough GPUs ({present:g} of {needed}).")
    request = ray.util.placement_group([{"GPU": 1}] * needed)
    deadline = time.monotonic() + 60 * compute.stall_minutes
    try:
        while not (request.wait(1) or stopping.is_set()):
            if time.monotonic() > deadline:
                raise UserError(
                    f"The Ray cluster did not get enough GPUs ({needed}) in compute.stall_minutes="
                    f"{compute.stall_minutes:g}. See `ray status`, or set compute.device=cpu."
                )
    finally:
        ray.util.remove_placement_group(request)


def _run(job: Job, url: str, scaling: dict[str, Any], stopping: threading.Event) -> None:
    """Run the job, and restart it after a loss. Ray Train's own retries would repeat a mistake."""
    max_restarts = job.compute.max_restarts
    for restart in range(max_restarts + 1):
        error = None if stopping.is_set() else _fit(job, url, scaling)
        if error is None:
            return
        found = exit_status.read(job)
        if any(each.is_final for each in found):
            return
        why = exit_status.diagnosis(found) or f"Ray says: {error}"
        if restart == max_restarts or stopping.is_set():
            if not found:
                ExitStatus("lost", why).write(job)
            return
        console.print(
            f"{why}\nRestarting from the last checkpoint ({restart + 1} of {max_restarts})."
        )
        exit_status.clear(job)


def _scaling(compute: ComputeConfig, nodes: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the arguments of Ray Train's `ScalingConfig` for a cluster with these nodes."""
    resources = [node["Resources"] for node in nodes if node["Alive"]]
    cores = [int(each["CPU"]) for each in resources if each.get("CPU")]
    num_gpus = int(sum(each.get("GPU", 0) for each in resources))
    if not cores:
        raise UserError("The Ray cluster has no worker nodes. Start those that are to train.")
    count = compute.num_processes(num_gpus, sum(cores), len(cores))
    if compute.uses_gpus(num_gpus):
        return {"num_workers": count, "use_gpu": True}
    # The most cores for each worker with which the nodes still have room for all the workers.
    share = max(n for n in range(1, max(cores) + 1) if sum(c // n for c in cores) >= count)
    return {"num_workers": count, "resources_per_worker": {"CPU": share}}


def _fit(job: Job, url: str, scaling: dict[str, Any]) -> str | None:
    """Make one attempt, and return what Ray has to say if it did not end well."""
    from ray.train.torch import TorchConfig, TorchTrainer

    from infra.devices.backends.hosts import patience

    train = importlib.import_module("ray.train")  # It chooses its classes when it is imported.
    logging.getLogger("ray.train").setLevel(logging.ERROR)
    storage.remove(job.url("ray"))  # Ray Train would take it for a run to continue.
    fs, path = storage.filesystem(job.url("ray"))
    # Ray tries for about a minute at a time to find room for the group.
    waits = math.ceil(job.compute.stall_minutes)
    trainer = TorchTrainer(
        _work,
        train_loop_config={"url": url},
        torch_config=TorchConfig(timeout_s=int(patience(job.compute).total_seconds())),
        scaling_config=train.ScalingConfig(**scaling),
        run_config=train.RunConfig(
            name="group",
            storage_path=path,
            storage_filesystem=None if storage.is_local(url) else PyFileSystem(FSSpecHandler(fs)),
            failure_config=train.FailureConfig(controller_failure_limit=waits),
        ),
    )
    try:
        trainer.fit()
    except train.TrainingFailedError as error:
        if trouble := driver_trouble(str(error)):
            raise UserError(trouble) from error
        return " ".join(str(error).split())[:600]
    return None


def _work(config: dict[str, str]) -> None:
    """Run the job on one of the group's workers."""
    from tasks.jobs.host.runner import attempt

    ended = attempt(config["url"], threading.Event())
    if ended.outcome not in ("finished", "stopped"):
        raise RuntimeError(ended.message)  # Ray then ends the workers that wait for this one.


if __name__ == "__main__":
    main(sys.argv[1])
