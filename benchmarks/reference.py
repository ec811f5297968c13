"""The test images that samples are held against, and the features that they are seen by."""

from torch import Tensor

from benchmarks.classifier import Classifier
from tasks.evaluation.config import EvaluateConfig
from tasks.evaluation.metrics.distances import (
    frechet_distance,
    kernel_distance,
    precision_and_recall,
)
from tasks.evaluation.metrics.feature_extractors import Features, pin_extractors

COUNT = 1000
_CONFIG = EvaluateConfig(features="facebook/dinov2-small", feature_size=112)


class Reference:
    def __init__(self, images: Tensor, judge: Classifier | None = None) -> None:
        pinned = pin_extractors(_CONFIG.features, None)["features"]
        self._features = Features(pinned, _CONFIG.feature_size)
        self._judge = judge
        self._images = images[:: len(images) // COUNT][:COUNT]
        self._found = self._features(self._images.numpy())

    def distances(self, images: Tensor) -> dict[str, float]:
        found = self._features(images.numpy())
        precision, recall = precision_and_recall(found, self._found)
        results = {
            "frechet_distance": round(frechet_distance(found, self._found), 1),
            "kernel_distance": round(kernel_distance(found, self._found), 2),
            "precision": precision,
            "recall": recall,
        }
        if self._judge:
            own = (self._judge.features(each).numpy() for each in (images, self._images))
            results["classifier_frechet_distance"] = round(frechet_distance(*own), 1)
        return results
