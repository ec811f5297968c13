"""The wall time of a command, and the peak memory of it and all its descendants.

    python -m benchmarks.resources tessera demo

Memory is the proportional set size, which counts shared pages once. Only Linux reports it;
elsewhere resident sizes are added up, which overstates.
"""

import contextlib
import json
import subprocess
import sys
import time

import psutil


def memory(root: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                linux = sys.platform == "linux"
                total += process.memory_full_info().pss if linux else process.memory_info().rss
    return total


def main(command: list[str]) -> int:
    started = time.monotonic()
    peak = 0
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            peak = max(peak, memory(psutil.Process(process.pid)))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(2)
    seconds = round(time.monotonic() - started, 1)
    print(json.dumps({"seconds": seconds, "peak_gb": round(peak / 1e9, 2)}), file=sys.stderr)
    return process.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
