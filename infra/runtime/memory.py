"""Settings of the garbage collector and the allocator, for processes that are ours alone."""

import atexit
import ctypes
import gc
import platform
import sys

# The numbers of the options of `mallopt`, from the system's headers.
_TRIM_THRESHOLD = -1
_TOP_PAD = -2
_MMAP_MAX = -4
_MADV_POPULATE_WRITE = 23


def collect_garbage_seldom() -> None:
    """Collect garbage less often, and not at exit.

    Walking the many objects of torch, Prefect and MLflow is a third of starting and ending.
    """
    gc.set_threshold(50_000)
    atexit.register(_skip_the_last_collection)


def _skip_the_last_collection() -> None:
    if "triton" not in sys.modules:  # Its newer versions print each object that is left as a leak.
        gc.freeze()


def keep_freed_memory() -> None:
    """Have glibc keep the blocks that are freed, and not hand large ones back to the kernel."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_MAX, 0)
        mallopt(_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_TOP_PAD, 64 * 2**20)


def populate(address: int, size: int) -> None:
    """Get all the pages of a new mapping in one call, and not by a fault for each."""
    if sys.platform == "linux":  # A kernel that is too old for this declines it.
        madvise = ctypes.CDLL(None).madvise
        madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), _MADV_POPULATE_WRITE)


def tune_for_compute() -> None:
    """Prepare this process for long work on tensors."""
    import torch

    from infra.runtime.spinning import share_the_cores

    # Denormal numbers turn up in Adam's running squares, and are many times slower.
    torch.set_flush_denormal(True)
    # Otherwise each step's large tensors are mapped anew, and page faults can take a fifth of it.
    keep_freed_memory()
    share_the_cores()
