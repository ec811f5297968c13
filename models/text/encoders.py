"""Pretrained encoders, run on no more positions than their results need.

The models are those of `transformers`, loaded by the caller. Captions come as lists of ids, and
results go back to the CPU in the caller's order and dtype.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layers.onednn import fastest_matmuls

Ids = Sequence[Sequence[int]]

# Positions in a batch. On a CPU, larger batches only fall out of the cache.
_POSITIONS_PER_BATCH = {"cpu": 1024}
_POSITIONS_PER_ACCELERATOR_BATCH = 16384


def attention_masks(ids: Ids, length: int) -> Tensor:
    """bool [captions, length], true at real tokens."""
    return torch.arange(length) < torch.tensor([len(each) for each in ids])[:, None]


@fastest_matmuls()
@torch.inference_mode()
def t5_latents(
    model: Any, ids: Ids, length: int, pad_id: int, dtype: torch.dtype, *, zero_padding: bool
) -> Tensor:
    """The encoder's last layer, [captions, length, width], as if each were padded to `length`.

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
    """The last layer but one, [captions, length, width], and the pooled text, [captions, width].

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
def text_embeddings(model: Any, ids: Ids, length: int, pad_id: int) -> Tensor:
    """CLIP's or SigLIP's unit vectors, float32 [captions, width]."""
    # SigLIP was trained on padded text without a mask, and reads its result off the last position.
    padded = model.config.model_type == "siglip"
    order = []
    vectors = []
    for rows, inputs in _batches(model, ids, pad_id, length if padded else 0, length):
        if padded:
            del inputs["attention_mask"]
        order += rows
        vectors.append(_unit(model.get_text_features(**inputs).pooler_output))
    return torch.cat(vectors)[torch.tensor(order).argsort()]


@fastest_matmuls()
@torch.inference_mode()
def text_states(model: Any, ids: Ids, length: int, pad_id: int, pooling: str) -> list[Tensor]:
    """[states, width] for each caption: the last layer at its "tokens", or that pooled into one.

    Sentence encoders pool by the "mean" or take the first token ("cls"). "siglip" has a head.
    """
    found = {}
    for rows, inputs in _batches(model, ids, pad_id, length * (pooling == "siglip"), length):
        if pooling == "siglip":
            states = model(input_ids=inputs["input_ids"]).pooler_output[:, None]
        else:
            states = model(**inputs).last_hidden_state
        for row, each in zip(rows, states.cpu(), strict=True):
            each = each[: 1 if pooling == "cls" else len(ids[row])]
            found[row] = each.mean(0, keepdim=True) if pooling == "mean" else each
    return [found[row] for row in range(len(ids))]


@fastest_matmuls()
@torch.inference_mode()
def image_embeddings(
    model: Any, images: Tensor, mean: Sequence[float], deviation: Sequence[float]
) -> Tensor:
    """The same for uint8 [images, size, size, 3]."""
    features = model.get_image_features(pixel_values=_scaled(model, images, mean, deviation))
    return _unit(features.pooler_output)


@fastest_matmuls()
@torch.inference_mode()
def image_features(
    model: Any, images: Tensor, mean: Sequence[float], deviation: Sequence[float]
) -> Tensor:
    """DINOv2's class token, float32 [images, width]."""
    return model(_scaled(model, images, mean, deviation)).pooler_output.float().cpu()


def _scaled(
    model: Any, images: Tensor, mean: Sequence[float], deviation: Sequence[float]
) -> Tensor:
    pixels = images.to(model.device) / 255
    pixels = (pixels - pixels.new_tensor(mean)) / pixels.new_tensor(deviation)
    return pixels.permute(0, 3, 1, 2).to(model.dtype)


def _unit(vectors: Tensor) -> Tensor:
    return F.normalize(vectors.float(), dim=-1).cpu()


def _last_bucket_distance(config: Any) -> int:
    """From this distance on, T5's position bias no longer changes: 92 in every released model."""
    buckets = config.relative_attention_num_buckets // 2  # For each direction.
    exact = buckets // 2  # The others are spaced by the logarithm, up to the maximum distance.
    share = (buckets - exact - 1) / (buckets - exact)
    start = exact * (config.relative_attention_max_distance / exact) ** share
    return math.ceil(start) + 1  # One more, as the model finds its buckets in float32.


def _batches(
    model: Any, ids: Ids, pad_id: int, margin: int, length: int
) -> Iterator[tuple[list[int], dict[str, Tensor]]]:
    """Captions of like length, longest first, with `margin` padding beyond the longest."""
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
