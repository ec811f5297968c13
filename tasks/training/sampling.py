"""Drawing with a generator that a backend has placed, in batches that its devices have room for."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from infra.devices.backends import Backend
from models.config import SamplingConfig
from models.examples import Example, NoiseKey, Text
from models.interfaces import Generator, Runtime, Sampler, Start, draw_in_pieces
from tasks.training.sizing.halving import BatchLimit


def sampler_on(backend: Backend, model: Generator, longest_text: int) -> Sampler:
    """Return the model's sampler. A tracing compiler pads prompts to `longest_text` tokens."""
    text_length = longest_text if backend.fixed_shapes else None
    # A mesh gathers weights for every token, and does so from Python.
    is_one_gpu = backend.device.type == "cuda" and backend.mesh.size == 1
    sampler = model.sampler(Runtime(text_length, backend.end_step, backend.fetch, is_one_gpu))
    limit = BatchLimit("drawing images", model, backend)
    return _SplittingSampler(sampler, backend.most_drawn, limit)


class _SplittingSampler(Sampler):
    """Splits a batch that does not fit. No image depends on the others in its batch."""

    def __init__(self, sampler: Sampler, most_drawn: int, limit: BatchLimit) -> None:
        super().__init__(sampler.model, sampler.runtime)
        self._sampler = sampler
        self._most_drawn = most_drawn
        self._limit = limit

    def images(
        self,
        examples: Sequence[Example],
        keys: Sequence[NoiseKey],
        config: SamplingConfig,
        start: Start | None = None,
    ) -> Tensor:
        def draw(size: int) -> Tensor:
            return draw_in_pieces(self._sampler.images, size, examples, keys, config, start)

        return self._limit.run(draw, min(len(examples), self._most_drawn))

    def texts(
        self, latents: np.ndarray, keys: Sequence[NoiseKey], config: SamplingConfig, max_tokens: int
    ) -> list[list[int]]:
        return self._sampler.texts(latents, keys, config, max_tokens)

    def scores(self, latents: np.ndarray, texts: Sequence[Text]) -> list[float]:
        return self._sampler.scores(latents, texts)
