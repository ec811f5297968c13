"""Keeping OpenMP's threads from spinning while other programs want the cores.

Between two operations a thread spins, which is fastest on an idle machine. On a busy one it spins
on the core that the thread it waits for could have had, and work takes tens of times as long. The
usual cures are fixed when a process starts, and cost an idle machine a third of its speed. Using
fewer threads for a while would change the last bits of sums, and so a resumed run's result.

GNU's runtime stops spinning by itself whenever it manages more threads than there are cores. So
for as long as our threads are kept waiting, a spare team of them is held asleep.
"""

import contextlib
import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from infra.devices.compute import num_local_cores

_SECONDS_BETWEEN_LOOKS = 0.25
_CROWDED = 0.25
"""Seconds that our threads wait for a core in each second, from which they stop spinning."""
_FREE = 0.15
"""A run's own servers make its threads wait for up to this. One busy process makes it 0.4."""
_LOOKS_UNTIL_FREE = 4
_POLICY_VARIABLES = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")


def share_the_cores() -> None:
    """Keep torch's threads within a container's quota, and from spinning beside other work.

    What the user has set in OpenMP's own variables holds.
    """
    _start_watching(os.getpid())  # A fork has none of its parent's threads.


@functools.cache
def _start_watching(_process_id: int) -> None:
    import torch

    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > num_local_cores():
        torch.set_num_threads(num_local_cores())
    is_chosen = any(name in os.environ for name in _POLICY_VARIABLES)
    is_linux = Path("/proc/self/schedstat").exists()
    if is_linux and torch.get_num_threads() > 1 and not is_chosen:
        threading.Thread(target=_watch, name="spinning", daemon=True).start()


def _watch() -> None:
    follow(_waiting_shares(), _spare_team)


def follow(
    shares: Iterator[float], asleep: Callable[[], contextlib.AbstractContextManager[None]]
) -> None:
    """Stay in the context `asleep` from two crowded looks in a row until several free ones.

    A single crowded look is some program's brief task, which costs less than sleeping would.
    """
    for share in shares:
        if share < _CROWDED or next(shares, 0) < _CROWDED:
            continue
        with asleep():
            num_free = 0
            while num_free < _LOOKS_UNTIL_FREE:
                num_free = num_free + 1 if next(shares, 0) < _FREE else 0


def _waiting_shares() -> Iterator[float]:
    """Yield for how much of each interval this process's threads were waiting for a core."""
    before = _seconds_waited()
    while True:
        started = time.monotonic()
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        now = _seconds_waited()
        waited = sum(seconds - before.get(thread, 0) for thread, seconds in now.items())
        yield waited / (time.monotonic() - started)
        before = now


def _seconds_waited() -> dict[str, float]:
    waited = {}
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # It has just ended.
            waited[thread.name] = int((thread / "schedstat").read_text().split()[1]) / 1e9
    return waited


@contextlib.contextmanager
def _spare_team() -> Iterator[None]:
    """Hold more of OpenMP's threads than there are cores. A team lasts as long as its leader."""
    import torch

    # A lookup in this library finds the runtime that torch itself is linked with.
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    released = threading.Event()

    def lead() -> None:
        if parallel:
            does_nothing = ctypes.CDLL(None).getpid
            parallel(does_nothing, None, (os.cpu_count() or 1) + 1, 0)
        released.wait()

    threading.Thread(target=lead, name="spare team", daemon=True).start()
    try:
        yield
    finally:
        released.set()
