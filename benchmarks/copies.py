"""What it costs to keep copies on one side of the split, and how many still lie on both.

    python -m benchmarks.copies FOLDER COUNT IMAGE_SIZE

COUNT of the JPEGs in FOLDER are sharded alone, and then with a recompressed and a smaller copy of
each. Then a night adds a copy of one in fifty. With `drawn` for FOLDER, the images are crops of
scikit-image's photographs at 640 x 480, many of which are nearly copies to begin with.

All is done in one process, and times are the least processor time of three tries. To compare with
another release, run this file with that release on PYTHONPATH.
"""

import io
import json
import random
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from PIL import Image

from benchmarks.photos import photographs
from infra.runtime.mapping import map_here
from tasks.data.config import DataConfig
from tasks.data.ingest.sharding import shard_dataset
from tasks.data.shards import SPLITS, ShardSet, read_index

_TRIES = 3
_COPIED_LATER_EVERY = 50
_EVAL_FRACTION = 0.1  # More than the default, so that there are enough held-out images to count.


def read_photographs(folder: str, count: int) -> list[bytes]:
    if folder == "drawn":
        return [each.image for each in photographs(count)]
    paths = sorted(Path(folder).rglob("*.jpg"))
    return [path.read_bytes() for path in random.Random(0).sample(paths, min(count, len(paths)))]


def write_copies(folder: Path, originals: list[bytes]) -> None:
    chance = random.Random(0)
    for number, original in enumerate(originals):
        image = Image.open(io.BytesIO(original))
        image.save(folder / f"{number}-recompressed.jpg", quality=chance.randint(30, 70))
        scale = chance.choice([0.5, 0.6, 0.75])
        smaller = image.resize((round(scale * image.width), round(scale * image.height)))
        smaller.save(folder / f"{number}-smaller.jpg")


def shard(source: Path, root: Path, size: int) -> tuple[ShardSet, float]:
    config = DataConfig(str(source), image_size=size, eval_fraction=_EVAL_FRACTION)
    started = time.process_time()
    output, _ = shard_dataset(config, str(root), mapper=map_here)
    return ShardSet(output), time.process_time() - started


def report(source: Path, root: Path, size: int, before: Path | None = None) -> dict[str, float]:
    """Shard into `root`, which starts empty or as a copy of `before`."""
    times = []
    for _ in range(_TRIES):
        shutil.rmtree(root, ignore_errors=True)
        if before:
            shutil.copytree(before, root)
        shards, seconds = shard(source, root, size)
        times.append(seconds)
    sides = defaultdict(set)
    for split in SPLITS:
        for each in shards.shards(split):
            for origin in read_index(each.index)["origin"].to_pylist():
                sides[Path(origin).name.partition("-")[0]].add(split)
    return {
        "seconds": round(min(times), 2),
        "photographs_held_out": sum("eval" in each for each in sides.values()),
        "of_which_also_trained_on": sum(len(each) == 2 for each in sides.values()),
    }


def measure(folder: str, count: int, size: int) -> dict[str, object]:
    originals = read_photographs(folder, count)
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "data")
        images = source / "photograph"
        images.mkdir(parents=True)
        for number, original in enumerate(originals):
            (images / f"{number}-original.jpg").write_bytes(original)
        results = {"alone": report(source, Path(scratch, "alone"), size)}
        write_copies(images, originals)
        results["with_copies"] = report(source, Path(scratch, "copies"), size)
        for number in range(0, len(originals), _COPIED_LATER_EVERY):
            Image.open(io.BytesIO(originals[number])).save(images / f"{number}-later.webp")
        results["a_night"] = report(source, Path(scratch, "night"), size, Path(scratch, "copies"))
    return dict(results)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))))
