"""The part of Janus that draws: a Llama, with an embedding and a head for image codes."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from ...examples import Example, stack_latents
from ...interfaces import Estimate
from ...io.published import import_library
from ...layers.attention import KvCache
from ...spec import ModelSpec, Reference
from ..autoregressive import AutoregressiveGenerator
from .sampling import JanusSampler

# Guidance blanks a prompt and keeps its length, so a dropped caption's blanks vary in length too.
_BLANK_LENGTHS = range(8, 32)


class Batch(NamedTuple):
    """Each row is a prompt and then its codes, padded on the right."""

    prompts: Tensor  # [batch, length]
    image_at: Tensor  # [batch, cells]: the slot that predicts each code
    codes: Tensor  # [batch, cells]


class _LlamaCache(NamedTuple):
    """Our preallocated KV cache, behind the one method that a Llama layer calls."""

    cache: KvCache

    def update(self, key: Tensor, value: Tensor, layer: int, *_: Any, **__: Any) -> Any:
        return self.cache.extend(layer, key, value)


class Janus(AutoregressiveGenerator):
    """Its tensors have the names that they have in `JanusForConditionalGeneration`."""

    METHODS = ("next_logits",)
    IS_PUBLISHED_IN_16_BITS = True
    sampler_class = JanusSampler

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        base = cast(Reference, spec.base)
        self._ids = base["token_ids"]
        transformers = import_library("transformers")
        whole = transformers.JanusConfig.from_dict(base["config"], attn_implementation="sdpa")
        self.model = transformers.JanusModel(whole)
        # These read images, or are the image tokenizer. RoPE's table would be stored as a weight.
        del self.model.vision_model, self.model.aligner, self.model.vqmodel
        del self.model.language_model.rotary_emb
        self._rope_base = whole.text_config.rope_parameters["rope_theta"]
        self._head_dim = whole.text_config.head_dim
        self._initial_std = whole.text_config.initializer_range

    def blocks(self) -> list[nn.Module]:
        return list(self.model.language_model.layers)

    def initial_value(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        if len(shape) == 1:
            return torch.full(shape, float("norm" in name))
        return torch.randn(shape, generator=generator) * self._initial_std

    def estimate(
        self, text_length: float = 0, value_bytes: int = 4, tensor_parallel_size: int = 1
    ) -> Estimate:
        config = self.spec.config
        cells = self.spec.num_cells
        tokens = cells + text_length - 1
        depth = config.num_layers

        def products(*modules: nn.Module) -> int:
            """Count a token's FLOPs. A frozen weight saves one of its three products."""
            return sum(
                (6 if p.requires_grad else 4) * p.numel() for m in modules for p in m.parameters()
            )

        flops = tokens * products(*self.blocks()) + 12 * depth * config.width * tokens**2
        flops += cells * products(self.model.generation_aligner, self.model.generation_head)
        entry = tokens * 4 * config.width
        # Each of the two norms keeps its input, and its output too if its weight is trained.
        norms = (4 if self.model.language_model.norm.weight.requires_grad else 2) * entry
        inside = norms + tokens * value_bytes * (9 * config.width + 4 * config.inner_width)
        rest = 4 * entry + (value_bytes + 3 * 4) * cells * self.spec.latents.num_codes
        return Estimate(tokens, flops, [entry] * depth, [inside] * depth, rest)

    def blank(self, prompt: Sequence[int]) -> list[int]:
        """Make Janus's unconditional prompt, with padding for all but the first and last marks."""
        kept = self._ids["bos"], self._ids["boi"]
        return [each if each in kept else self._ids["pad"] for each in prompt]

    def inputs(self, examples: Sequence[Example], text_length: int | None) -> tuple[Batch]:
        codes = stack_latents(examples).reshape(len(examples), -1)
        if codes.max() >= self.spec.latents.num_codes:  # XLA would not notice.
            raise ValueError(f"Codes must be below {self.spec.latents.num_codes}")
        texts = [e.text.ids or self._dropped(row) for e, row in zip(examples, codes, strict=True)]
        lengths = np.array([*map(len, texts)])
        length = lengths.max() if text_length is None else max(text_length, _BLANK_LENGTHS.stop)
        prompts = np.zeros((len(texts), length + self.spec.num_cells - 1), np.int64)
        for row, text in zip(prompts, texts, strict=True):
            row[: len(text)] = text
        image_at = lengths[:, None] - 1 + np.arange(self.spec.num_cells)
        return (Batch(*map(torch.from_numpy, (prompts, image_at, codes.astype(np.int64)))),)

    def _dropped(self, codes: np.ndarray) -> list[int]:
        """Make the prompt of an example whose caption was dropped. Its codes set its length."""
        length = _BLANK_LENGTHS[int(codes.sum()) % len(_BLANK_LENGTHS)]
        return [self._ids["bos"], *[self._ids["pad"]] * (length - 2), self._ids["boi"]]

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the mean loss of each example's codes, in nats."""
        x = self._embed(batch.prompts, "text")
        codes = self._embed(batch.codes[:, :-1], "image")
        x = x.scatter(1, batch.image_at[:, 1:, None].expand_as(codes), codes)
        hidden = self._hidden(x, torch.arange(x.shape[1], device=x.device)[None])
        logits = self._logits(
            hidden.gather(1, batch.image_at[..., None].expand(-1, -1, x.shape[2]))
        )
        losses = nn.functional.cross_entropy(
            logits.flatten(0, 1), batch.codes.flatten(), reduction="none"
        )
        loss = losses.view_as(batch.codes).mean(1)
        return {"loss": loss, "image_loss": loss, "text_loss": torch.zeros_like(loss)}

    def next_logits(self, ids: Tensor, positions: Tensor, modality: str, cache: KvCache) -> Tensor:
        """Return [batch, codes] logits for the code after `ids`, which are "text" or "image"."""
        cache.advance(ids.shape[1])
        return self._logits(self._hidden(self._embed(ids, modality), positions, cache)[:, -1])

    def _embed(self, ids: Tensor, modality: str) -> Tensor:
        """Embed ids for the residual stream, which is float32."""
        if modality == "text":
            return self.model.language_model.embed_tokens(ids).float()
        return self.model.generation_aligner(self.model.generation_embeddings(ids)).float()

    def _hidden(self, x: Tensor, positions: Tensor, cache: KvCache | None = None) -> Tensor:
        """Run the blocks. `LlamaModel.forward` would wait for the device at every token."""
        steps = torch.arange(0, self._head_dim, 2, device=x.device) / self._head_dim
        angles = (positions[..., None] * (1 / self._rope_base**steps)).repeat(1, 1, 2)
        device = x.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        rope_cos_sin = angles.cos().to(dtype), angles.sin().to(dtype)
        mask = None if cache is None else cache.mask
        llama_cache = None if cache is None else _LlamaCache(cache)
        for layer in self.blocks():  # By position, since backends wrap a block's `forward`.
            x = layer(x, mask, None, llama_cache, False, rope_cos_sin)
        return x

    def _logits(self, hidden: Tensor) -> Tensor:
        return self.model.generation_head(self.model.language_model.norm(hidden)).float()
