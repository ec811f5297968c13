"""From local 640 x 480 JPEGs to tars at 256 px, on every core. Starting up counts for both."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.photos import photographs, write_folder
from benchmarks.turns import peer_python, rates, report, timed
from infra.devices.compute import num_local_cores

_COUNT = 8192
_OURS = """
import sys
from tasks.data.config import DataConfig
from tasks.data.ingest.sharding import shard_dataset
config = DataConfig(sys.argv[1], image_column="image_path")
assert shard_dataset(config, sys.argv[2])[0].metrics["kept"] == int(sys.argv[3])
"""
_THEIRS = "import json, sys, img2dataset; img2dataset.download(**json.loads(sys.argv[1]))"


def measure() -> dict[str, Any]:
    python = peer_python("img2dataset")
    with tempfile.TemporaryDirectory() as scratch:
        manifest = write_folder(Path(scratch, "data"), photographs(_COUNT))
        out = Path(scratch, "out")
        options = {
            "url_list": str(manifest),
            "input_format": "jsonl",
            "caption_col": "caption",
            "output_folder": str(out),
            "output_format": "webdataset",
            "resize_mode": "center_crop",
            "processes_count": num_local_cores(),
            "thread_count": 2,  # Its 256 are for a network.
            "number_sample_per_shard": _COUNT // num_local_cores(),
            "extract_exif": False,
        }

        def turn(*line: object) -> float:
            shutil.rmtree(out, ignore_errors=True)
            env = os.environ | {"NO_ALBUMENTATIONS_UPDATE": "1"}
            command = list(map(str, line))
            return _COUNT / timed(
                lambda: subprocess.run(command, env=env, check=True, capture_output=True)
            )

        def theirs() -> float:
            rate = turn(python, "-c", _THEIRS, json.dumps(options))
            counts = [json.loads(each.read_text())["successes"] for each in out.glob("*stats.json")]
            assert sum(counts) == _COUNT
            return rate

        turns = {"ours": lambda: turn(sys.executable, "-c", _OURS, manifest, out, _COUNT)}
        found = rates(turns | {"img2dataset": theirs}, 2)
    return report(found, "img2dataset", "images a second")
