"""A frozen, pretrained text encoder, whose states a generator reads in place of a caption's ids."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..config import ModelError
from ..io.published import HubRef, tokenize
from ..sequences import EncodedText
from . import anchors
from .encoders import text_states
from .tokenizer import TextTokenizer, tidy

Lookup = Callable[[str], np.ndarray | None]
"""Gives the states of a text that has been encoded before."""

_TEXTS_REMEMBERED = 4096


class FrozenEncoder:
    """`description` is the "text_encoder" of a generator's. The model is loaded at first use."""

    def __init__(self, description: Mapping[str, Any], device: torch.device | str = "cpu") -> None:
        self._base, self._device = HubRef.of(description), device
        self._pooling, self._length = description["pooling"], description["max_tokens"]

    @functools.cached_property
    def _model(self) -> Any:
        return self._base.load_model(dtype=torch.float32).to(self._device)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return self._base.load("AutoTokenizer", self._base.tokenizer_subfolder)

    def tokenize(self, texts: Sequence[str]) -> tuple[list[list[int]], int]:
        """Its own ids, and how many texts were too long for it."""
        return tokenize(self._tokenizer, [tidy(text) for text in texts], self._length)

    def __call__(self, texts: Sequence[str]) -> list[np.ndarray]:
        """float16 [states, width] for each text, which is how they are stored."""
        model, tokenizer, (ids, _) = self._model, self._tokenizer, self.tokenize(texts)
        with torch.autocast(model.device.type, enabled=False):
            found = text_states(model, ids, self._length, tokenizer.pad_token_id, self._pooling)
        states = [each.half().numpy() for each in found]
        if not all(np.isfinite(each).all() for each in states):
            raise ModelError(f"The output of {self._base.name} is not finite. Check its weights.")
        return states


class EncodingTokenizer:
    """A `TextEncoder` that gives each text its states as well as its ids."""

    def __init__(
        self,
        tokenizer: TextTokenizer,
        description: Mapping[str, Any],
        device: torch.device | str = "cpu",
        lookup: Lookup | None = None,
    ) -> None:
        self._tokenizer, self.decode = tokenizer, tokenizer.decode
        self.vocab_size, self.max_tokens = tokenizer.vocab_size, tokenizer.max_tokens
        self._mean, self._lookup = np.array(description["mean"], np.float32), lookup
        self._anchors, self._whitened = (
            text and anchors.Anchors(anchors.decode(text, len(self._mean)) - self._mean)
            for text in (description["anchors"], description["whitened"])
        )
        self._anchor_names = []
        if description["anchors"]:
            states = anchors.decode(description["anchors"], len(self._mean))
            self._anchor_names = anchors.names_of(states)
        self.anchor_captions: Mapping[str, Sequence[str]] = description.get("anchor_captions", {})
        """The names of the states of each caption that prompts are read in terms of."""
        encoder = self._encoder = FrozenEncoder(description, device)
        # One at a time, so that a text's states do not depend on its neighbours, even by rounding.
        self._compute = functools.lru_cache(_TEXTS_REMEMBERED)(lambda text: encoder([text])[0])

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        pairs = zip(self._tokenizer.encode(texts), texts, strict=True)
        is_anchored = bool(self._anchors)
        return [EncodedText(ids, self._states(t), is_anchored) if ids else ids for ids, t in pairs]

    def read(self, prompt: str) -> tuple[list[int], bool]:
        (ids,), num_cut = self._encoder.tokenize([prompt])
        return ids, num_cut > 0

    def reading(self, prompt: str) -> anchors.Reading | None:
        """Say what is drawn in place of a prompt, or return None if it is read as it is."""
        if not self._anchors or not tidy(prompt) or prompt in self.anchor_captions:
            return None
        states = self._centred(prompt)
        return self._anchors.reading(states, self._anchor_names, self.anchor_captions)

    def _centred(self, text: str) -> np.ndarray:
        """Most of an encoder's output is the same for every caption, and that part is removed."""
        states = self._lookup(text) if self._lookup else None
        return (self._compute(text) if states is None else states) - self._mean

    def _states(self, text: str) -> np.ndarray:
        centred = self._centred(text)
        confined = self._anchors.confine(centred) if self._anchors else centred
        return normalise(self._whitened.whiten(confined) if self._whitened else confined)


def normalise(states: np.ndarray) -> np.ndarray:
    """To a root mean square of 1 in each state."""
    return states / np.sqrt(np.square(states).mean(-1, keepdims=True) + 1e-8)


def with_noise(text: EncodedText, strength: float, random: np.random.Generator) -> EncodedText:
    """Teaches a generator to draw for states near those of its captions, as a paraphrase has."""
    if text.is_anchored:  # A paraphrase is then read as a caption.
        return text
    noise = random.standard_normal(text.states.shape, np.float32)
    return EncodedText(text, normalise(text.states + strength * random.random() * noise))
