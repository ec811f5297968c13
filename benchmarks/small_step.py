"""A step of `small`'s transformer, against the first release's, which is taken from git."""

import contextlib
import functools
import subprocess
import sys
import tempfile
from typing import Any

from benchmarks.turns import PEERS, rates, report

_FIRST_RELEASE = "13728fe"


def measure() -> dict[str, Any]:
    here = PEERS.parents[1]
    with tempfile.TemporaryDirectory() as first, contextlib.ExitStack() as stack:
        tar = subprocess.check_output(["git", "archive", _FIRST_RELEASE], cwd=here)
        subprocess.run(["tar", "x"], input=tar, cwd=first, check=True)
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        turns = {}
        for name, (folder, *arguments) in {
            "ours": (str(here), "now", "modulates"),
            "without caption_modulation": (str(here), "now"),
            "the first release": (first, "first"),
        }.items():
            line = [sys.executable, "-P", str(PEERS / "small_step.py"), *arguments]
            process = stack.enter_context(subprocess.Popen(line, cwd=folder, **pipes))
            turns[name] = functools.partial(_turn, process)
        return report(rates(turns, 3), "the first release", "steps a second")


def _turn(process: subprocess.Popen[str]) -> float:
    assert process.stdout
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())
