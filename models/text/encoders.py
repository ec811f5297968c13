"""Pretrained encoders, run on no more positions than their results need.

The models are those of `transformers`. Results go back to the CPU in the caller's order.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..io.published import HubRef, tokenize
from ..layers.onednn import fastest_matmuls

Ids = Sequence[Sequence[int]]

# Positions in a batch. On a CPU, larger batches only fall out of the cache.
_POSITIONS_PER_BATCH = {"cpu": 1024}
_POSITIONS_PER_ACCELERATOR_BATCH = 16384


def attention_masks(ids: Ids, length: int) -> Tensor:
    """Return bool [captions, length], which is true at real tokens."""
    return torch.arange(length) < torch.tensor([len(each) for each in ids])[:, None]


@fastest_matmuls()
@torch.inference_mode()
def t5_latents(
    model: Any, ids: Ids, length: int, pad_id: int, dtype: torch.dtype, *, zero_padding: bool
) -> Tensor:
    """Return the last layer, [captions, length, width], as if each were padded to `length`.

    Padding attends only to real tokens, and knows its position only by its distances from them.
    Once those all fall in T5's last bucket, each position repeats the one before it.
    """
    latents = torch.empty(len(ids), length, model.config.d_model, dtype=dtype)
    margin = 0 if zero_padding else _last_bucket_distance(model.config)
    for rows, inputs in _batches(model, ids, pad_id, margin, length):
        states = model(**inputs).last_hidden_state
        _place(latents, rows, states, inputs["attention_mask"], zero_padding)
    return latents


@fastest_matmuls()
@torch.inference_mode()
def clip_latents(
    model: Any, ids: Ids, length: int, pad_id: int, dtype: torch.dtype, *, zero_padding: bool
) -> tuple[Tensor, Tensor]:
    """Return the last layer but one, [captions, length, width], and the pooled [captions, width].

    CLIP's positions are absolute, so padding that is kept has to be computed.
    """
    latents = torch.empty(len(ids), length, model.config.hidden_size, dtype=dtype)
    pooled = torch.empty(len(ids), model.config.hidden_size, dtype=dtype)
    for rows, inputs in _batches(model, ids, pad_id, 0 if zero_padding else length, length):
        output = model(**inputs, output_hidden_states=True)
        _place(latents, rows, output.hidden_states[-2], inputs["attention_mask"], zero_padding)
        pooled[rows] = output.pooler_output.to("cpu", dtype)
    return latents, pooled


@fastest_matmuls()
@torch.inference_mode()
def text_states(model: Any, ids: Ids, length: int, pad_id: int, pooling: str) -> list[Tensor]:
    """Return [states, width] for each caption: the last layer at its "tokens", or one state.

    Sentence encoders pool by the "mean" or take the first token ("cls"). "siglip" has a head.
    """
    found = {}
    margin = length if pooling == "siglip" else 0
    for rows, inputs in _batches(model, ids, pad_id, margin, length):
        if pooling == "siglip":
            states = model(input_ids=inputs["input_ids"]).pooler_output[:, None]
        else:
            states = model(**inputs).last_hidden_state
        for row, each in zip(rows, states.cpu(), strict=True):
            each = each[: 1 if pooling == "cls" else len(ids[row])]
            found[row] = each.mean(0, keepdim=True) if pooling == "mean" else each
    return [found[row] for row in range(len(ids))]


class ImageEncoder:
    """A model that gives one vector for each image, such as DINOv2."""

    def __init__(self, ref: HubRef, precision: str = "float32") -> None:
        self.model = ref.load_encoder(precision)
        self._mean, self._deviation = ref.pixel_scaling()

    @fastest_matmuls()
    @torch.inference_mode()
    def embed_images(self, images: Sequence[np.ndarray]) -> np.ndarray:
        """Turn one batch of uint8 [size, size, channels] into float32 [images, width]."""
        pixels = torch.from_numpy(np.stack(images)).expand(-1, -1, -1, 3)
        pixels = pixels.to(self.model.device) / 255
        pixels = (pixels - pixels.new_tensor(self._mean)) / pixels.new_tensor(self._deviation)
        return self._vectors(pixels.permute(0, 3, 1, 2).to(self.model.dtype)).numpy()

    def _vectors(self, pixels: Tensor) -> Tensor:
        return self.model(pixels).pooler_output.float().cpu()


class JointEncoder(ImageEncoder):
    """CLIP or SigLIP, which give images and captions unit vectors in one space."""

    def __init__(self, ref: HubRef, precision: str = "float32") -> None:
        self._tokenizer = ref.load_tokenizer()
        super().__init__(ref, precision)
        self.image_size: int = self.model.config.vision_config.image_size

    @fastest_matmuls()
    @torch.inference_mode()
    def embed_texts(self, texts: list[str]) -> tuple[np.ndarray, int]:
        """Return float32 [texts, width], and how many texts were too long and had to be cut."""
        model = self.model
        length = model.config.text_config.max_position_embeddings
        ids, num_cut = tokenize(self._tokenizer, texts, length)
        # SigLIP was trained on padded text without a mask, and reads its result off the last place.
        is_padded = model.config.model_type == "siglip"
        margin = length if is_padded else 0
        order = []
        vectors = []
        for rows, inputs in _batches(model, ids, self._tokenizer.pad_token_id, margin, length):
            if is_padded:
                del inputs["attention_mask"]
            order += rows
            vectors.append(_unit(model.get_text_features(**inputs).pooler_output))
        return np.concatenate(vectors)[np.argsort(order)], num_cut

    def _vectors(self, pixels: Tensor) -> Tensor:
        return _unit(self.model.get_image_features(pixel_values=pixels).pooler_output)


def _unit(vectors: Tensor) -> Tensor:
    return F.normalize(vectors.float(), dim=-1).cpu()


def _last_bucket_distance(config: Any) -> int:
    """Return the distance from which T5's position bias stays the same: 92 in released models."""
    buckets = config.relative_attention_num_buckets // 2  # For each direction.
    exact = buckets // 2  # The others are spaced by the logarithm, up to the maximum distance.
    share = (buckets - exact - 1) / (buckets - exact)
    start = exact * (config.relative_attention_max_distance / exact) ** share
    return math.ceil(start) + 1  # One more, as the model finds its buckets in float32.


def _batches(
    model: Any, ids: Ids, pad_id: int, margin: int, length: int
) -> Iterator[tuple[list[int], dict[str, Tensor]]]:
    """Yield the numbers and the inputs of captions of like length, the longest first.

    A batch has `margin` positions of padding beyond its longest caption, and `length` at most.
    """
    budget = _POSITIONS_PER_BATCH.get(model.device.type, _POSITIONS_PER_ACCELERATOR_BATCH)
    waiting = sorted(range(len(ids)), key=lambda row: len(ids[row]))
    while waiting:
        width = max(1, min(length, len(ids[waiting[-1]]) + margin))
        rows = [waiting.pop() for _ in range(min(len(waiting), max(1, budget // width)))]
        chosen = [ids[row] for row in rows]
        tokens = torch.tensor([[*each, *[pad_id] * (width - len(each))] for each in chosen])
        inputs = {"input_ids": tokens, "attention_mask": attention_masks(chosen, width).long()}
        yield rows, {name: tensor.to(model.device) for name, tensor in inputs.items()}


def _place(
    latents: Tensor, rows: list[int], states: Tensor, mask: Tensor, zero_padding: bool
) -> None:
    """Store computed positions, and fill the rest with the last of them or with zeros."""
    if zero_padding:
        states = states.masked_fill(mask[..., None] == 0, 0)
    states = states.to("cpu", latents.dtype)
    width = states.shape[1]
    for row, computed in zip(rows, states, strict=True):
        latents[row, :width] = computed
        latents[row, width:] = 0 if zero_padding else computed[-1]
