"""Tuning for processes that do nothing but compute."""

import ctypes
import platform

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_MAX = -1, -2, -4


def tune_for_compute() -> None:
    import torch

    # Denormal numbers turn up in Adam's running squares, and are many times slower.
    torch.set_flush_denormal(True)
    # By default glibc hands each step's activations back to the kernel, and the next step then
    # takes a page fault for every 4 KiB of them: up to a third of its time on a virtual machine.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_MAX, 0)
        mallopt(_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_TOP_PAD, 64 * 2**20)
