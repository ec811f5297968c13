"""`python -m benchmarks.published.extrapolation MODEL SHEET.png PROMPT...` measures `extrapolate`.

A pipeline draws in klein's 50 steps, and again with fewer passes through its denoiser: by
extrapolating, and by taking fewer steps. The sheet has a row for each way, in the printed order.
"""

import json
import sys
from typing import Any

import numpy as np
from PIL import Image

from tasks import load_bundle

_STEPS = 50
_GUIDANCE = 4.0
_SHARES = (0.5, 0.6)


def main(model: str, sheet: str, *prompts: str) -> None:
    bundle = load_bundle(model)
    ways: list[dict[str, Any]] = [{"steps": _STEPS}]
    for share in _SHARES:
        ways += [{"steps": _STEPS, "extrapolate": share}, {"steps": round(_STEPS * (1 - share))}]
    rows = [np.array(bundle.generate(prompts, guidance=_GUIDANCE, **way)) for way in ways]
    Image.fromarray(np.vstack([np.hstack(list(row)) for row in rows])).save(sheet)
    results = []
    for way, row in zip(ways[1:], rows[1:], strict=True):
        errors = np.square(row.astype(float) - rows[0]).mean((1, 2, 3))
        psnr = 10 * np.log10(255**2 / errors)
        results.append(way | {"mean_psnr": psnr.mean().round(1), "least_psnr": psnr.min().round(1)})
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
