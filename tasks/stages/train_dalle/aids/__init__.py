"""What a training on a subject may have besides its images: their masks, and class images."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from infra.storage.cache import local_path
from infra.storage.manifest import Manifest
from tasks.artifacts.arrays import load_array
from tasks.stages.train_dalle.config import DalleSettings

MASKS = "masks.npz"
"""Has uint8 [rows, columns] for each sample that has a mask, under the sample's id."""


@dataclass(frozen=True)
class Aids:
    settings: DalleSettings
    masks: Mapping[str, np.ndarray]
    class_images: np.ndarray | None = None
    """Their latents."""
    class_prompt: str = ""

    @classmethod
    def of(cls, sources: Mapping[str, str], settings: DalleSettings) -> "Aids":
        """Read those that are among a job's sources."""
        masks = {}
        if "masks" in sources:
            file = Manifest.load(sources["masks"]).files[MASKS]
            with np.load(local_path(file, verify=True)) as archive:
                masks = dict(archive)
        if "class_images" not in sources:
            return cls(settings, masks)
        drawn = Manifest.load(sources["class_images"])
        return cls(settings, masks, load_array(drawn, "latents"), drawn.details["prompt"])

    def loss_weights(self, sample_id: str, is_mirrored: bool) -> np.ndarray | None:
        """Return weights with a mean of 1, so that a small subject counts as much as a large."""
        if (mask := self.masks.get(sample_id)) is None:
            return None
        least = self.settings.unmasked_weight
        weights = least + (1 - least) * (mask[:, ::-1] if is_mirrored else mask) / 255
        return (weights / weights.mean()).astype(np.float32)
