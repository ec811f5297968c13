"""Janus's sampler. Its guidance is that of `transformers`, and its noise is the transformer's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...config import SamplingConfig
from ...examples import Example, NoiseKey
from ...interfaces import Start
from ..autoregressive import AutoregressiveSampler, Canvas


class JanusSampler(AutoregressiveSampler):
    @torch.no_grad()
    def images(
        self,
        examples: Sequence[Example],
        keys: Sequence[NoiseKey],
        config: SamplingConfig,
        start: Start | None = None,
    ) -> Tensor:
        model = self.model
        canvas = Canvas(keys, self.spec.grid, start, self.device)
        guided = config.guidance != 1
        texts = [each.text.ids for each in examples]
        if guided:  # What guidance steers away from rides in the same batch.
            for each in examples:
                negative = each.negative
                texts.append(negative.text.ids if negative else model.blank(each.text.ids))
        ids, mask = self._pad_on_the_left(texts)
        positions = (mask.cumsum(1) - 1).clamp(min=0).to(self.device)
        cache = self._cache(mask, self.spec.num_cells)

        def draw(logits: Tensor) -> None:
            if guided:
                with_text, without = logits.chunk(2)
                logits = without + config.guidance * (with_text - without)
            canvas.draw(logits, config)
            self.runtime.end_step()

        def draw_next() -> None:
            last = canvas.last().repeat(2 if guided else 1)[:, None]
            draw(model.next_logits(last, positions[:, -1:] + canvas.step, "image", cache))

        draw(model.next_logits(ids.to(self.device), positions, "text", cache))
        return self._finish(canvas, draw_next)

    def _pad_on_the_left(self, texts: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        length = max(self.runtime.text_length or 0, *map(len, texts))
        ids = torch.tensor([[-1] * (length - len(text)) + [*text] for text in texts])
        return ids.clamp(min=0), ids >= 0
