"""Does a model draw what its prompt asks for, and without copying?

    python -m benchmarks.quality MODEL TRAIN_SOURCE TEST_SOURCE

The sources' captions must name a few classes. A classifier learns them from the training source,
and judges samples drawn at the model's default settings.
"""

import json
import sys

import numpy as np
import torch
from torch import Tensor

from benchmarks.classifier import Classifier, read_labelled
from infra import storage
from infra.images import ImagePolicy
from tasks.stored_models import find_model

_NUM_SAMPLES = 1000


def nearest_distances(pictures: Tensor, references: Tensor) -> dict[str, float]:
    """The RMS difference, out of 255, between each picture and the reference most like it."""
    flat = pictures.flatten(1).double()
    parts = [torch.cdist(flat, part.flatten(1).double()).amin(1) for part in references.split(4096)]
    distances = torch.stack(parts).amin(0) / flat.shape[1] ** 0.5
    return {"least": distances.min().item(), "median": distances.median().item()}


def measure(model: str, train_source: str, test_source: str) -> dict[str, object]:
    stored = find_model(model)
    policy = ImagePolicy(**json.loads(stored.files["vae.json"].read())["image"])
    root = str(storage.home() / "storage")
    train, test = (read_labelled(source, policy, root) for source in (train_source, test_source))
    judge, bundle = Classifier(*train), stored.open()
    count = _NUM_SAMPLES // len(judge.classes)
    images = [
        image
        for seed, prompt in enumerate(judge.classes)
        for image in bundle.generate(prompt, count, seed=seed)
    ]
    samples = torch.from_numpy(np.stack(images)).view(-1, *policy.shape)
    prompts = [prompt for prompt in judge.classes for _ in range(count)]
    return {
        "agreement": judge.agreement(samples, prompts),
        "classifier_on_test_pictures": judge.agreement(*test),
        "samples_to_training": nearest_distances(samples, train[0]),
        "test_pictures_to_training": nearest_distances(test[0][:_NUM_SAMPLES], train[0]),
    }


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    print(json.dumps(measure(*sys.argv[1:]), indent=1))
