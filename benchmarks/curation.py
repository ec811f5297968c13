"""Does curation find faults that were planted among photographs, and spare the rest?

    python -m benchmarks.curation FOLDER COUNT [--costs]

FOLDER has images and a `captions.jsonl`, of which COUNT are used. A copy counts as found if it or
its original is dropped as a duplicate.

With `--costs`, it gives instead the processor seconds of checking, sharding and curating those
images at 32 px, from nothing and after one another, and of curating after 20 more are added.
"""

import functools
import json
import os
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from benchmarks.planted import plant
from infra import storage
from tasks.data.check.inspection import check_dataset
from tasks.data.config import DataConfig
from tasks.data.ingest.sharding import shard_dataset
from tasks.stages.curate.config import CurateConfig
from tasks.stages.curate.curation import Curation
from tasks.stages.curate.output import dropped

_SHARES = (0.04, 0.05, 0.06, 0.07)
_ADDED = 20


def score(faults: dict[str, str], reasons: dict[str, str], count: int) -> dict[str, str]:
    """Count the faults that were found, and the good images that were dropped."""
    found = Counter[str]()
    planted = Counter[str]()
    others = set(reasons)
    for name, fault in faults.items():
        kind = fault if fault in ("blank", "wrong caption") else "copies"
        same = {name, name.replace("-copy", "")}
        planted[kind] += 1
        if kind == "copies":
            hit = next((each for each in same if reasons.get(each) == "near duplicate"), None)
            # Where both went for their caption, a good image is lost but no copy is left.
            hit = hit or next((each for each in sorted(same) if each in reasons), None)
        else:
            hit = name if name in reasons else None
        found[kind] += hit is not None
        others -= {hit}
    num_good = count - planted["wrong caption"]
    results = {kind: f"{found[kind]} of {total}" for kind, total in planted.items()}
    why = dict(Counter(reasons[each] for each in others))
    return results | {"good images dropped": f"{len(others)} of {num_good}: {why}"}


def measure(source: Path, count: int) -> dict[str, object]:
    results: dict[str, object] = {}
    with tempfile.TemporaryDirectory() as temp:
        faults = plant(source, Path(temp, "data"), count, seed=1)
        count = len(list(Path(temp, "data").glob("?????.jpg")))
        for share in (0, *_SHARES):
            config = CurateConfig(near_duplicates=True, blank=True, drop_least_similar=share)
            curation = Curation.of(DataConfig(f"{temp}/data"), config)
            output, _ = curation.run(str(storage.home() / "storage"))
            reasons = {each["image"]: each["reason"] for each in dropped(output)}
            results[f"drop_least_similar={share}"] = score(faults, reasons, count)
    return results


def costs(source: Path, count: int) -> dict[str, float]:
    seconds = {}

    def time(name: str, work: Callable[[str], object], root: str) -> None:
        before = sum(os.times()[:4])  # With the workers, which have ended by the second reading.
        work(root)
        seconds[name] = round(sum(os.times()[:4]) - before, 2)

    with tempfile.TemporaryDirectory() as temp:
        lines = (source / "captions.jsonl").read_text().splitlines(keepends=True)[:count]
        folder = shutil.copytree(source, Path(temp, "data"), copy_function=shutil.copyfile)
        folder.chmod(0o700)
        (folder / "captions.jsonl").write_text("".join(lines[:-_ADDED]))
        data = DataConfig(str(folder), image_size=32)
        shard = functools.partial(shard_dataset, data)
        curate = Curation.of(data, CurateConfig(near_duplicates=True, blank=True)).run

        def check(root: str) -> None:
            with check_dataset(data, root, ["image_size"]) as found:
                found.survey.sheet()

        shard_dataset(replace(data, max_samples=_ADDED), f"{temp}/warm")  # This does the imports.
        time("sharding", shard, f"{temp}/sharded")
        time("check after sharding", check, f"{temp}/sharded")
        time("check", check, f"{temp}/checked")
        time("check again", check, f"{temp}/checked")
        time("sharding after a check", shard, f"{temp}/checked")
        time("curation", curate, f"{temp}/sharded")
        (folder / "captions.jsonl").write_text("".join(lines))
        time("curation after a change", curate, f"{temp}/sharded")
    return seconds


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[3:] not in ([], ["--costs"]):
        sys.exit(__doc__)
    run = costs if sys.argv[3:] else measure
    print(json.dumps(run(Path(sys.argv[1]), int(sys.argv[2])), indent=1))
