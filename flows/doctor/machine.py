"""The checks of this machine: its device, its packages, its memory and its disks."""

import importlib.metadata
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil

from flows.config import RunConfig
from flows.doctor.faults import LimitationError
from flows.planning.device_check import check_gpus
from infra import storage
from infra.devices.accelerators import GIB
from infra.devices.compute import num_local_cores
from infra.errors import UserError
from infra.installation import command_for_extra
from infra.storage.room import free_bytes

_LEAST_MEMORY = 3 * GIB
"""The flow, Prefect's server and one small job take about this much together."""
_LEAST_DISK = GIB
_DISK_FOR_A_BASE = 30 * GIB
_FOR_TUNING = ("diffusers", "peft", "transformers", "bitsandbytes")


def device(run: RunConfig) -> str:
    import torch

    from infra.devices.backends import Backend

    compute = run.compute
    if compute.target != "local" or compute.uses_xla:
        return f"Training has compute.target={compute.target}, whose devices a run checks itself."
    check_gpus(compute)
    backend = Backend.on(compute.device)
    found = f"Training runs {backend.describe()}"
    if backend.device.type == "cuda":
        free = (torch.cuda.mem_get_info(number) for number in range(torch.cuda.device_count()))
        sizes = ", ".join(f"{_gib(left)} of {_gib(whole)}" for left, whole in free)
        return f"{found}. The GPUs have {sizes} free."
    if backend.device.type == "cpu" and compute.device == "auto":
        raise LimitationError(
            f"{found}, with {num_local_cores()} cores. That suits demo, small, flow and photos. "
            "For lora, subject and the other recipes, use a machine with a GPU."
        )
    return f"{found}."


def driver(_: RunConfig) -> str:
    import torch

    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    version = "none"
    if program := shutil.which("nvidia-smi"):
        query = [program, "--query-gpu=driver_version", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True)
        version = answer.stdout.strip().partition("\n")[0]
        if answer.returncode:
            raise UserError(
                f"nvidia-smi fails: {version or answer.stderr.strip()} Restart the machine if its "
                "driver was updated, or else install the driver again."
            )
    return f"torch {torch.__version__} is built with {build}. NVIDIA's driver: {version}."


def packages(_: RunConfig) -> str:
    try:
        versions = [f"{name} {importlib.metadata.version(name)}" for name in _FOR_TUNING]
    except importlib.metadata.PackageNotFoundError as error:
        raise LimitationError(
            f"{error.name} is not installed, which lora, subject, finetune and latent need. Run: "
            f"{command_for_extra('finetune')}"
        ) from None
    return f"Python {platform.python_version()} on {platform.machine()}, {', '.join(versions)}."


def memory(_: RunConfig) -> str:
    sizes = psutil.virtual_memory()
    found = f"{_gib(sizes.available)} of {_gib(sizes.total)} are free."
    if sizes.available < _LEAST_MEMORY:
        raise LimitationError(f"{found} A run may be killed for that. Close other programs.")
    return found


def disk(run: RunConfig) -> str:
    """Each folder comes with the setting that moves it."""
    folders = {"TESSERA_HOME": storage.home(), "TMPDIR": Path(tempfile.gettempdir())}
    if storage.is_local(run.root):
        folders["storage"] = Path(run.root)
    from huggingface_hub import constants

    folders["HF_HOME"] = Path(constants.HF_HUB_CACHE)
    free = {name: free_bytes(folder) for name, folder in folders.items()}
    found = f"Free: {', '.join(f'{_gib(size)} for {name}' for name, size in free.items())}."
    fullest = min(free, key=free.__getitem__)
    if free[fullest] < _LEAST_DISK:
        raise UserError(f"{found} Make room with `tessera gc`, or set {fullest} to a larger disk.")
    if free["HF_HOME"] < _DISK_FOR_A_BASE:
        raise LimitationError(
            f"{found} A published base may not fit. Set HF_HOME to a larger disk."
        )
    return found


def _gib(num_bytes: int) -> str:
    return f"{num_bytes / GIB:,.1f} GiB"
