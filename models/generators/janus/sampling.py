"""Janus's sampler. Its guidance is that of `transformers`, and its noise is the transformer's."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

import torch
from torch import Tensor

from ...config import ModelError, SamplingConfig
from ...interfaces import Draw
from ...sequences import Example
from ..transformer.sampling import AutoregressiveSampler, Canvas

if TYPE_CHECKING:
    from .model import Janus  # noqa: F401


class Sampler(AutoregressiveSampler["Janus"]):
    @torch.no_grad()
    def images(
        self,
        examples: Sequence[Example],
        draws: Sequence[Draw],
        config: SamplingConfig,
        given: Tensor | None = None,
    ) -> Tensor:
        """[batch, rows, columns] codes. Those of `given`, in that shape, are kept unless -1."""
        model, device, num_cells = self._model, self._device, self.vocabulary.num_cells
        canvas, guided = Canvas(draws, num_cells, given, device), config.guidance != 1
        texts = [each.text for each in examples]
        if guided:
            texts += [e.negative.text if e.negative else model.blank(e.text) for e in examples]
        ids, mask = self._pad_on_the_left(texts)
        positions = (mask.cumsum(1) - 1).clamp(min=0).to(device)
        cache = self._cache(mask, num_cells)

        def draw(logits: Tensor) -> None:
            if guided:
                with_text, without = logits.chunk(2)
                logits = without + config.guidance * (with_text - without)
            canvas.draw(logits, config)
            self._end_step()

        def draw_next() -> None:
            last = canvas.last().repeat(1 + guided)[:, None]
            draw(model.next_logits(last, positions[:, -1:] + canvas.step, "image", cache))

        draw(model.next_logits(ids.to(device), positions, "text", cache))
        return self._finish(canvas, draw_next)

    def _pad_on_the_left(self, texts: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        length = max(self._fixed_text_length or 0, *map(len, texts))
        ids = torch.tensor([[-1] * (length - len(text)) + [*text] for text in texts])
        return ids.clamp(min=0), ids >= 0

    def texts(self, *_: object) -> NoReturn:
        raise ModelError("Tessera uses Janus only to draw. It cannot caption or score images.")

    scores = texts
