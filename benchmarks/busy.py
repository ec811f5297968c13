"""Training beside a process that keeps one core busy, with and without our control of spinning."""

import contextlib
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from benchmarks import shapes
from benchmarks.training import our_turn

_SMALL = shapes.Shape(8, 8, 8, 512, batch_size=32, width=96, num_layers=3, num_heads=3)
_SETTINGS = {"ours": {}, "plain": {"GOMP_SPINCOUNT": "300000"}}  # That is OpenMP's own default.
_ROUNDS = 3


def measure() -> dict[str, Any]:
    """Return the median samples a second. OpenMP reads its settings once, so each has a process."""
    rates = defaultdict(list)
    for _ in range(_ROUNDS):
        for load in ("alone", "busy"):
            for name, variables in _SETTINGS.items():
                steps = "2" if (name, load) == ("plain", "busy") else "40"
                command = [sys.executable, "-m", __name__, steps]
                with _one_busy_core() if load == "busy" else contextlib.nullcontext():
                    rate = subprocess.check_output(command, env=os.environ | variables)
                rates[f"{name}, {load}"].append(float(rate))
    return {name: round(statistics.median(each), 1) for name, each in rates.items()}


@contextlib.contextmanager
def _one_busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


if __name__ == "__main__":
    print(our_turn(_SMALL, shapes.prepare("cpu"), int(sys.argv[1]))())
