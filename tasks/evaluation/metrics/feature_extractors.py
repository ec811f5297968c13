"""Pretrained models that look at images: DINOv2 for features, CLIP or SigLIP for a score."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from infra.errors import UserError, import_extra
from models.batching import map_by_shape
from models.conditions import resize
from models.io.published import HubRef
from tasks.artifacts.migrations.commit_keys import as_in_stored_keys
from tasks.artifacts.pinning.pretrained import JOINT_CLASSES, pin_transformers

if TYPE_CHECKING:
    from models.text.encoders import ImageEncoder

_CLASSES = {"features": {"dinov2": "AutoModel"}, "clip": JOINT_CLASSES}
_BATCH_SIZE = 16


def pin_extractors(features: str | None, clip: str | None) -> dict[str, HubRef]:
    """Pin the models that are asked for, and return them by the name of their setting."""
    names = {"features": features, "clip": clip}
    return {
        setting: as_in_stored_keys(pin_transformers(name, None, _CLASSES[setting]))
        for setting, name in names.items()
        if name
    }


class Features:
    """Turns uint8 [height, width, channels] images into DINOv2's [images, features]."""

    def __init__(self, pinned: HubRef, size: int) -> None:
        from models.text.encoders import ImageEncoder

        self._encoder = ImageEncoder(pinned)
        self._size = size

    def __call__(self, images: Sequence[np.ndarray]) -> np.ndarray:
        return _embed_resized(self._encoder, images, self._size)


class JointFeatures:
    """Gives images and texts the unit vectors of CLIP or SigLIP."""

    def __init__(self, pinned: HubRef) -> None:
        from models.text.encoders import JointEncoder

        self._encoder = JointEncoder(pinned)

    def of_texts(self, texts: list[str]) -> np.ndarray:
        return self._encoder.embed_texts(texts)[0]

    def of_images(self, images: Sequence[np.ndarray]) -> np.ndarray:
        return _embed_resized(self._encoder, images, self._encoder.image_size)


class InceptionFeatures:
    """Gives the features of the standard FID. `torch-fidelity` downloads the network's weights."""

    def __init__(self) -> None:
        import torch

        library = import_extra("torch_fidelity.feature_extractor_inceptionv3", "inception")
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        try:
            self._model = library.FeatureExtractorInceptionV3("inception", ["2048"])
        except OSError as error:
            raise UserError(
                f"Inception's weights could not be downloaded ({error}). Copy them to torch's hub "
                "cache, or set evaluate.inception=false."
            ) from error
        self._model.to(self._device)

    def __call__(self, images: Sequence[np.ndarray]) -> np.ndarray:
        import torch

        def embed(places: list[int]) -> np.ndarray:
            pixels = torch.from_numpy(np.stack([images[place] for place in places]))
            in_colour = pixels.expand(-1, -1, -1, 3).movedim(-1, 1)
            with torch.inference_mode():
                return self._model(in_colour.to(self._device))[0].cpu().numpy()

        return np.stack(map_by_shape(embed, [each.shape for each in images], _BATCH_SIZE))


def clip_scores(
    pinned: HubRef, captions: Sequence[str], sets: Sequence[Sequence[np.ndarray]]
) -> list[np.ndarray]:
    """Return, for each set of images, 100 times the cosine of each image with its caption."""
    joint = JointFeatures(pinned)
    distinct, places = np.unique(captions, return_inverse=True)
    texts = joint.of_texts(distinct.tolist())
    return [100 * (joint.of_images(each) * texts[places]).sum(1) for each in sets]


def _embed_resized(encoder: "ImageEncoder", images: Sequence[np.ndarray], size: int) -> np.ndarray:
    vectors = []
    for start in range(0, len(images), _BATCH_SIZE):
        batch = [resize(each, size, size) for each in images[start : start + _BATCH_SIZE]]
        vectors.append(encoder.embed_images(batch))
    return np.concatenate(vectors)
