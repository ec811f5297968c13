"""Drawing an image one code at a time. The noise depends on the key and the position alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..config import SamplingConfig
from ..examples import NoiseKey, Shape
from ..interfaces import Generator, Runtime, Sampler, Start
from ..io.progress import track
from ..layers.attention import KvCache
from ..layers.decoding import Capture, Step, cuda_graph, prepare_for_decoding

_LOW_32_BITS = 0xFFFFFFFF
_BYTES_TO_CHOOSE = 64  # For each code: its logits, their order for top-p, and its noise.


def token_keys(keys: Sequence[NoiseKey], num_steps: int) -> Tensor:
    """Return [steps, batch] keys, with 32 random bits for each token that will be drawn."""
    sequences = (np.random.SeedSequence([seed % 2**64, *rest]) for seed, *rest in keys)
    bits = np.stack([sequence.generate_state(num_steps) for sequence in sequences], 1)
    return torch.from_numpy(bits.astype(np.int64))


def _scramble(x: Tensor) -> Tensor:
    """Scramble 32 bits, so that each affects all others and no two values collide."""
    for _ in range(2):
        x = (x ^ (x >> 16)).mul_(0x45D9F3B).bitwise_and_(_LOW_32_BITS)
    return x ^ (x >> 16)


def gumbel_noise(keys: Tensor, size: int) -> Tensor:
    """Hash [batch] keys into [batch, size] noise, which is the same on every device."""
    bits = _scramble(keys[:, None] ^ _scramble(torch.arange(size, device=keys.device)))
    uniform = ((bits >> 9).float() + 0.5) / 2**23
    return -(-uniform.log()).log()


def choose(logits: Tensor, keys: Tensor, config: SamplingConfig) -> Tensor:
    """Choose a token for each row, after the temperature, then top-k and then top-p.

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
        self, keys: Sequence[NoiseKey], grid: Shape, start: Start | None, device: torch.device
    ) -> None:
        self.grid = grid
        self._keys = token_keys(keys, grid[0] * grid[1]).to(device)
        self.codes = torch.full_like(self._keys, -1)
        """[cells, batch], with -1 for what is yet to be drawn."""
        if start:
            self.codes = start.latents.masked_fill(~start.kept, -1).flatten(1).T.to(device)
        self.step = torch.zeros(1, dtype=torch.int64, device=device)

    def draw(self, logits: Tensor, config: SamplingConfig) -> None:
        """Fill the next cell of each image, unless its code was given."""
        chosen = choose(logits, self._keys.index_select(0, self.step)[0], config)
        kept = self.codes.index_select(0, self.step)[0]
        self.codes.index_copy_(0, self.step, torch.where(kept < 0, chosen, kept)[None])
        self.step.add_(1)

    def last(self) -> Tensor:
        return self.codes.index_select(0, self.step - 1)[0]


class AutoregressiveSampler(Sampler):
    """Decodes with a KV cache. With `capture`, shapes are fixed and each token is replayed."""

    def __init__(self, model: Any, runtime: Runtime, capture: Capture | None = None) -> None:
        super().__init__(model, runtime)
        self._capture = capture
        self._has_fixed_shapes = runtime.text_length is not None or capture is not None

    def _cache(self, prompt_mask: Tensor, num_steps: int) -> KvCache:
        return KvCache(prompt_mask.to(self.device), num_steps - 1, self._has_fixed_shapes)

    def _finish(self, canvas: Canvas, draw_next: Step) -> Tensor:
        """Draw every cell after the first. `draw_next` may change only tensors, and in place."""
        remaining = len(canvas.codes) - 1
        if self._capture and remaining:
            draw_next = self._capture(draw_next)  # This draws one cell as it records.
            remaining -= 1
        for _ in track(range(remaining)):
            draw_next()
        return self.runtime.fetch(canvas.codes).T.reshape(-1, *canvas.grid)


class AutoregressiveGenerator(Generator):
    """A generator whose image loss is the negative log-likelihood of a code."""

    sampler_class: type[AutoregressiveSampler]

    def sampler(self, runtime: Runtime) -> Sampler:
        """Each drawing records a graph of its own, so the weights may change between two."""
        return self.sampler_class(self, runtime, cuda_graph if runtime.allows_cuda_graph else None)

    def bytes_to_draw(
        self, text_length: float, value_bytes: int, tensor_parallel_size: int
    ) -> float:
        """Count the KV cache and the reading of the prompt, twice for guidance, and the logits."""
        config = self.spec.config
        estimate = self.estimate(text_length, value_bytes, tensor_parallel_size)
        cached = 2 * config.num_layers * estimate.tokens * config.width / tensor_parallel_size
        prompt = max(estimate.block_insides) * (text_length + 2) / estimate.tokens
        return 2 * (value_bytes * cached + prompt) + _BYTES_TO_CHOOSE * self.spec.latents.num_codes

    def sampler_for_inference(self) -> Sampler:
        prepare_for_decoding(self)
        return self.sampler(Runtime(allows_cuda_graph=next(self.parameters()).is_cuda))

    def baseline_losses(self, train: np.ndarray, held_out: np.ndarray) -> dict[str, np.ndarray]:
        """Score a model that knows only how often each code occurs."""
        counts = np.bincount(train.ravel(), minlength=self.spec.latents.num_codes) + 1
        return {"frequency_loss": -np.log(counts / counts.sum())[held_out].mean((1, 2))}
