"""The one sampler. Its noise depends on (seed, index, position) and on nothing else."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from .attention import KvCache
from .config import SamplingConfig
from .sequences import Example, Prompts, build_prompts
from .transformer import Transformer

Draw = tuple[int, int]
"""(seed, index): which of a prompt's endless samples is meant."""

_LOW_32_BITS = 0xFFFFFFFF


def noise_keys(draws: Sequence[Draw], num_steps: int) -> Tensor:
    """[steps, batch]: 32 random bits for each token that will be drawn."""
    sequences = (np.random.SeedSequence([seed % 2**64, index]) for seed, index in draws)
    keys = np.stack([sequence.generate_state(num_steps) for sequence in sequences], 1)
    return torch.from_numpy(keys.astype(np.int64))


def _scramble(x: Tensor) -> Tensor:
    """A bijection on 32 bits in which every input bit affects every output bit."""
    for _ in range(2):
        x = ((x ^ (x >> 16)) * 0x45D9F3B) & _LOW_32_BITS
    return x ^ (x >> 16)


def gumbel_noise(keys: Tensor, size: int) -> Tensor:
    """[batch, size] noise, hashed from [batch] keys, so it is the same on every device."""
    bits = _scramble(keys[:, None] ^ _scramble(torch.arange(size, device=keys.device)))
    uniform = ((bits >> 9).float() + 0.5) / 2**23
    return -(-uniform.log()).log()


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


class Sampler:
    """Decodes with a KV cache on the model's device.

    For a tracing compiler, give `end_step`, which is called after each token, and
    `fixed_text_length`, to which prompts are padded. Shapes then never change.
    """

    def __init__(
        self,
        model: Transformer,
        fixed_text_length: int | None = None,
        end_step: Callable[[], None] = lambda: None,
    ) -> None:
        self._model = model
        self._fixed_text_length = fixed_text_length
        self._end_step = end_step

    @torch.no_grad()
    def images(
        self, examples: Sequence[Example], draws: Sequence[Draw], config: SamplingConfig
    ) -> Tensor:
        """[batch, rows, columns] codes, on the host."""
        vocabulary, device = self._model.vocabulary, self._model.norm.weight.device
        guided = config.guidance != 1
        if guided:  # The same prompts without their text ride in the same batch.
            examples = [*examples, *(replace(example, text=()) for example in examples)]
        min_length = 0 if self._fixed_text_length is None else self._fixed_text_length + 2
        prompts = build_prompts(examples, vocabulary, "image", min_length)
        ids, positions, mask = Prompts(*(each.to(device) for each in prompts))
        cache = KvCache(mask, vocabulary.num_cells - 1, self._fixed_text_length is not None)
        keys = noise_keys(draws, vocabulary.num_cells).to(device)
        cells = torch.from_numpy(vocabulary.cell_positions()).to(device)
        codes = torch.zeros_like(keys)
        step = torch.zeros(1, dtype=torch.int64, device=device)
        for _ in range(vocabulary.num_cells):
            logits = self._model.next_logits(ids, positions, "image", cache)
            if guided:
                with_text, without = logits.chunk(2)
                logits = without + config.guidance * (with_text - without)
            chosen = choose(logits, keys.index_select(0, step)[0], config)
            codes.index_copy_(0, step, chosen[None])
            ids = (chosen + vocabulary.image_offset).repeat(1 + guided)[:, None]
            positions = cells.index_select(0, step).expand(len(ids), 1, 3)
            step = step + 1
            self._end_step()
        return codes.cpu().T.reshape(-1, vocabulary.grid, vocabulary.grid)
