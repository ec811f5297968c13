"""A frozen, pretrained text encoder, whose states a generator reads in place of a caption's ids."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..errors import ModelError
from ..examples import STATES, NoiseKey, Text
from ..io.published import HubRef, tokenize
from . import anchors
from .encoders import text_states
from .tokenizer import TextTokenizer, tidy

Lookup = Callable[[str], np.ndarray | None]
"""Gives the states of a text that has been encoded before."""

_TEXTS_REMEMBERED = 4096


class FrozenEncoder:
    """The "text_encoder" of a generator's description. The model is loaded at first use."""

    def __init__(self, description: Mapping[str, Any], device: torch.device | str = "cpu") -> None:
        self._base = HubRef.of(description)
        self._device = device
        self._pooling = description["pooling"]
        self._length = description["max_tokens"]

    @functools.cached_property
    def _model(self) -> Any:
        return self._base.load_model(dtype=torch.float32).to(self._device)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return self._base.load_tokenizer()

    def tokenize(self, texts: Sequence[str]) -> tuple[list[list[int]], int]:
        """Return the encoder's own ids, and how many texts were too long for it."""
        return tokenize(self._tokenizer, [tidy(text) for text in texts], self._length)

    def __call__(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Return float16 [states, width] for each text, which is how they are stored."""
        model = self._model
        pad_id = self._tokenizer.pad_token_id
        ids, _ = self.tokenize(texts)
        with torch.autocast(model.device.type, enabled=False):
            found = text_states(model, ids, self._length, pad_id, self._pooling)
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
        self._tokenizer = tokenizer
        self.decode = tokenizer.decode
        self.vocab_size = tokenizer.vocab_size
        self.max_tokens = tokenizer.max_tokens
        self._mean = np.array(description["mean"], np.float32)
        self._lookup = lookup
        self._anchors = None
        self._anchor_names = []
        if description["anchors"]:
            states = anchors.decode(description["anchors"], len(self._mean))
            self._anchors = anchors.Anchors(states - self._mean)
            self._anchor_names = anchors.names_of(states)
        # A fine-tuned model whitens by its first ancestor's captions, as its weights expect.
        self._whitened = None
        if description["whitened"]:
            states = anchors.decode(description["whitened"], len(self._mean))
            self._whitened = anchors.Anchors(states - self._mean)
        self.anchor_captions: Mapping[str, Sequence[str]] = description.get("anchor_captions", {})
        """The names of the states of each caption that prompts are read in terms of."""
        encoder = FrozenEncoder(description, device)
        self._encoder = encoder
        # One at a time, so that a text's states do not depend on its neighbours, even by rounding.
        self._compute = functools.lru_cache(_TEXTS_REMEMBERED)(lambda text: encoder([text])[0])

    def encode(self, texts: Sequence[str]) -> list[Text]:
        return [
            Text(own.ids, {STATES: self._states(text)}) if own else own
            for own, text in zip(self._tokenizer.encode(texts), texts, strict=True)
        ]

    def with_noise(self, text: Text, strength: float, key: NoiseKey) -> Text:
        """Teach a generator to draw for states near those of its captions, as a paraphrase has."""
        if self._anchors or not (text and strength):  # With anchors, that is read as a caption.
            return text
        random = np.random.default_rng(key)
        states = text.arrays[STATES]
        noise = random.standard_normal(states.shape, np.float32)
        return Text(text.ids, {STATES: normalise(states + strength * random.random() * noise)})

    def read(self, prompt: str) -> tuple[list[int], bool]:
        """Return the ids that the encoder reads, and whether the prompt had to be cut."""
        (ids,), num_cut = self._encoder.tokenize([prompt])
        return ids, num_cut > 0

    def reading(self, prompt: str) -> anchors.Reading | None:
        """Say what is drawn in place of a prompt, or return None if it is read as it is."""
        if not self._anchors or not tidy(prompt) or prompt in self.anchor_captions:
            return None
        states = self._centred(prompt)
        return self._anchors.reading(states, self._anchor_names, self.anchor_captions)

    def _centred(self, text: str) -> np.ndarray:
        """Return a text's states less the mean, which is most of an encoder's output."""
        states = self._lookup(text) if self._lookup else None
        return (self._compute(text) if states is None else states) - self._mean

    def _states(self, text: str) -> np.ndarray:
        centred = self._centred(text)
        confined = self._anchors.confine(centred) if self._anchors else centred
        return normalise(self._whitened.whiten(confined) if self._whitened else confined)


def normalise(states: np.ndarray) -> np.ndarray:
    """Scale each state to a root mean square of 1."""
    return states / np.sqrt(np.square(states).mean(-1, keepdims=True) + 1e-8)
