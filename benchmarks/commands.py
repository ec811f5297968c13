"""The seconds that `run smoke` takes, a fully cached run, and `generate` at the demo's size."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.turns import timed

# Training it for longer would change neither figure.
_SHORT = ["vae.train.steps=2", "vae.min_code_usage=0", "dalle.train.steps=2"]


def measure() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as home:

        def seconds(*arguments: str) -> float:
            line = [str(Path(sys.executable).with_name("tessera")), *arguments]
            options: dict[str, Any] = {"env": os.environ | {"TESSERA_HOME": home}, "cwd": home}
            return timed(lambda: subprocess.run(line, check=True, capture_output=True, **options))

        run = ["run", "demo", *(part for each in _SHORT for part in ("--set", each))]
        seconds(*run)
        commands = {"cached_run": run, "generate": ["generate", "models:/demo/1", "a red circle"]}
        # The first run has made the databases. New storage each time leaves nothing cached.
        smoke = (
            seconds("run", "smoke", "--name", f"s{n}", "--set", f"storage={n}s") for n in (1, 2)
        )
        return {"smoke_seconds": round(min(smoke), 1)} | {
            f"{name}_seconds": round(statistics.median(seconds(*each) for _ in range(3)), 1)
            for name, each in commands.items()
        }
