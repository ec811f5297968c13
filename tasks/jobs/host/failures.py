"""Telling from an exception whose fault it is, and so whether another attempt could succeed."""

import functools
import re
import traceback

import torch

from infra.devices.backends.hosts import is_loss_of_peer
from infra.devices.local_gpus import driver_trouble
from infra.errors import StorageError, UserError
from infra.storage.manifest import DamagedError
from models.config import ModelError
from tasks.jobs.exit_status import ExitStatus
from tasks.training.sizing.halving import SmallerBatchError

# torch-xla raises a plain RuntimeError or ValueError, not always with the status code in its text.
# These words mean that the TPU was taken away, came to us broken, or is held by its last user.
_LOST_DEVICE = re.compile(
    "UNAVAILABLE:|DEADLINE_EXCEEDED:|SLICE_FAILURE|Socket closed|TPU initialization failed"
    "|Failed to initialize TPU system|/dev/vfio"
)
# From the compiler or from the allocator. A TPU's vmem is left out, since it holds one kernel's
# blocks, which no smaller batch would shrink.
_XLA_OUT_OF_MEMORY = re.compile(
    "(Ran out of memory in memory space hbm|Attempting to (allocate|reserve) |Out of memory alloc"
    "|RESOURCE_EXHAUSTED:(?=.*(?i:hbm))).*"
)
_SMALL_SHM = re.compile("Error while creating shared memory segment /dev/shm/.*")
_MOST_CHARACTERS = 1000  # Of a library's message, which may go on with a stack trace from C++.


def exit_status_for(error: Exception, host: int, num_hosts: int) -> ExitStatus:
    """Return the exit status of a host whose job raised `error`."""
    ended = functools.partial(ExitStatus, host=host, num_hosts=num_hosts)
    text = str(error)
    gist = " ".join(text.split())[:_MOST_CHARACTERS]
    if isinstance(error, DamagedError):
        return ended("refused", text, damage=[error.url, error.problem])
    if isinstance(error, (UserError, ModelError)):
        return ended("refused", text)
    if found := _SMALL_SHM.search(str(error.__cause__ or error)):  # It also reads as a full disk.
        remedy = "Give /dev/shm more room, as with `docker run --shm-size=8g` or `--ipc=host`."
        return ended("refused", f"NCCL says: {found[0]}\n{remedy}")
    if isinstance(error, (StorageError, SmallerBatchError)):
        return ended("lost", text)
    if is_loss_of_peer(error):
        return ended("lost", f"Host {host} lost touch with another: {gist}", lost_peer=True)
    remedy = "Lower train.microbatch_size, or set train.activation_checkpointing=true."
    if isinstance(error, torch.OutOfMemoryError):
        return ended("refused", f"{text.partition('. ')[0]}. {remedy}")
    if text.startswith("MPS backend out of memory"):  # It is a plain RuntimeError.
        return ended("refused", f"Apple's GPU is out of memory. {remedy}")
    if trouble := driver_trouble(text):
        return ended("refused", trouble)
    if found := _XLA_OUT_OF_MEMORY.search(text):
        return ended("refused", f"XLA is out of memory: {found[0].rstrip('.')}. {remedy}")
    if _LOST_DEVICE.search(text):
        return ended("lost", f"Host {host} lost its device: {gist}")
    return ended("failed", "".join(traceback.format_exception(error)))
