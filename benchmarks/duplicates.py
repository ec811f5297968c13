"""The time and memory of finding copies, as the images grow in number.

    python -m benchmarks.duplicates FOLDER COUNT

Each image is a mosaic of four pieces of the JPEGs in FOLDER, and one in fifty gets a cropped copy.
"""

import json
import math
import random
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from tasks.data.dedup.duplicates import find_copies
from tasks.data.dedup.fingerprints import SIDE, fingerprint
from tasks.data.scratch import insert, scratch_database

_PHOTOS = 1000
_COPIED_EVERY = 50


def mosaics(folder: Path, count: int) -> Iterator[tuple[int, bytes, int]]:
    chance = random.Random(0)
    half = SIDE // 2
    paths = sorted(folder.rglob("*.jpg"))
    step = math.ceil(len(paths) / _PHOTOS)
    photos = [Image.open(each).resize((96, 96)) for each in paths[::step]]
    image = Image.new("RGB", (SIDE, SIDE))
    for number in range(count):
        if number % _COPIED_EVERY == 1:
            yield number, fingerprint(image.crop((2, 1, SIDE - 1, SIDE - 3))), SIDE - 4
            continue
        for corner in [(0, 0), (half, 0), (0, half), (half, half)]:
            x = chance.randrange(96 - half)
            y = chance.randrange(96 - half)
            image.paste(chance.choice(photos).crop((x, y, x + half, y + half)), corner)
        yield number, fingerprint(image), SIDE


def measure(folder: Path, count: int) -> dict[str, object]:
    db = scratch_database()
    db.execute("CREATE TABLE images (number INT, fingerprint BLOB, side INT)")
    insert(db, "images", mosaics(folder, count))
    started = time.monotonic()
    copies = dict(find_copies(db, db.execute("SELECT * FROM images")))
    planted = range(1, count, _COPIED_EVERY)
    found = sum(copies.get(each) == each - 1 for each in planted)
    return {
        "seconds": round(time.monotonic() - started, 1),
        "peak_gb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, 2),
        "found": round(found / len(planted), 4),
        "wrongly_found": len(copies) - found,
    }


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    print(json.dumps(measure(Path(sys.argv[1]), int(sys.argv[2])), indent=1))
