"""Tuning of the C allocator, for processes that do nothing but compute."""

import ctypes
import platform

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3


def keep_freed_memory() -> None:
    """Reuse freed blocks instead of handing them back to the kernel.

    By default glibc returns each step's activations, and the next step then takes a page fault
    for every 4 KiB of them, which can be a third of its time on a virtual machine.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 32 * 2**20)  # The most that it accepts.
        mallopt(_TRIM_THRESHOLD, 2**30)
        mallopt(_TOP_PAD, 64 * 2**20)
