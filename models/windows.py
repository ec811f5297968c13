"""Drawing an image of twice the model's size, as overlapping windows of the model's own."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from .config import SamplingConfig
from .examples import Example, NoiseKey
from .interfaces import Sampler, Start
from .io.progress import track


def spans(size: int) -> list[tuple[int, int]]:
    """Along one axis of the large grid, say where each window starts and where what it keeps ends.

    A window hands over halfway through its overlap with the next. Its cells beyond that are
    thrown away, since the model takes them for the rim of an image.
    """
    starts = sorted({0, size // 2, size})
    ends = [(start + size + following) // 2 for start, following in itertools.pairwise(starts)]
    return list(zip(starts, [*ends, 2 * size], strict=True))


def draw_in_windows(
    sampler: Sampler, examples: Sequence[Example], keys: Sequence[NoiseKey], config: SamplingConfig
) -> Tensor:
    """Draw twice the rows and the columns, for examples whose conditions have twice the size."""
    rows, columns = sampler.spec.grid_of(examples[0])
    cell_side = sampler.spec.latents.reduction  # In pixels.
    latents = torch.from_numpy(sampler.spec.latents.zeros(len(examples), 2 * rows, 2 * columns))
    is_drawn = torch.zeros(latents.shape[:3], dtype=torch.bool)
    windows = track(list(itertools.product(spans(rows), spans(columns))))
    for number, ((top, bottom), (left, right)) in enumerate(windows, 1):
        pixel_rows = slice(top * cell_side, (top + rows) * cell_side)
        pixel_columns = slice(left * cell_side, (left + columns) * cell_side)
        crops = [
            replace(each, condition=each.condition[pixel_rows, pixel_columns])
            for each in examples
            if each.condition is not None
        ]
        # A window goes on from the cells that earlier ones drew, and has noise of its own.
        window = np.s_[:, top : top + rows, left : left + columns]
        start = Start(latents[window], is_drawn[window])
        drawn = sampler.images(crops, [(*key, number) for key in keys], config, start)
        latents[:, top:bottom, left:right] = drawn[:, : bottom - top, : right - left]
        is_drawn[:, top:bottom, left:right] = True
    return latents
