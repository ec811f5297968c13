"""Timing contestants in turn, so that a busy moment on the machine does not favour one."""

import subprocess
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

PEERS = Path(__file__).parent / "peers"


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def rates(turns: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Return the best rate of each turn, since a shared machine only ever slows one down."""
    found = [{name: turn() for name, turn in turns.items()} for _ in range(rounds)]
    return {name: max(each[name] for each in found) for name in turns}


def report(found: Mapping[str, float], against: str, unit: str) -> dict[str, Any]:
    """Summarise the rates in `found`, which has "ours", the peer to go by, and any others."""
    result: dict[str, Any] = {"ratio": round(found["ours"] / found[against], 2)}
    result |= {"ours": round(found["ours"], 2), "peer": round(found[against], 2)}
    others = {n: round(rate, 2) for n, rate in found.items() if n not in ("ours", against)}
    return result | {"unit": unit, "against": against} | ({"others": others} if others else {})


def peer_python(name: str) -> str:
    """Return the Python of an environment with that library, making it the first time."""
    subprocess.run([PEERS / "install", name], check=True, stdout=2)
    return str(PEERS.parents[1] / f".venv-{name}" / "bin" / "python")
