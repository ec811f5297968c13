"""The test images that samples are held against, and the features that they are seen by."""

from typing import TypeVar

import numpy as np
from torch import Tensor

from benchmarks.classifier import Classifier, share_equal
from tasks.evaluation.config import EvaluateConfig
from tasks.evaluation.metrics.distances import (
    frechet_distance,
    kernel_distance,
    precision_and_recall,
)
from tasks.evaluation.metrics.feature_extractors import Features, pin_extractors

Items = TypeVar("Items", Tensor, list[str])

COUNT = 1000
_CONFIG = EvaluateConfig(features="facebook/dinov2-small", feature_size=112)
_PHOTOS_PER_CAPTION = 12
_RIDGE = 0.1  # A share of the mean variance, which is added to each feature's own.


class Reference:
    def __init__(self, images: Tensor, judge: Classifier | None = None) -> None:
        pinned = pin_extractors(_CONFIG.features, None)["features"]
        self._features = Features(pinned, _CONFIG.feature_size)
        self._judge = judge
        self._images = _spread(images)
        self._found = self._features([*self._images.numpy()])

    def distances(self, images: Tensor) -> dict[str, float]:
        results = self._distances(self._features([*images.numpy()]))
        if self._judge:
            own = (self._judge.features(each).numpy() for each in (images, self._images))
            results["classifier_frechet_distance"] = round(frechet_distance(*own), 1)
        return results

    def _distances(self, found: np.ndarray) -> dict[str, float]:
        precision, recall = precision_and_recall(found, self._found)
        return {
            "frechet_distance": round(frechet_distance(found, self._found), 1),
            "kernel_distance": round(kernel_distance(found, self._found), 2),
            "precision": precision,
            "recall": recall,
        }


class PhotoReference(Reference):
    """Also judges captions, by a linear classifier on the same features.

    A few thousand photographs are too few for a `Classifier`, which learns from nothing. Each
    argument is a source's images and their captions.
    """

    def __init__(self, train: tuple[Tensor, list[str]], test: tuple[Tensor, list[str]]) -> None:
        test_images, test_captions = test
        super().__init__(test_images)
        images, captions = train
        classes, labels = np.unique(captions, return_inverse=True)
        by_class = [np.flatnonzero(labels == n)[:_PHOTOS_PER_CAPTION] for n in range(len(classes))]
        features = [self._features([*images[rows].numpy()]) for rows in by_class]
        # Linear discriminant analysis: each class is a Gaussian, and all have one covariance.
        means = np.stack([each.mean(0) for each in features])
        covariance = np.cov(np.concatenate([each - each.mean(0) for each in features]).T)
        covariance += _RIDGE * covariance.diagonal().mean() * np.eye(len(covariance))
        self._classes = classes
        self._weights = np.linalg.solve(covariance, means.T)  # [features, classes]
        self._biases = -(means.T * self._weights).sum(0) / 2
        self.test_agreement = self._agreement(self._found, _spread(test_captions))

    def scores(self, images: Tensor, captions: list[str]) -> dict[str, float]:
        """Return the distances, and the share of images in which it finds their own caption."""
        found = self._features([*images.numpy()])
        return self._distances(found) | {"agreement": self._agreement(found, captions)}

    def _agreement(self, found: np.ndarray, captions: list[str]) -> float:
        labels = (found @ self._weights + self._biases).argmax(1)
        return share_equal(self._classes[labels].tolist(), captions)


def _spread(items: Items) -> Items:
    """Take `COUNT` of them, at even intervals."""
    return items[:: len(items) // COUNT][:COUNT]
