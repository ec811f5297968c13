"""Telling a cell where it lies in an image, when images have several shapes.

A generator has a table with a vector for each cell of the square. Stretched over any other shape,
that table says how far across the frame a cell is, so all the buckets share what they learn of
composition. The features here add true distances and the frame's proportions, without which the
model would stretch what it draws as well.
"""

import math

import torch
from torch import Tensor

from ..examples import Shape
from .lowering import floor_divide

_NUM_OCTAVES = 4
NUM_FRAME_FEATURES = 4 * _NUM_OCTAVES + 2


def table_cells(rows: Tensor, columns: Tensor, grid: Shape, table: Shape) -> Tensor:
    """Number the cells of a table that lie under these cells of a grid. All count from 0."""
    if grid != table:
        rows = floor_divide((2 * rows + 1) * table[0], 2 * grid[0])
        columns = floor_divide((2 * columns + 1) * table[1], 2 * grid[1])
    return rows * table[1] + columns


def frame_features(rows: Tensor, columns: Tensor, grid: Shape) -> Tensor:
    """Return [..., NUM_FRAME_FEATURES]: waves of the distance from the middle, and the aspect."""
    height, width = grid
    offsets = torch.stack([rows + (1 - height) / 2, columns + (1 - width) / 2], -1)
    # The longest wave turns half a circle over the side of the square.
    octaves = 2.0 ** torch.arange(_NUM_OCTAVES, device=rows.device)
    angles = (offsets[..., None] * octaves).flatten(-2) * (math.pi / math.sqrt(height * width))
    aspect = torch.full_like(angles[..., :1], 2 * math.log(width / height))
    return torch.cat([angles.cos(), angles.sin(), aspect, aspect.abs()], -1)
