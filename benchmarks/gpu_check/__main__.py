"""`python -m benchmarks.gpu_check [PART]...` runs all that needs a GPU, the most valuable first.

Each part writes its log as it goes and its figures when it ends, since the GPU may be taken away.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class _Part(NamedTuple):
    minutes: int
    """It is stopped after these."""
    command: tuple[str, ...]
    """A module and its arguments."""
    needs: tuple[str, ...] = ()
    """The modules that it imports beside `_ALWAYS_NEEDED`."""


def _tests(minutes: int, chosen: str) -> _Part:
    options = "--noconftest", "-o", "addopts=", "-v", "-ra", "-k", chosen
    return _Part(minutes, ("pytest", *options, "tests/devices/test_cuda.py"), ("pytest",))


_PARTS = {
    "correctness": _tests(3, "not resumed and not compiled"),
    "resuming": _tests(1, "resumed"),
    "memory": _Part(4, ("benchmarks.gpu_check.memory",)),
    "train-1b": _Part(7, ("benchmarks", "--json", "train-1b"), ("transformers",)),
    "sample-1b": _Part(5, ("benchmarks", "--json", "sample-1b"), ("transformers",)),
    "compiling": _tests(6, "compiled"),
    "training": _Part(5, ("benchmarks.gpu_check.training", "{out}")),
}
_ALWAYS_NEEDED = ("numpy", "PIL", "safetensors", "tokenizers")
_PACKAGE_NAMES = {"PIL": "pillow"}
_ROOT = Path(__file__).parents[2]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(_PARTS))
    parser.add_argument("--out", type=Path, default=Path("gpu-check"), help="the output folder")
    parser.add_argument("--rehearse", action="store_true", help="use the CPU and tiny models")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - _PARTS.keys():
        parser.error(f"there is no {min(unknown)}; choose from {', '.join(_PARTS)}")
    if absent := _absent(("torch", *_ALWAYS_NEEDED)):
        parser.error(f"every part needs this first: {sys.executable} -m pip install {absent}")
    import torch

    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("torch finds no GPU here; --rehearse runs a small copy on the CPU")
    device = "a rehearsal on the CPU" if options.rehearse else torch.cuda.get_device_name()
    out = options.out.absolute()
    out.mkdir(parents=True, exist_ok=True)
    num_failed = 0
    for name in options.parts or _PARTS:
        result: dict[str, object] = {"part": name, "device": device, "torch": torch.__version__}
        if absent := _absent(_PARTS[name].needs):
            result["skipped"] = f"it needs {absent}"
        else:
            result |= _run(name, out, options.rehearse)
            num_failed += not result["passed"]
        (out / f"{name}.json").write_text(json.dumps(result, indent=1) + "\n")
        print(json.dumps(result), flush=True)
    print(f"The figures, the logs and the sample sheet are in {out}.")
    return int(num_failed > 0)


def _absent(modules: Sequence[str]) -> str:
    """Name the packages of those modules that are not installed."""
    absent = [each for each in modules if not importlib.util.find_spec(each)]
    return " ".join(_PACKAGE_NAMES.get(each, each) for each in absent)


def _run(name: str, out: Path, is_rehearsal: bool) -> dict[str, object]:
    part = _PARTS[name]
    started = time.monotonic()
    command = [sys.executable, "-u", "-m", *(word.format(out=out) for word in part.command)]
    env = os.environ | {"TESSERA_REHEARSE": "1" if is_rehearsal else ""}
    log = out / f"{name}.log"
    with log.open("w") as file:
        try:
            ended = subprocess.run(
                command, stdout=file, stderr=file, cwd=_ROOT, env=env, timeout=60 * part.minutes
            )
            passed = ended.returncode == 0
        except subprocess.TimeoutExpired:
            print(f"\nIt was stopped after {part.minutes} minutes.", file=file)
            passed = False
    lines = log.read_text().splitlines()
    figures: dict[str, object] = {}
    for line in lines:
        if line.startswith('{"'):
            figures |= json.loads(line)
    result = {"passed": passed, "seconds": round(time.monotonic() - started)}
    return result | (figures or {"last_line": "".join(lines[-1:])})


if __name__ == "__main__":
    sys.exit(main())
