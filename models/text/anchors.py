"""Reading a prompt in terms of a few captions, such as class labels.

A generator that has seen only a few states has learned nothing about the rest of its encoder's
space. A new combination of the captions' words lies almost within their span, and is projected onto
it. A paraphrase lies mostly outside, and is read as the nearest of them. A description holds such
states as base64 of float16, or null where there are enough for the generator to learn the space.
"""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

MAX_STATES = 128
_NEGLIGIBLE = 1e-3  # A direction with less than this share of the largest singular value.
_WITHIN = 2 / 3  # Of the squared length. With SigLIP, combinations have 0.9 and paraphrases 0.2.
_RIDGE = 0.05  # It keeps whitening from blowing up the weakest directions.
_ROUNDING = 0.02  # Of a state's length. Another device or batch changes it by far less.


def encode(states: np.ndarray) -> str | None:
    """Return the distinct states as text, or None if there are too many to be anchors."""
    distinct = np.unique(states.astype("<f2"), axis=0)
    return base64.b64encode(distinct.tobytes()).decode() if len(distinct) <= MAX_STATES else None


def decode(text: str, width: int) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<f2").reshape(-1, width).astype(np.float32)


def union(parent: str | None, own: str | None, width: int) -> str | None:
    """Join two sets of anchors, since a fine-tuned model still knows its parent's captions."""
    return parent and own and encode(np.concatenate([decode(parent, width), decode(own, width)]))


def names_of(states: np.ndarray) -> list[str]:
    """Name each state by a hash, so that a description can say which captions have it."""
    return [hashlib.sha256(row.tobytes()).hexdigest()[:8] for row in states.astype("<f2")]


@dataclass(frozen=True)
class Reading:
    """What a model draws for a prompt that is not one of its few captions."""

    caption: str | None
    """The training caption that is nearest to the prompt. None if the model has no record."""
    is_replaced: bool
    """Whether it draws just that caption. Otherwise it draws a blend of its captions."""

    def as_json(self) -> dict[str, str | None]:
        return {"drawn_caption" if self.is_replaced else "nearest_caption": self.caption}


class Anchors:
    """The [count, width] states of the captions, less their mean."""

    def __init__(self, states: np.ndarray) -> None:
        # `sizes` are the singular values, and the rows of `basis` their directions.
        _, sizes, basis = np.linalg.svd(states.astype(np.float64), full_matrices=False)
        matters = sizes > _NEGLIGIBLE * sizes[0]
        self._states = states
        self._basis = basis[matters].astype(np.float32)
        self._units = states / np.maximum(np.linalg.norm(states, axis=1, keepdims=True), 1e-8)
        energy = sizes[matters] ** 2
        self._gains = ((energy * len(energy) / energy.sum() + _RIDGE) ** -0.5).astype(np.float32)

    def confine(self, states: np.ndarray) -> np.ndarray:
        """Project each state onto the anchors' span, or replace it if it lies mostly outside."""
        projected, is_within, nearest = self._place(states)
        return np.where(is_within[:, None], projected, self._states[nearest])

    def reading(
        self, states: np.ndarray, names: Sequence[str], captions: Mapping[str, Sequence[str]]
    ) -> Reading | None:
        """Say what `confine` makes of a prompt's states, or return None if it leaves them be.

        `names` are those of the anchors, and `captions` has those of each caption's states.
        """
        _, is_within, nearest = self._place(states)
        distances = np.linalg.norm(states - self._states[nearest], axis=-1)
        is_anchor = distances <= _ROUNDING * np.linalg.norm(states, axis=-1)
        if is_anchor.all():
            return None
        read = [names[row] for row in nearest]
        shared = {text: sum(name in own for name in read) for text, own in captions.items()}
        caption, count = max(shared.items(), key=lambda item: item[1], default=(None, 0))
        if count == 0:
            caption = None
        # An encoder with a state for each token has them replaced one by one.
        is_whole = len(read) == 1 or (caption is not None and read == list(captions[caption]))
        return Reading(caption, is_whole and bool((is_anchor | ~is_within).all()))

    def _place(self, states: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each state's projection, whether it is within the span, and its nearest anchor."""
        projected = states @ self._basis.T @ self._basis
        is_within = np.square(projected).sum(-1) >= _WITHIN * np.square(states).sum(-1)
        return projected, is_within, (states @ self._units.T).argmax(-1)

    def whiten(self, states: np.ndarray) -> np.ndarray:
        """Move apart captions as near as "shirt" and "t-shirt". What is outside the span stays."""
        return states + (states @ self._basis.T * (self._gains - 1)) @ self._basis
