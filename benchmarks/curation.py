"""Does curation find faults that were planted among photographs, and spare the rest?

    python -m benchmarks.curation FOLDER COUNT

FOLDER has images and a `captions.jsonl`, of which COUNT are used. A copy counts as found if it or
its original is dropped as a duplicate.
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.planted import plant
from infra import storage
from tasks.data.config import DataConfig
from tasks.stages.curate.config import CurateConfig
from tasks.stages.curate.curation import Curation
from tasks.stages.curate.output import dropped

_SHARES = (0.04, 0.05, 0.06, 0.07)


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


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    print(json.dumps(measure(Path(sys.argv[1]), int(sys.argv[2])), indent=1))
