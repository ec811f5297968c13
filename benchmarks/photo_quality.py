"""How far a model's samples, and its VAE's reconstructions, are from some test photographs.

    python -m benchmarks.photo_quality MODEL TRAIN_SOURCE TEST_SOURCE SHEET.png [--count COUNT]

MODEL may be a VAE alone. A sample is drawn for the caption of each of COUNT test images. The
judge of whether it fits that caption learns from the training source.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch

from benchmarks.classifier import read_labelled
from benchmarks.reference import COUNT, PhotoReference
from infra import storage
from infra.sheets import SheetRow, contact_sheet
from models.io.loading import ModelFiles
from tasks.artifacts.bundles import locator
from tasks.artifacts.stored_models import find_model
from tasks.evaluation.metrics.reconstruction import psnr
from tasks.evaluation.metrics.task_metrics import pixels_of
from tasks.inference.loading import open_model

_CAPTIONS_SHOWN = 16
_SAMPLES_SHOWN = 6


@torch.no_grad()
def measure(
    model: str, train_source: str, test_source: str, sheet: Path, count: int
) -> dict[str, object]:
    stored = find_model(model)
    root = str(storage.home() / "storage")
    test, captions = read_labelled(test_source, stored.policy, root)
    reference = PhotoReference(read_labelled(train_source, stored.policy, root), (test, captions))
    wanted = captions[:count]
    vae = ModelFiles(locator(stored.files)).load_autoencoder("cpu")
    copies = torch.cat([vae.decode(vae.encode(each)) for each in test[:count].split(16)])
    error = (copies.float() - test[:count]).square().mean().item()
    results: dict[str, object] = {
        "judge_on_test_images": reference.test_agreement,
        "reconstructions": reference.scores(copies, wanted) | {"psnr": round(psnr(error), 2)},
    }
    shown = slice(0, count, count // _SAMPLES_SHOWN + 1)
    rows: list[SheetRow] = [("Test images", [*test[shown].numpy()])]
    rows.append(("Reconstructed", [*copies[shown].numpy()]))
    if "transformer.json" in stored.files:
        bundle = open_model(stored)
        drawn = {
            text: bundle.generate(text, wanted.count(text), seed=seed)
            for seed, text in enumerate(sorted(set(captions)))
            if text in wanted
        }
        samples = pixels_of([image for images in drawn.values() for image in images])
        results["samples"] = reference.scores(torch.from_numpy(np.stack(samples)), sorted(wanted))
        some = list(drawn)[:: -(-len(drawn) // _CAPTIONS_SHOWN)]
        rows += [(text, [*drawn[text][:_SAMPLES_SHOWN]]) for text in some]
    contact_sheet(rows, columns=2).save(sheet)
    return results


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.photo_quality", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("train_source")
    parser.add_argument("test_source")
    parser.add_argument("sheet", type=Path)
    parser.add_argument("--count", type=int, default=COUNT)
    print(json.dumps(measure(**vars(parser.parse_args())), indent=1))


if __name__ == "__main__":
    main()
