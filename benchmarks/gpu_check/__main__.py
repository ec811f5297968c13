"""`python -m benchmarks.gpu_check [PART]...` runs the CUDA tests, benchmarks and a short training.

Each part leaves its figures in the output folder, so parts can be run one at a time.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import time
from pathlib import Path

_PARTS = {
    "tests": (7, "pytest --noconftest -o addopts= -ra tests/devices/test_cuda.py"),
    "train-1b": (7, "benchmarks --json train-1b"),
    "sample-1b": (5, "benchmarks --json sample-1b"),
    "training": (5, "benchmarks.gpu_check.training {out}"),
}
"""The minutes that each is allowed, and the module that it runs with its arguments."""
_PACKAGES = ["numpy", "pyarrow", "pytest", "safetensors", "tokenizers", "transformers"]
_NEEDS = {"PIL": "pillow", "cv2": "opencv-python-headless"} | {name: name for name in _PACKAGES}
_ROOT = Path(__file__).parents[2]


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(_PARTS))
    parser.add_argument("--out", type=Path, default=Path("gpu-check"), help="the output folder")
    parser.add_argument("--rehearse", action="store_true", help="use the CPU and tiny models")
    options = parser.parse_args()
    if unknown := set(options.parts) - _PARTS.keys():
        parser.error(f"there is no {min(unknown)}; choose from {', '.join(_PARTS)}")
    if missing := [name for module, name in _NEEDS.items() if not importlib.util.find_spec(module)]:
        parser.error(f"run this first: {sys.executable} -m pip install {' '.join(missing)}")
    import torch

    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("torch finds no GPU here; --rehearse runs a small copy on the CPU")
    os.environ["TESSERA_REHEARSE"] = "1" if options.rehearse else ""
    device = "a rehearsal on the CPU" if options.rehearse else torch.cuda.get_device_name()
    (out := options.out.absolute()).mkdir(parents=True, exist_ok=True)
    passed = []
    for part in options.parts or _PARTS:
        result = {"part": part, "device": device, "torch": torch.__version__} | _run(part, out)
        (out / f"{part}.json").write_text(json.dumps(result, indent=1) + "\n")
        print(json.dumps(result), flush=True)
        passed.append(result["passed"])
    print(f"The figures, the logs and the sample sheet are in {out}.")
    return int(not all(passed))


def _run(part: str, out: Path) -> dict[str, object]:
    minutes, line = _PARTS[part]
    started = time.monotonic()
    command = [sys.executable, "-m", *(word.format(out=out) for word in line.split())]
    with (log := out / f"{part}.log").open("w") as file:
        try:
            ended = subprocess.run(
                command, stdout=file, stderr=file, cwd=_ROOT, timeout=60 * minutes
            )
            passed = ended.returncode == 0
        except subprocess.TimeoutExpired:
            print(f"\nIt was stopped after {minutes} minutes.", file=file)
            passed = False
    lines = log.read_text().splitlines()
    metrics = [json.loads(line) for line in lines if line.startswith('{"')]
    result = {"passed": passed, "seconds": round(time.monotonic() - started)}
    return result | (metrics[-1] if metrics else {"last_line": "".join(lines[-1:])})


if __name__ == "__main__":
    sys.exit(main())
