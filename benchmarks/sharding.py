"""The shard stage's time and peak memory as the data grow, and its rate from a slow server.

    python -m benchmarks.sharding [COUNT]...
    python -m benchmarks.sharding --prepare FOLDER COUNT
    python -m benchmarks.sharding --change FOLDER

Each dataset is a JSONL manifest and a file for each image. The images are 8 pixels wide, so
what is measured is the cost of a sample and not that of decoding it. Each is sharded, and then
again with 1,000 more images and one caption edited in the middle.

A million images take minutes to write and to shard, and 6 GB. `--prepare` does that in a folder
that stays, and each `--change` then makes and measures one such change.
"""

import argparse
import functools
import http.server
import itertools
import json
import resource
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from infra.runtime.mapping import map_here
from infra.storage.manifest import MANIFEST
from tasks.data.config import DataConfig
from tasks.data.ingest.sharding import shard_dataset
from tasks.data.shards.codecs import netpbm_header

_LATENCY_SECONDS = 0.05
_NUM_URLS = 2000
_ADDED = 1000


def write_dataset(folder: Path, numbers: range, prefix: str = "") -> None:
    folder.mkdir(exist_ok=True)
    with (folder / "captions.jsonl").open("a") as manifest:
        for number in numbers:
            name = f"{number // 1000}/{number}.ppm"
            if number % 1000 == 0:
                (folder / name).parent.mkdir()
            (folder / name).write_bytes(netpbm_header((8, 8, 3)) + number.to_bytes(4) * 48)
            row = {"image_path": prefix + name, "caption": f"image number {number}"}
            print(json.dumps(row), file=manifest)


def shard_once(source: str, root: str) -> None:
    """Print how the time divides, and the size of the output's manifest."""
    started = time.monotonic()
    reached: dict[str, float] = {}

    def progress(done: int, total: int | None, note: str = "") -> None:
        reached.setdefault(note, time.monotonic())

    output, _ = shard_dataset(DataConfig(source, image_size=8), root, progress=progress)
    moments = [
        started,
        reached["reading captions"],
        reached["finding what is new"],
        time.monotonic(),
    ]
    spans = (round(end - start, 1) for start, end in itertools.pairwise(moments))
    result = dict(zip(["listing_files", "listing_rows", "the_rest"], spans, strict=True))
    result["processor_seconds"] = round(time.process_time(), 1)
    # Sampling can miss a short peak. Linux gives this one in KiB, and macOS in bytes.
    unit = 1 if sys.platform == "darwin" else 1024
    result["own_peak_gb"] = round(
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9, 2
    )
    result |= {name: output.metrics[name] for name in ("read", "decoded")}
    print(json.dumps(result | {"manifest_bytes": Path(output.uri, MANIFEST).stat().st_size}))


def _measure(folder: Path) -> dict[str, float]:
    code = "import sys, benchmarks.sharding as own; own.shard_once(*sys.argv[1:])"
    measured = [sys.executable, "-m", "benchmarks.resources", sys.executable, "-c", code]
    line = [*measured, str(folder / "data"), str(folder / "out")]
    done = subprocess.run(line, capture_output=True, check=True)
    return json.loads(done.stdout) | json.loads(done.stderr.splitlines()[-1])


def prepare(folder: Path, count: int) -> dict[str, float]:
    """Write a dataset, and measure its first sharding."""
    folder.mkdir(parents=True, exist_ok=True)
    write_dataset(folder / "data", range(count))
    return _measure(folder)


def change(folder: Path) -> dict[str, float]:
    """Edit a caption and add images to a prepared dataset, and measure its sharding."""
    manifest = folder / "data" / "captions.jsonl"
    lines = manifest.read_text().splitlines(keepends=True)
    middle = len(lines) // 2
    lines[middle] = lines[middle].replace("image number", "an image number")
    manifest.write_text("".join(lines))
    write_dataset(folder / "data", range(len(lines), len(lines) + _ADDED))
    return _measure(folder)


def from_disk(count: int) -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as scratch:
        return {"first": prepare(Path(scratch), count), "added": change(Path(scratch))}


class _SlowHandler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self) -> None:
        time.sleep(_LATENCY_SECONDS)
        super().do_GET()

    def log_message(self, *arguments: object) -> None:
        pass


def from_urls() -> dict[str, float]:
    """Shard from a slow server with one worker, in this process, which the server shares."""
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "data")
        handler = functools.partial(_SlowHandler, directory=str(data))
        with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
            server.socket.listen(128)
            threading.Thread(target=server.serve_forever, daemon=True).start()
            write_dataset(data, range(_NUM_URLS), f"http://127.0.0.1:{server.server_port}/")
            config = DataConfig(str(data / "captions.jsonl"), image_size=8)
            started = time.monotonic()
            kept = shard_dataset(config, f"{scratch}/out", mapper=map_here)[0].metrics["kept"]
            rate = kept / (time.monotonic() - started)
            server.shutdown()
    return {"images_per_second": round(rate), "one_at_a_time": 1 / _LATENCY_SECONDS}


def main() -> dict[str, Any]:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[100_000])
    parser.add_argument("--prepare", type=Path)
    parser.add_argument("--change", type=Path)
    arguments = parser.parse_args()
    if arguments.prepare:
        return prepare(arguments.prepare, arguments.counts[0])
    if arguments.change:
        return change(arguments.change)
    return {"urls": from_urls()} | {str(count): from_disk(count) for count in arguments.counts}


if __name__ == "__main__":
    print(json.dumps(main(), indent=1))
