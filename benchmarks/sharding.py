"""The shard stage's time and peak memory as the data grow, and its rate from a slow server.

    python -m benchmarks.sharding [COUNT]...

Each dataset is a JSONL manifest and a file for each image. The images are 8 pixels wide, so
what is measured is the cost of a sample and not that of decoding it. Each is sharded, and then
again with 1,000 more images.
"""

import functools
import http.server
import itertools
import json
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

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
    print(json.dumps(result | {"manifest_bytes": Path(output.uri, MANIFEST).stat().st_size}))


def from_disk(count: int) -> dict[str, dict[str, float]]:
    code = "import sys, benchmarks.sharding as own; own.shard_once(*sys.argv[1:])"
    measured = [sys.executable, "-m", "benchmarks.resources", sys.executable, "-c", code]
    found = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, numbers in {"first": range(count), "added": range(count, count + _ADDED)}.items():
            data = Path(scratch, "data")
            write_dataset(data, numbers)
            line = [*measured, str(data), f"{scratch}/out"]
            done = subprocess.run(line, capture_output=True, check=True)
            found[name] = json.loads(done.stdout) | json.loads(done.stderr.splitlines()[-1])
    return found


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


if __name__ == "__main__":
    counts = [int(each) for each in sys.argv[1:]] or [100_000, 1_000_000]
    results = {"urls": from_urls()} | {str(count): from_disk(count) for count in counts}
    print(json.dumps(results, indent=1))
