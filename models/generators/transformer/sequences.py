"""How captions and image codes become the token sequences that the transformer reads.

Input ids are text ids, then controls, then image codes. The text head predicts text ids and END,
and the image head predicts codes counted from 0.

A position is (time, row, column). An image's cells are at time 0, in rows and columns counted
from 1. Everything else is in row and column 0, at its distance in time from the image, so a
sequence means the same wherever padding puts it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...examples import Example, Shape, stack_latents
from ...layers.dropout import example_keys
from ...layers.onednn import ROW_MULTIPLE
from ...spec import ModelSpec
from ..common import Control, text_table_size

_LAYOUTS: dict[str, tuple[Control | str, ...]] = {
    "text_to_image": (Control.START, "text", Control.IMAGE, "image"),
    # This begins as drawing does without its text. That is the unconditional sequence which
    # classifier-free guidance needs, so one example teaches both.
    "image_to_text": (Control.START, Control.IMAGE, "image", Control.TEXT, "text"),
    "super_resolution": (Control.START, "text", Control.SHARPER, "image"),
    "edges_to_image": (Control.START, "text", Control.TRACED, "image"),
}
"""The parts of each task's sequence. A condition takes no slots: see `conditions`."""
_MOST_CONTROLS = 3
_FULL_ENOUGH = 0.9  # With this share of real slots, packing costs more than the padding does.


class Sequences(NamedTuple):
    """A batch to learn from. Rows are padded on the right, where causal attention never looks."""

    ids: Tensor  # [batch, length]
    positions: Tensor  # [batch, length, 3]
    image_at: Tensor  # [batch, cells]: the slot that predicts each code
    image_targets: Tensor  # [batch, cells]
    text_at: Tensor  # [batch, text length]
    text_targets: Tensor  # [batch, text length]
    text_mask: Tensor  # [batch, text length]: 1 where there is a target
    text_weight: Tensor  # [batch]
    # These are flat indices of the slots to compute, which leave out padding: `real` into `ids`,
    # and `real_text` into `text_targets`. With None, every slot is computed.
    real: Tensor | None
    real_text: Tensor | None
    conditions: Tensor | None  # [batch, height, width, channels], if the model reads them
    text_states: Tensor | None  # [batch, first slots, width], if the model reads them
    dropout_keys: Tensor | None  # [batch], if the model has dropout
    grid: Shape  # The rows and the columns of every image


class Prompts(NamedTuple):
    """Sequences up to the part that is to be sampled, padded on the left to end together."""

    ids: Tensor  # [batch, length]
    positions: Tensor  # [batch, length, 3]
    mask: Tensor  # [batch, length]: False on padding
    text_states: Tensor | None  # [batch, length, width], if the model reads them


class _Row(NamedTuple):
    ids: np.ndarray
    positions: np.ndarray
    starts: dict[str, int]
    """The first slot of the "text" and of the "image"."""


def cell_positions(grid: Shape) -> np.ndarray:
    """Return [cells, 3] positions, row by row."""
    rows, columns = np.divmod(np.arange(grid[0] * grid[1]), grid[1])
    return np.stack([0 * rows, rows + 1, columns + 1], -1)


def build_sequences(
    examples: Sequence[Example], spec: ModelSpec, fixed_text_length: int | None = None
) -> Sequences:
    """Lay out a batch. With `fixed_text_length`, its shapes never change, as compilers need."""
    codes = stack_latents(examples).reshape(len(examples), -1).astype(np.int64)
    num_cells = codes.shape[1]
    if codes.min() < 0 or codes.max() >= spec.latents.num_codes:  # XLA would not notice.
        raise ValueError(f"Codes must be below {spec.latents.num_codes}, not {codes.max()}")
    rows = [_lay_out(example, spec) for example in examples]
    lengths = np.array([len(row.ids) for row in rows])
    # A text is predicted, with its END, if it has a weight and is read as ids.
    num_targets = np.array(
        [len(e.text) + 1 if e.text_weight and e.text_states is None else 0 for e in examples]
    )
    length = lengths.max()
    text_length = num_targets.max()
    if fixed_text_length is not None:
        length = num_cells + spec.text_slots(fixed_text_length) + _MOST_CONTROLS
        text_length = fixed_text_length + 1

    mask = np.arange(length) < lengths[:, None]
    ids, positions = _padded(rows, mask)
    text_mask = np.arange(text_length) < num_targets[:, None]
    text_targets = np.zeros(text_mask.shape, np.int64)
    for targets, example, count in zip(text_targets, examples, num_targets, strict=True):
        if count:
            targets[:count] = [*example.text.ids, Control.END.id_in(spec)]

    def predicting(part: str, count: int) -> np.ndarray:
        """Return the [batch, count] slots that predict a part's tokens: each is the one before."""
        return np.array([[row.starts[part] - 1] for row in rows]) + np.arange(count)

    packs = fixed_text_length is None
    conditions = None
    if spec.condition_channels:
        conditions = torch.from_numpy(spec.stack_conditions(examples))
    return Sequences(
        ids=torch.from_numpy(ids),
        positions=torch.from_numpy(positions),
        image_at=torch.from_numpy(predicting("image", num_cells)),
        image_targets=torch.from_numpy(codes),
        text_at=torch.from_numpy(predicting("text", text_length) * text_mask),
        text_targets=torch.from_numpy(text_targets),
        text_mask=torch.from_numpy(text_mask).float(),
        text_weight=torch.tensor([example.text_weight for example in examples]),
        real=_slots_to_compute(mask) if packs and mask.mean() < _FULL_ENOUGH else None,
        real_text=_slots_to_compute(text_mask) if packs else None,
        conditions=conditions,
        text_states=_states_in_slots(examples, ids[:, : length - num_cells], spec),
        dropout_keys=example_keys(examples) if spec.config.has_dropout else None,
        grid=spec.grid_of(examples[0]),
    )


def build_prompts(
    examples: Sequence[Example], spec: ModelSpec, until: str, min_length: int = 0
) -> Prompts:
    """Lay out each example up to its "image" or its "text"."""
    rows = [_lay_out(example, spec, until) for example in examples]
    lengths = np.array([len(row.ids) for row in rows])
    length = max(min_length, lengths.max())
    mask = np.arange(length) >= length - lengths[:, None]
    ids, positions = _padded(rows, mask)
    states = _states_in_slots(examples, ids, spec) if until == "image" else None
    return Prompts(
        torch.from_numpy(ids), torch.from_numpy(positions), torch.from_numpy(mask), states
    )


def _lay_out(example: Example, spec: ModelSpec, until: str | None = None) -> _Row:
    """Give an example's tokens their ids and positions, stopping before the part `until`."""
    pieces: list[np.ndarray] = []
    starts = {}
    for part in _LAYOUTS[example.task]:
        if isinstance(part, Control):
            pieces.append(np.array([part.id_in(spec)]))
            continue
        starts[part] = sum(map(len, pieces))
        if part == until:
            break
        if part == "image":
            pieces.append(np.asarray(example.latents, np.int64).ravel() + text_table_size(spec))
        elif (states := example.text_states) is not None:
            pieces.append(np.full(len(states), Control.STATE.id_in(spec)))
        else:
            pieces.append(np.asarray(example.text.ids, np.int64))
    ids = np.concatenate(pieces)
    first = starts["image"]
    positions = np.zeros((len(ids), 3), np.int64)
    positions[:first, 0] = np.arange(-first, 0)
    if until != "image":
        cells = cell_positions(spec.grid_of(example))
        after = first + len(cells)
        positions[first:after] = cells
        positions[after:, 0] = np.arange(1, len(ids) - after + 1)
    return _Row(ids, positions, starts)


def _slots_to_compute(mask: np.ndarray) -> Tensor:
    """List the real slots, with as few of the padding's as make a round number of them."""
    spare = np.flatnonzero(~mask)[: -mask.sum() % ROW_MULTIPLE]
    return torch.from_numpy(np.union1d(np.flatnonzero(mask), spare))


def _padded(rows: Sequence[_Row], mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Put the rows' ids and positions where `mask` is True, and zeros elsewhere."""
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate([row.ids for row in rows])
    positions = np.zeros((*mask.shape, 3), np.int64)
    positions[mask] = np.concatenate([row.positions for row in rows])
    return ids, positions


def _states_in_slots(
    examples: Sequence[Example], ids: np.ndarray, spec: ModelSpec
) -> Tensor | None:
    """Put each text's states where `ids` hold their place, and zeros elsewhere."""
    if not spec.text_width:
        return None
    stacked = np.zeros((*ids.shape, spec.text_width), np.float32)
    for row, own, example in zip(stacked, ids, examples, strict=True):
        if (states := example.text_states) is not None:
            row[own == Control.STATE.id_in(spec)] = states
    return torch.from_numpy(stacked)
