"""The seconds that `run smoke` takes, and those of the commands that should be over at once."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.turns import timed
from infra.runtime import processes
from infra.services.embedded import prefect_api

# A model of the demo's size. Training it for longer would change no figure.
_RUN = [
    *("run", "demo", "--set", "vae.train.steps=2", "--set", "vae.min_code_usage=0"),
    *("--set", "dalle.train.steps=2"),
]
_SHORT_COMMANDS = {
    "cached_run": _RUN,
    "generate": ["generate", "models:/demo/1", "a red circle"],
    "help": ["--help"],
    "models_list": ["models", "list"],
}


def measure() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as home, processes.environment({"TESSERA_HOME": home}):
        _seconds(_RUN)  # This also makes the databases.
        # New storage each time leaves nothing cached.
        smokes = [["run", "smoke", "--name", f"s{n}", "--set", f"storage={n}s"] for n in (1, 2)]
        found = {"smoke": min(map(_seconds, smokes))}
        found |= {name: _median_seconds(each) for name, each in _SHORT_COMMANDS.items()}
        found["mistake"] = _median_seconds(["run", "small", "--set", "dalle.laro=1"], status=2)
        with prefect_api():
            found["cached_run_with_a_running_server"] = _median_seconds(_RUN)
    return {f"{name}_seconds": round(seconds, 2) for name, seconds in found.items()}


def _median_seconds(arguments: list[str], status: int = 0) -> float:
    return statistics.median(_seconds(arguments, status) for _ in range(3))


def _seconds(arguments: list[str], status: int = 0) -> float:
    def run() -> None:
        line = [str(Path(sys.executable).with_name("tessera")), *arguments]
        result = subprocess.run(line, capture_output=True, text=True, cwd=os.getenv("TESSERA_HOME"))
        if result.returncode != status:
            raise RuntimeError(result.stderr)

    return timed(run)
