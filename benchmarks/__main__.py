"""`python -m benchmarks NAME... [--json]` runs Tessera and a peer in turn on the same work.

With no name, it runs them all. Each has a process of its own, so that none warms another's caches.
"""

import argparse
import importlib
import json
import subprocess
import sys

BENCHMARKS = {
    "train-example": "training:example",
    "train-dense": "training:dense",
    "train-share": "matmul_share:measure",
    "threads": "threads:measure",
    "busy": "busy:measure",
    "sample": "sampling:measure",
    "sample-janus": "published.speed:sampling",
    "lora-1b": "published.speed:billion",
    "lora-klein": "published.klein_speed:step",
    "sample-klein": "published.klein_speed:drawing",
    "lora-again": "published.klein_speed:second_run",
    "shard": "shard:measure",
    "codecs": "codecs:measure",
    "loader": "loader:measure",
    "encode": "encode:measure",
    "latents": "latents:measure",
    "tracing": "tracing:measure",
    "bucket": "bucket:measure",
    "commands": "commands:measure",
    "serving": "serving:measure",
}
ON_A_GPU = {"train-1b": "training:billion", "sample-1b": "sampling:billion"}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    known = BENCHMARKS | ON_A_GPU
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known))
    parser.add_argument("--json", action="store_true", help="one object on a line for each")
    options = parser.parse_args()
    if unknown := set(options.names) - known.keys():
        parser.error(f"there is no {min(unknown)}; choose from {', '.join(known)}")
    if len(options.names) != 1:
        for name in options.names or BENCHMARKS:
            flags = ["--json"] if options.json else []
            subprocess.run([sys.executable, "-m", "benchmarks", name, *flags], check=True)
        return
    module, function = known[options.names[0]].split(":")
    result = getattr(importlib.import_module(f"benchmarks.{module}"), function)()
    print(json.dumps({"name": options.names[0], **result}, indent=None if options.json else 2))


if __name__ == "__main__":
    main()
