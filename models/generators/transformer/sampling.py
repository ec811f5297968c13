"""The transformer's sampler, which draws images, writes captions and scores them."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...config import SamplingConfig
from ...examples import Example, NoiseKey, Text, contrasts
from ...interfaces import Start
from ...layers.attention import KvCache
from ...layers.decoding import is_x86
from ...layers.paged_cache import PagedKvCache
from ..autoregressive import AutoregressiveSampler, Canvas, choose, token_keys
from ..common import Control, text_table_size
from .sequences import build_prompts, build_sequences, cell_positions

_LEAST_PLAUSIBLE = 0.01  # Of the likeliest token's probability.


def guide(with_text: Tensor, without: Tensor, guidance: float) -> Tensor:
    """Apply classifier-free guidance, among the tokens that are plausible with the text.

    The logits of very unlikely tokens are mostly noise, which guidance multiplies until one of
    them wins, and a single wild token can ruin the rest of an image.
    """
    logits = without + guidance * (with_text - without)
    if guidance <= 1:
        return logits
    floor = with_text.amax(-1, keepdim=True) + math.log(_LEAST_PLAUSIBLE)
    return logits.masked_fill(with_text < floor, -torch.inf)


class TransformerSampler(AutoregressiveSampler):
    def _cache(self, prompt_mask: Tensor, num_steps: int) -> KvCache:
        # In bfloat16, pages would round the scores.
        if is_x86(self.device) and not (self._has_fixed_shapes or torch.is_autocast_enabled("cpu")):
            return PagedKvCache(prompt_mask, num_steps - 1)
        return super()._cache(prompt_mask, num_steps)

    @torch.no_grad()
    def images(
        self,
        examples: Sequence[Example],
        keys: Sequence[NoiseKey],
        config: SamplingConfig,
        start: Start | None = None,
    ) -> Tensor:
        spec = self.spec
        device = self.device
        grid = spec.grid_of(examples[0])
        canvas = Canvas(keys, grid, start, device)
        unwanted = contrasts(examples, config.guidance)
        copies = 2 if unwanted else 1  # What guidance steers away from rides in the same batch.
        by_cell = None  # [batch, cells, width]: what the conditions add as each cell is predicted
        if examples[0].condition is not None:
            conditions = torch.from_numpy(spec.stack_conditions(examples))
            by_cell = self.model.read_conditions(conditions.to(device)).repeat(copies, 1, 1)
        fixed = self.runtime.text_length
        min_length = 0 if fixed is None else spec.text_slots(fixed) + 2  # With two controls.
        prompts = self.to_device(build_prompts([*examples, *unwanted], spec, "image", min_length))
        cache = self._cache(prompts.mask, math.prod(grid))
        cells = torch.from_numpy(cell_positions(grid)).to(device)

        def draw(ids: Tensor, positions: Tensor, *added: Tensor) -> None:
            """Read some more tokens, and draw the cell that follows them."""
            if by_cell is not None:
                added += (by_cell.index_select(1, canvas.step),)
            logits = self.model.next_logits(ids, positions, grid, "image", cache, added)
            with_text, without = logits.chunk(2) if unwanted else (logits, logits)
            canvas.draw(guide(with_text, without, config.guidance), config)
            self.runtime.end_step()

        def draw_next() -> None:
            ids = (canvas.last() + text_table_size(spec)).repeat(copies)[:, None]
            draw(ids, cells.index_select(0, canvas.step - 1).expand(len(ids), 1, 3))

        states = prompts.text_states
        added = [] if states is None else [self.model.read_text_states(states)]
        draw(prompts.ids, prompts.positions, *added)
        return self._finish(canvas, draw_next)

    @torch.no_grad()
    def texts(
        self, latents: np.ndarray, keys: Sequence[NoiseKey], config: SamplingConfig, max_tokens: int
    ) -> list[list[int]]:
        end = Control.END.id_in(self.spec)
        examples = [Example("image_to_text", Text(), each) for each in latents]
        ids, positions, mask, _ = self.to_device(build_prompts(examples, self.spec, "text"))
        grid = self.spec.grid_of(examples[0])
        cache = self._cache(mask, max_tokens)
        bits = token_keys(keys, max_tokens).to(self.device)
        tick = torch.tensor([1, 0, 0]).to(self.device)  # A caption moves on in time alone.
        # The step is a tensor too, or a compiler would build it into a new program each time.
        step = torch.zeros(1, dtype=torch.int64, device=self.device)
        tokens = np.full((len(examples), max_tokens + 1), end)
        for place in range(max_tokens):
            logits = self.model.next_logits(ids, positions, grid, "text", cache)
            ids = choose(logits, bits.index_select(0, step)[0], config)[:, None]
            positions = positions[:, -1:] + tick
            step = step + 1
            self.runtime.end_step()
            tokens[:, place] = self.runtime.fetch(ids)[:, 0]
            if (tokens[:, : place + 1] == end).any(1).all():
                break
        return [row[: row.index(end)] for row in tokens.tolist()]

    @torch.no_grad()
    def scores(self, latents: np.ndarray, texts: Sequence[Text]) -> list[float]:
        pairs = zip(texts, latents, strict=True)
        examples = [Example("image_to_text", text, each, text_weight=1.0) for text, each in pairs]
        fixed = self.runtime.text_length
        batch = build_sequences(examples, self.spec, fixed and max(fixed, *map(len, texts)))
        losses = self.model(self.to_device(batch))
        self.runtime.end_step()
        means = self.runtime.fetch(losses["text_loss"]).tolist()
        return [-mean * (len(text) + 1) for mean, text in zip(means, texts, strict=True)]
