"""`python -m benchmarks.two_commits COMMIT [NAME...]` times recipes' steps here and at a commit.

Each checkout has a process of its own, and the two take turns. This file runs in both, with
`recipe_steps.py`, so the commit need not have either.
"""

import contextlib
import json
import os
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

_HERE = Path(__file__).resolve()
_MODELS = {
    "small": ("generator", "small"),
    "small-vae": ("autoencoder", "small"),
    "demo": ("generator", "demo", "dalle.text.vocab_size=300"),  # Its captions have few words.
    "demo-vae": ("autoencoder", "demo"),
    "flow": ("generator", "flow"),
}
_TURNS = 8
_STEPS = 5


def compare(commit: str, names: list[str]) -> dict[str, dict[str, float]]:
    """Return the milliseconds of each model's quickest step, now and then."""
    root = _HERE.parents[1]
    results = {}
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.check_output(["git", "archive", commit], cwd=root)
        subprocess.run(["tar", "x"], input=archive, cwd=old, check=True)
        with _timer(root) as now, _timer(Path(old)) as then:
            for name in names:
                turns = [(now(name), then(name)) for _ in range(_TURNS)]
                ours, theirs = map(min, zip(*turns, strict=True))
                found = {"ms": ours, "ms_at_commit": theirs, "ratio": theirs / ours}
                results[name] = {key: round(value, 2) for key, value in found.items()}
    return results


@contextlib.contextmanager
def _timer(checkout: Path) -> Iterator[Callable[[str], float]]:
    """Yield what times a model's step with the code of a checkout."""
    path = os.pathsep.join([str(checkout), *filter(None, [os.environ.get("PYTHONPATH")])])
    with subprocess.Popen(
        [sys.executable, "-P", _HERE],
        env=os.environ | {"PYTHONPATH": path},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def milliseconds(name: str) -> float:
            assert process.stdout
            print(name, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield milliseconds


def _answer() -> None:
    """Time the quickest of a few steps of each model that a line of the input names."""
    from benchmarks.turns import timed
    from infra.runtime.memory import tune_for_compute

    tune_for_compute()
    makers = runpy.run_path(str(_HERE.with_name("recipe_steps.py")))
    steppers = {}
    for name in map(str.strip, sys.stdin):
        if name not in steppers:
            kind, *settings = _MODELS[name]
            steppers[name] = makers[f"{kind}_stepper"](*settings)
        print(1000 * min(timed(steppers[name].take) for _ in range(_STEPS)), flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(compare(sys.argv[1], sys.argv[2:] or list(_MODELS))))
    else:
        _answer()
