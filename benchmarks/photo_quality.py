"""How far a model's samples, and its VAE's reconstructions, are from some test photographs.

    python -m benchmarks.photo_quality MODEL TEST_SOURCE SHEET.png

MODEL may be a VAE alone. A sample is drawn for the caption of each test image.
"""

import json
import sys
from pathlib import Path

import torch

from benchmarks.classifier import read_labelled
from benchmarks.reference import COUNT, Reference
from infra import storage
from infra.sheets import SheetRow, contact_sheet
from models.io.loading import ModelFiles
from tasks.artifacts.bundles import locator
from tasks.artifacts.stored_models import find_model
from tasks.evaluation.metrics.task_metrics import pixels_of
from tasks.inference.loading import open_model

_CAPTIONS_SHOWN = 16
_SAMPLES_SHOWN = 6


@torch.no_grad()
def measure(model: str, source: str, sheet: Path) -> dict[str, object]:
    stored = find_model(model)
    test, captions = read_labelled(source, stored.policy, str(storage.home() / "storage"))
    reference = Reference(test)
    vae = ModelFiles(locator(stored.files)).load_autoencoder("cpu")
    copies = torch.cat([vae.decode(vae.encode(each)) for each in test[:COUNT].split(16)])
    results: dict[str, object] = {"reconstructions": reference.distances(copies)}
    shown = slice(0, COUNT, COUNT // _SAMPLES_SHOWN + 1)
    rows: list[SheetRow] = [("Test images", [*test[shown].numpy()])]
    rows.append(("Reconstructed", [*copies[shown].numpy()]))
    if "transformer.json" in stored.files:
        bundle = open_model(stored)
        wanted = captions[:COUNT]
        drawn = {
            text: bundle.generate(text, wanted.count(text), seed=seed)
            for seed, text in enumerate(sorted(set(wanted)))
        }
        samples = pixels_of([image for images in drawn.values() for image in images])
        results["samples"] = reference.distances(torch.from_numpy(samples))
        some = list(drawn)[:: -(-len(drawn) // _CAPTIONS_SHOWN)]
        rows += [(text, [*drawn[text][:_SAMPLES_SHOWN]]) for text in some]
    contact_sheet(rows, columns=2).save(sheet)
    return results


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    print(json.dumps(measure(sys.argv[1], sys.argv[2], Path(sys.argv[3])), indent=1))
