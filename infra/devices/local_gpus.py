"""The GPUs that this machine has, and whether torch can compute on them."""

import contextlib
import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_DEVICE_FILES = Path("/dev")
_SECONDS_FOR_THE_DRIVER = 60
_UNUSABLE = re.compile(
    r"The NVIDIA driver on your system is too old( \(.*?\))?|CUDA driver version is insufficient"
    "|no kernel image is available|only supported with GPUs, no GPUs found"
)
# Torch may count a GPU that its build has no kernels for, so one kernel is run.
_PROBE = """
import sys, torch
if not (torch.version.cuda or torch.version.hip):
    sys.exit(f"torch {torch.__version__} was built without CUDA")
try:
    torch.ones(8, device="cuda").sum().item()
except Exception as error:
    sys.exit(str(error).strip().splitlines()[0])
"""


def has_apple_gpu() -> bool:
    """Tell whether torch can use `mps`. What hides NVIDIA's GPUs hides this one too."""
    if sys.platform != "darwin" or _are_hidden():
        return False
    import torch

    return torch.backends.mps.is_available()


def _are_hidden() -> bool:
    return os.environ.get(_VISIBLE, "all").strip() in ("", "-1")


def driver_trouble(error: str) -> str | None:
    """Give the cause and the remedy, if an error says that a worker's torch cannot use its GPU."""
    if not (found := _UNUSABLE.search(error)):
        return None
    return (
        f"A worker's torch cannot use its GPU: {found[0]}. Update that machine's driver, or "
        "install a torch there that is built for its GPU and driver "
        "(see docs/guides/installing.md)."
    )


def gpu_names() -> list[str]:
    """Ask NVIDIA's driver, not torch. GPUs that the user has hidden from CUDA do not count."""
    if _are_hidden():
        return []
    listing = ""
    if program := shutil.which("nvidia-smi"):
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            listing = subprocess.run(
                [program, "-L"], capture_output=True, text=True, timeout=_SECONDS_FOR_THE_DRIVER
            ).stdout
    names = re.findall(r"(?m)^GPU \d+: (.+?)(?: \(UUID.*)?$", listing)
    # After an update of the driver, nvidia-smi fails until the machine is restarted.
    return names or ["NVIDIA GPU" for _ in _DEVICE_FILES.glob("nvidia[0-9]*")]


def why_torch_cannot_use_gpus() -> str | None:
    """Try in another process, so that this one holds none of a GPU's memory afterwards."""
    try:
        _probe(os.environ.get(_VISIBLE))
    except subprocess.CalledProcessError as error:
        lines = error.stderr.strip().splitlines()
        return lines[-1] if lines else f"it ended with status {error.returncode}"
    return None


@functools.cache
def _probe(_visible: str | None) -> None:
    """A success is remembered, since a run is checked more than once. A failure raises."""
    # With -P, a torch.py in the user's folder is not taken for the library.
    subprocess.run([sys.executable, "-P", "-c", _PROBE], capture_output=True, text=True, check=True)


@contextlib.contextmanager
def hiding_gpus() -> Iterator[None]:
    """Processes that are started meanwhile find no GPU."""
    before = os.environ.get(_VISIBLE)
    os.environ[_VISIBLE] = ""
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(_VISIBLE, None)
        else:
            os.environ[_VISIBLE] = before
