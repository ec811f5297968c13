"""Pretrained models that look at images: DINOv2 for features, CLIP or SigLIP for a score."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from infra.errors import UserError, import_extra
from models.conditions import resize
from models.io.published import tokenize
from tasks.artifacts.pretrained import JOINT_CLASSES, Pretrained, pin

_KINDS = {"features": ("dinov2",), "clip": tuple(JOINT_CLASSES)}
_BATCH_SIZE = 16


def pin_extractors(features: str | None, clip: str | None) -> dict[str, Pretrained]:
    """Those that are asked for, by their setting."""
    names = {"features": features, "clip": clip}
    return {each: pin(name, None, _KINDS[each]) for each, name in names.items() if name}


class Features:
    """Turns uint8 [images, side, side, channels] into [images, width]."""

    def __init__(self, pinned: Pretrained, size: int) -> None:
        self._model = pinned.load_model("AutoModel", "float32")
        self._scaling = pinned.pixel_scaling()
        self._size = size

    def __call__(self, images: np.ndarray) -> np.ndarray:
        from models.text.encoders import image_features

        return _look(image_features, self._model, self._scaling, images, self._size)


class InceptionFeatures:
    """Those of the standard FID, by `torch-fidelity`, which downloads the network's weights."""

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

    def __call__(self, images: np.ndarray) -> np.ndarray:
        import torch

        pixels = torch.tensor(images).expand(-1, -1, -1, 3).movedim(-1, 1)
        with torch.inference_mode():
            found = [self._model(each.to(self._device))[0] for each in pixels.split(_BATCH_SIZE)]
        return torch.cat(found).cpu().numpy()


def clip_scores(
    pinned: Pretrained, captions: Sequence[str], sets: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """For each set of images, 100 times the cosine of each image with its caption."""
    from models.text.encoders import image_embeddings, text_embeddings

    config = pinned.config
    tokenizer = pinned.load_tokenizer()
    scaling = pinned.pixel_scaling()
    model = pinned.load_model(JOINT_CLASSES[config.model_type], "float32")
    length = config.text_config.max_position_embeddings
    size = config.vision_config.image_size
    distinct, places = np.unique(captions, return_inverse=True)
    ids, _ = tokenize(tokenizer, distinct.tolist(), length)
    texts = text_embeddings(model, ids, length, tokenizer.pad_token_id).numpy()[places]
    images = (_look(image_embeddings, model, scaling, pixels, size) for pixels in sets)
    return [100 * (each * texts).sum(1) for each in images]


def _look(
    encode: Callable[..., Any], model: Any, scaling: Sequence[Any], images: np.ndarray, size: int
) -> np.ndarray:
    import torch

    found = []
    for start in range(0, len(images), _BATCH_SIZE):
        batch = np.stack([resize(each, size, size) for each in images[start : start + _BATCH_SIZE]])
        found.append(encode(model, torch.from_numpy(batch).expand(-1, -1, -1, 3), *scaling))
    return torch.cat(found).numpy()
