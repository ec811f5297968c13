"""Does a model do each of its tasks, as judged on data with class labels?

    python -m benchmarks.quality MODEL TRAIN_SOURCE TEST_SOURCE

The sources' captions must name a few classes. A classifier learns them from the training source.
Every input image is from the test source, and the model samples at its default settings.
"""

import json
import sys
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from benchmarks.classifier import Classifier, read_labelled, share_equal
from benchmarks.reference import Reference
from infra import storage
from models.bundle import Bundle
from models.conditions import double, halve
from tasks.artifacts.stored_models import find_model
from tasks.evaluation.metrics import task_metrics
from tasks.inference.loading import open_model

_NUM_SAMPLES = 1000
_NUM_RANKINGS = 50  # For each class.
_NUM_UPSCALED = 500
_NUM_DOUBLED = 160
_NUM_TRACED = 200

Figures = dict[str, object]


def nearest_distances(images: Tensor, references: Tensor) -> dict[str, float]:
    """Measure the RMS difference, out of 255, between each image and its nearest reference."""
    flat = images.flatten(1).double()
    parts = [torch.cdist(flat, part.flatten(1).double()).amin(1) for part in references.split(4096)]
    distances = torch.stack(parts).amin(0) / flat.shape[1] ** 0.5
    return {"least": distances.min().item(), "median": distances.median().item()}


def drawing(bundle: Bundle, judge: Classifier, train: Tensor, test: Tensor) -> Figures:
    count = _NUM_SAMPLES // len(judge.classes)

    def draw(n: int, best_of: int | None) -> tuple[Tensor, list[str]]:
        seeded = list(enumerate(judge.classes))
        if best_of:  # Each kept image is the best of its own candidates.
            seeded = list(enumerate(judge.classes * (n // best_of)))
            n = 1
        images = [
            i for s, text in seeded for i in bundle.generate(text, n, seed=s, best_of=best_of)
        ]
        return _stack(images), [text for _, text in seeded for _ in range(n)]

    samples, prompts = draw(count, None)
    metrics: Figures = {
        "agreement": judge.agreement(samples, prompts),
        **Reference(test, judge).distances(samples),
        "samples_to_training": nearest_distances(samples, train),
        "test_images_to_training": nearest_distances(test[:_NUM_SAMPLES], train),
    }
    if "image_to_text" in bundle.tasks:
        metrics["agreement_best_of_4"] = judge.agreement(*draw(count, 4))
    return metrics


def captioning(bundle: Bundle, images: np.ndarray, labels: list[str]) -> Figures:
    classes = sorted(set(labels))
    wins = []
    places = np.stack([np.flatnonzero(np.array(labels) == c)[:_NUM_RANKINGS] for c in classes], 1)
    for one_of_each in places:
        for right, text in enumerate(classes):
            wins.append(np.argmax(np.array(bundle.rank(text, images[one_of_each]))) == right)
    return {
        "captions_right": share_equal(bundle.caption(images), labels),
        "ranked_first": float(np.mean(wins)),
    }


def upscaling(bundle: Bundle, judge: Classifier, data: task_metrics.HeldOut) -> Figures:
    """Upscale without a prompt, so that the class can come only from the image."""
    from benchmarks.perceptual import Perceptual

    truth = torch.from_numpy(np.stack(data.images))
    perceptual = Perceptual()
    small = [halve(image) for image in data.images]
    ours = _stack(bundle.upscale(small, mode="low-level"))
    bicubic = torch.from_numpy(np.stack([double(each) for each in small]))
    return {
        "upscaled_class_kept": judge.agreement(ours, [texts[0] for texts in data.captions]),
        "upscaled_perceptual_distance": perceptual.distance(ours, truth),
        "bicubic_perceptual_distance": perceptual.distance(bicubic, truth),
    }


def seams(bundle: Bundle, images: np.ndarray) -> Figures:
    """Measure the seams between the windows of doubled images.

    Centred subjects have their outlines at the same few borders, seams or none.
    So the ratio is also taken with the images rolled by every whole number of tokens, which
    gives each border the same content.
    """
    cell = bundle.spec.latents.reduction
    count = 2 * bundle.spec.grid[0]
    step = bundle.height // count
    rolled = [
        np.roll(each, (step * shift, step * (shift + n)), (0, 1))
        for n, each in enumerate(images[: len(images) // count])
        for shift in range(count)
    ]
    metrics: Figures = {}
    for name, inputs in {"as_they_are": list(images), "rolled": rolled}.items():
        doubled = task_metrics.pixels_of(bundle.upscale(inputs))
        smooth = [double(each) for each in inputs]
        ours, bicubic = (task_metrics.seam_ratio(each, cell) for each in (doubled, smooth))
        metrics[f"seam_ratio_{name}"] = {"model": ours, "bicubic": bicubic}
    return metrics


def measure(model: str, train_source: str, test_source: str) -> Figures:
    stored = find_model(model)
    policy = stored.policy
    root = str(storage.home() / "storage")
    train, (test, labels) = (read_labelled(s, policy, root) for s in (train_source, test_source))
    judge = Classifier(*train)
    bundle = open_model(stored)

    def first(count: int) -> task_metrics.HeldOut:
        return task_metrics.HeldOut([*test[:count].numpy()], [[text] for text in labels[:count]])

    metrics: Figures = {"classifier_on_test_images": judge.agreement(test, labels)}
    metrics |= drawing(bundle, judge, train[0], test)
    if "image_to_text" in bundle.tasks:
        metrics |= captioning(bundle, test.numpy(), labels)
    if "super_resolution" in bundle.tasks:
        metrics |= upscaling(bundle, judge, first(_NUM_UPSCALED))
        metrics |= seams(bundle, test[:_NUM_DOUBLED].numpy())
    if "edges_to_image" in bundle.tasks:
        metrics |= task_metrics.tracing(bundle, first(_NUM_TRACED))[0]
    return metrics


def _stack(images: Sequence[Image.Image]) -> Tensor:
    return torch.from_numpy(np.stack(task_metrics.pixels_of(images)))


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    print(json.dumps(measure(*sys.argv[1:]), indent=1))
