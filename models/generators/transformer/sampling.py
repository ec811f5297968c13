"""The one sampler. Its noise depends on (seed, index, position) and on nothing else."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...config import SamplingConfig
from ...interfaces import Draw, Generator
from ...layers.attention import KvCache
from ...layers.decoding import Capture, Step
from ...sequences import (
    Example,
    Prompts,
    build_prompts,
    build_sequences,
    contrasts,
    stack_conditions,
)
from ...tasks import Control

if TYPE_CHECKING:
    from .model import Transformer  # noqa: F401

Model = TypeVar("Model", bound=Generator)

_LOW_32_BITS = 0xFFFFFFFF
_LEAST_PLAUSIBLE = 0.01  # Of the likeliest token's probability.


def noise_keys(draws: Sequence[Draw], num_steps: int) -> Tensor:
    """[steps, batch]: 32 random bits for each token that will be drawn."""
    sequences = (np.random.SeedSequence([seed % 2**64, *rest]) for seed, *rest in draws)
    keys = np.stack([sequence.generate_state(num_steps) for sequence in sequences], 1)
    return torch.from_numpy(keys.astype(np.int64))


def _scramble(x: Tensor) -> Tensor:
    """A bijection on 32 bits in which every input bit affects every output bit."""
    for _ in range(2):
        x = (x ^ (x >> 16)).mul_(0x45D9F3B).bitwise_and_(_LOW_32_BITS)
    return x ^ (x >> 16)


def gumbel_noise(keys: Tensor, size: int) -> Tensor:
    """[batch, size] noise, hashed from [batch] keys, so it is the same on every device."""
    bits = _scramble(keys[:, None] ^ _scramble(torch.arange(size, device=keys.device)))
    uniform = ((bits >> 9).float() + 0.5) / 2**23
    return -(-uniform.log()).log()


def guide(with_text: Tensor, without: Tensor, guidance: float) -> Tensor:
    """Classifier-free guidance, among the tokens that are plausible with the text.

    The logits of very unlikely tokens are mostly noise, which guidance multiplies until one of
    them wins, and a single wild token can ruin the rest of an image.
    """
    logits = without + guidance * (with_text - without)
    if guidance <= 1:
        return logits
    floor = with_text.amax(-1, keepdim=True) + math.log(_LEAST_PLAUSIBLE)
    return logits.masked_fill(with_text < floor, -torch.inf)


def choose(logits: Tensor, keys: Tensor, config: SamplingConfig) -> Tensor:
    """One token for each row: temperature, then top-k, then top-p.

    The noisy maximum is an exact draw, and rounding in the logits hardly ever changes it.
    """
    if config.temperature == 0:
        return logits.argmax(-1)
    logits = logits / config.temperature
    if 0 < config.top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(config.top_k).values[:, -1:], -torch.inf)
    if 0 < config.top_p < 1:
        ordered = logits.sort(-1, descending=True).values
        probabilities = ordered.softmax(-1)
        unneeded = probabilities.cumsum(-1) - probabilities >= config.top_p
        lowest = ordered.masked_fill(unneeded, torch.inf).amin(-1, keepdim=True)
        logits = logits.masked_fill(logits < lowest, -torch.inf)
    return (logits + gumbel_noise(keys, logits.shape[-1])).argmax(-1)


class Canvas:
    """The codes of some images, as they are drawn. Its tensors only ever change in place."""

    def __init__(
        self, draws: Sequence[Draw], num_cells: int, given: Tensor | None, device: torch.device
    ) -> None:
        self._keys = keys = noise_keys(draws, num_cells).to(device)
        self.codes = (
            torch.full_like(keys, -1) if given is None else given.flatten(1).T.clone().to(device)
        )
        """[cells, batch], with -1 for what is yet to be drawn."""
        self.step = torch.zeros(1, dtype=torch.int64, device=device)

    def draw(self, logits: Tensor, config: SamplingConfig) -> None:
        """Fill the next cell of each image, unless its code was given."""
        chosen = choose(logits, self._keys.index_select(0, self.step)[0], config)
        kept = self.codes.index_select(0, self.step)[0]
        self.codes.index_copy_(0, self.step, torch.where(kept < 0, chosen, kept)[None])
        self.step.add_(1)

    def last(self) -> Tensor:
        return self.codes.index_select(0, self.step - 1)[0]


class AutoregressiveSampler(Generic[Model]):
    """Decodes with a KV cache, on the model's device. Results are on the host.

    For a tracing compiler, give `end_step`, which is called after each token, and
    `fixed_text_length`, to which prompts are padded. Shapes then never change. `fetch` brings a
    result to the host. With `capture`, shapes are fixed too, and an image's tokens are replayed.
    """

    def __init__(
        self,
        model: Model,
        fixed_text_length: int | None = None,
        end_step: Callable[[], None] = lambda: None,
        fetch: Callable[[Tensor], Tensor] = Tensor.cpu,
        capture: Capture | None = None,
    ) -> None:
        self._model, self.vocabulary = model, model.vocabulary
        self._device = next(model.parameters()).device
        self._fixed_text_length = fixed_text_length
        self._end_step, self._fetch, self._capture = end_step, fetch, capture

    def _cache(self, prompt_mask: Tensor, num_steps: int) -> KvCache:
        fixed = self._fixed_text_length is not None or self._capture is not None
        return KvCache(prompt_mask.to(self._device), num_steps - 1, fixed)

    def _finish(self, canvas: Canvas, draw_next: Step) -> Tensor:
        """Draw every cell after the first. `draw_next` may change only tensors, and in place."""
        grid, remaining = self.vocabulary.grid, self.vocabulary.num_cells - 1
        if self._capture and remaining:
            draw_next, remaining = self._capture(draw_next), remaining - 1
        for _ in range(remaining):
            draw_next()
        return self._fetch(canvas.codes).T.reshape(-1, grid, grid)


class Sampler(AutoregressiveSampler["Transformer"]):
    @torch.no_grad()
    def images(
        self,
        examples: Sequence[Example],
        draws: Sequence[Draw],
        config: SamplingConfig,
        given: Tensor | None = None,
    ) -> Tensor:
        """[batch, rows, columns] codes. Those of `given`, in that shape, are kept unless -1."""
        vocabulary, device = self.vocabulary, self._device
        canvas = Canvas(draws, vocabulary.num_cells, given, device)
        condition_embeddings = None
        guided = config.guidance != 1 and any(each.text or each.negative for each in examples)
        if examples[0].condition is not None:
            condition_embeddings = self._model.read_conditions(
                stack_conditions(examples, vocabulary).to(device)
            )
            condition_embeddings = condition_embeddings.repeat(1 + guided, 1, 1)
        if guided:  # What guidance steers away from rides in the same batch.
            examples = [*examples, *contrasts(examples)]
        fixed = self._fixed_text_length
        min_length = 0 if fixed is None else vocabulary.text_slots(fixed) + 2
        prompts = build_prompts(examples, vocabulary, "image", min_length)
        ids, positions, cache = self._begin(prompts, vocabulary.num_cells)
        cells = torch.from_numpy(vocabulary.cell_positions()).to(device)
        step = canvas.step

        def draw(ids: Tensor, positions: Tensor, text: Tensor | None = None) -> None:
            condition_embedding = (
                None if condition_embeddings is None else condition_embeddings.index_select(1, step)
            )
            if text is not None and condition_embedding is not None:
                text = text + F.pad(condition_embedding, (0, 0, text.shape[1] - 1, 0))
            added = condition_embedding if text is None else text
            logits = self._model.next_logits(ids, positions, "image", cache, added)
            with_text, without = logits.chunk(2) if guided else (logits, logits)
            canvas.draw(guide(with_text, without, config.guidance), config)
            self._end_step()

        def draw_next() -> None:
            ids = (canvas.last() + vocabulary.image_offset).repeat(1 + guided)[:, None]
            draw(ids, cells.index_select(0, step - 1).expand(len(ids), 1, 3))

        states = prompts.text_states
        draw(
            ids,
            positions,
            None if states is None else self._model.read_text_states(states.to(device)),
        )
        return self._finish(canvas, draw_next)

    @torch.no_grad()
    def texts(
        self, codes: np.ndarray, draws: Sequence[Draw], config: SamplingConfig, max_tokens: int
    ) -> list[list[int]]:
        """A caption for each of [batch, cells] codes, up to where the model ends it."""
        end = self.vocabulary.control(Control.END)
        examples = [Example("image_to_text", (), each) for each in codes]
        prompts = build_prompts(examples, self.vocabulary, "text")
        ids, positions, cache = self._begin(prompts, max_tokens)
        keys = noise_keys(draws, max_tokens).to(self._device)
        tick = torch.tensor([1, 0, 0]).to(self._device)
        step = torch.zeros(1, dtype=torch.int64, device=self._device)
        tokens = np.full((len(examples), max_tokens + 1), end)
        for place in range(max_tokens):
            logits = self._model.next_logits(ids, positions, "text", cache)
            ids = choose(logits, keys.index_select(0, step)[0], config)[:, None]
            positions, step = positions[:, -1:] + tick, step + 1
            self._end_step()
            tokens[:, place] = self._fetch(ids)[:, 0]
            if (tokens[:, : place + 1] == end).any(1).all():
                break
        return [row[: row.index(end)] for row in tokens.tolist()]

    @torch.no_grad()
    def scores(self, codes: np.ndarray, texts: Sequence[Sequence[int]]) -> list[float]:
        """The log-probability of each text, its end included, as the caption of its codes."""
        pairs = zip(texts, codes, strict=True)
        examples = [Example("image_to_text", text, each, 1.0) for text, each in pairs]
        length = self._fixed_text_length and max(self._fixed_text_length, *map(len, texts))
        batch = build_sequences(examples, self.vocabulary, length)
        losses = self._model(tree_map_only(Tensor, lambda x: x.to(self._device), batch))
        self._end_step()
        means = self._fetch(losses["text_loss"]).tolist()
        return [-mean * (len(text) + 1) for mean, text in zip(means, texts, strict=True)]

    def _begin(self, prompts: Prompts, num_steps: int) -> tuple[Tensor, Tensor, KvCache]:
        ids, positions = prompts.ids.to(self._device), prompts.positions.to(self._device)
        return ids, positions, self._cache(prompts.mask, num_steps)
