"""The decoder-only, autoregressive transformer over text and image tokens."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...examples import Example
from ...interfaces import Estimate, Kernel, Split, count_parameters
from ...layers import Embedding, LayerNorm, Linear
from ...layers.attention import Attention, KvCache, Packing, rope_angles
from ...layers.dropout import branch, dropout, spread
from ...layers.eager_cpu import cross_entropy
from ...layers.lowering import floor_divide
from ...layers.onednn import linear
from ...spec import ModelSpec
from ..autoregressive import AutoregressiveGenerator
from ..common import Control, padded, text_table_size
from .blocks import Block, ConditionStem
from .sampling import TransformerSampler
from .sequences import Sequences, build_sequences
from .split_head import LowHalf

_BLOCK_SPLITS: dict[str, Split] = {
    "attention.query_key": "outputs",
    "attention.value": "outputs",
    "attention.out": "inputs",
    "mlp.gate": "outputs",
    "mlp.up": "outputs",
    "mlp.out": "inputs",
}


def digit_features(codes: Tensor, levels: Sequence[int]) -> Tensor:
    """[..., features]: cosines of each digit, so that codes which look alike have like features."""
    features = []
    place = 1
    for level in levels:
        angle = (floor_divide(codes, place) % level + 0.5) * (math.pi / level)
        harmonics = torch.arange(1, level, device=codes.device)
        features.append((angle[..., None] * harmonics).cos() / harmonics)
        place *= level
    return torch.cat(features, -1)


class Transformer(AutoregressiveGenerator):
    METHODS = ("next_logits", "read_conditions", "read_text_states")
    sampler_class = TransformerSampler

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.config = config = spec.config
        self._levels = spec.latents.levels
        self._first_code_id = text_table_size(spec)
        self.low: LowHalf | None = None
        self._num_classes = spec.latents.num_codes
        if config.split_codes:
            self.low = LowHalf(config.width, self._levels)
            self._num_classes //= self.low.size
        self.embedding = Embedding(self._first_code_id + padded(self._num_classes), config.width)
        # RoPE is relative; this tells a token where in the image it is.
        self.cell_embedding = Embedding(padded(spec.num_cells + 1), config.width)
        self.layers = nn.ModuleList(Block(config, layer) for layer in range(config.num_layers))
        self.norm = LayerNorm(config.width)
        self.text_head = Linear(config.width, self._first_code_id)
        self.image_head = Linear(config.width, padded(self._num_classes))
        # What is learned about one code then carries over to its neighbours.
        if num_features := sum(level - 1 for level in self._levels):
            self.digits_in = Linear(num_features, config.width)
            if self.low is None:
                self.digits_out = Linear(config.width, num_features)
        if spec.condition_shape:
            self.stem = ConditionStem(config, spec.condition_shape[-1], spec.latents.reduction)
        if spec.text_width:  # It has no bias, so slots without a state get nothing.
            self.text_projection = Linear(spec.text_width, config.width)
        if config.caption_modulation:  # All blocks share it, as in PixArt (Chen et al., 2023).
            self.modulation = Linear(config.width, 4 * config.width)

    def blocks(self) -> list[nn.Module]:
        return list(self.layers)

    def splits(self) -> dict[str, Split]:
        splits: dict[str, Split] = {"embedding": "table"}
        splits |= {"text_head": "logits", "image_head": "logits"}
        for layer in range(self.config.num_layers):
            splits |= {f"layers.{layer}.{name}": how for name, how in _BLOCK_SPLITS.items()}
        return splits

    def attend_with(self, kernel: Kernel | None) -> None:
        """Use another kernel wherever there is no cache and no dropout."""
        for module in self.modules():
            if isinstance(module, Attention):
                module.kernel = kernel

    def initial_value(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        if "norm" in name:
            return torch.ones(shape)
        if name == "modulation.weight" or (
            name == "stem.mix.weight" and self.config.condition_norm
        ):
            return torch.zeros(shape)
        std = 0.5 / math.sqrt(shape[1:].numel())
        if name.endswith(".out.weight"):  # Two branches a layer add to the residual stream.
            std /= math.sqrt(2 * self.config.num_layers)
        return torch.randn(shape, generator=generator) * (2 * std if "embedding" in name else std)

    def estimate(
        self, text_length: float = 0, value_bytes: int = 4, tensor_parallel_size: int = 1
    ) -> Estimate:
        """Attention's arithmetic is counted whole, as PaLM's MFU counts it."""
        config = self.config
        cells = self.spec.num_cells
        low = self.low
        tokens = cells + text_length + 2  # There are two control tokens.
        depth = config.num_layers
        products = count_parameters(self.layers) * tokens
        products += self.text_head.weight.numel() * (text_length + 1)
        products += count_parameters([self.image_head, low and low.mix, low and low.head]) * cells
        products += 2 * depth * config.width * tokens**2
        # The rest are bytes that are kept for the backward pass. Norms work in float32.
        norms = ((2 + 2 * config.sandwich_norm) * 4 + 2 * value_bytes) * config.width
        attention = (2 * 4 + 6 * value_bytes) * config.width
        mlp = 4 * value_bytes * config.inner_width
        inside = tokens * (norms + (attention + mlp) / tensor_parallel_size)
        logits = cells * (self.image_head.out_features + (low.size if low else 0))
        logits += round(text_length + 1) * self._first_code_id
        entry = tokens * 4 * config.width
        rest = 4 * entry + (value_bytes + 3 * 4) * logits
        return Estimate(tokens, 6 * products, [entry] * depth, [inside] * depth, rest)

    def inputs(self, examples: Sequence[Example], text_length: int | None) -> tuple[Sequences]:
        return (build_sequences(examples, self.spec, text_length),)

    def forward(self, batch: Sequences) -> dict[str, Tensor]:
        """Losses for each example, in nats per token.

        They are means within an example, so a batch's loss does not depend on how it is split
        into microbatches or across devices.
        """
        condition_embeddings = None
        if batch.conditions is not None:  # Each goes to the slot that predicts its cell.
            cells = self.stem(batch.conditions)
            condition_embeddings = cells.new_zeros((*batch.ids.shape, cells.shape[-1]))
            condition_embeddings = condition_embeddings.scatter(
                1, batch.image_at[..., None].expand_as(cells), cells
            )
        if batch.text_states is not None:
            states = self.text_projection(batch.text_states)
            states = F.pad(states, (0, 0, 0, self.spec.num_cells))
            condition_embeddings = (
                states if condition_embeddings is None else condition_embeddings + states
            )
        keys = batch.dropout_keys if self.training else None
        hidden = self._hidden(batch.ids, batch.positions, condition_embeddings, batch.real, keys)
        image, image_z = self._image_losses(_take(hidden, batch.image_at), batch.image_targets)
        text_hidden = _take(hidden, batch.text_at)
        targets = batch.text_targets
        if batch.real_text is None:
            text, text_z = self._losses(self._text_logits(text_hidden), targets)
        else:
            real = batch.real_text
            zeros = torch.zeros_like(batch.text_mask).flatten()
            logits = self._text_logits(text_hidden.flatten(0, 1).index_select(0, real))
            found = self._losses(logits, targets.flatten()[real])
            text, text_z = (zeros.index_copy(0, real, each).view_as(targets) for each in found)
        share = batch.text_mask / batch.text_mask.sum(1, keepdim=True).clamp(min=1)
        return {
            "loss": (image + image_z).mean(1)
            + batch.text_weight * ((text + text_z) * share).sum(1),
            "image_loss": image.mean(1),
            "text_loss": (text * share).sum(1),
        }

    def read_conditions(self, conditions: Tensor) -> Tensor:
        """[batch, cells, width]: a condition embedding for the prediction of each cell."""
        return self.stem(conditions)

    def read_text_states(self, states: Tensor) -> Tensor:
        """[batch, length, width]: what a frozen text encoder adds to each slot of a prompt."""
        return self.text_projection(states)

    def next_logits(
        self,
        ids: Tensor,
        positions: Tensor,
        modality: str,
        cache: KvCache | None = None,
        condition_embeddings: Tensor | None = None,
    ) -> Tensor:
        """[batch, vocabulary] logits of the "image" or "text" token that follows `ids`.

        `condition_embeddings` are for the last slots of `ids`, or all of them.
        """
        if condition_embeddings is not None:
            condition_embeddings = F.pad(
                condition_embeddings, (0, 0, ids.shape[1] - condition_embeddings.shape[1], 0)
            )
        hidden = self._hidden(ids, positions, condition_embeddings, cache=cache)[:, -1]
        if modality == "text":
            return self._text_logits(hidden)
        logits = self._image_logits(hidden)
        if self.low is None:
            return logits
        low = self.low(hidden[:, None], torch.arange(self._num_classes, device=hidden.device))
        return (logits[..., None] + low.log_softmax(-1)).flatten(1)

    def _hidden(
        self,
        ids: Tensor,
        positions: Tensor,
        condition_embeddings: Tensor | None,
        real: Tensor | None = None,
        dropout_keys: Tensor | None = None,
        cache: KvCache | None = None,
    ) -> Tensor:
        packing = None if real is None else Packing.of(ids, real)
        is_caption = (positions[..., 0] < -1) & (ids != Control.START.id_in(self.spec))
        if packing is not None:
            ids = packing.pack(ids)
            positions = packing.pack(positions)
        if dropout_keys is not None:  # From one for each example to one for each token.
            dropout_keys = spread(dropout_keys, is_caption.shape[1])
            dropout_keys = dropout_keys if packing is None else packing.pack(dropout_keys)
        if cache is not None:
            cache.advance(ids.shape[1])
        _, row, column = positions.unbind(-1)
        cell = (row - 1).clamp(min=0) * self.spec.grid[1] + column
        x = self._embed(ids).float() + self.cell_embedding(cell)  # The residual stream is float32.
        if condition_embeddings is not None:
            x = x + (
                condition_embeddings if packing is None else packing.pack(condition_embeddings)
            )
        x = dropout(x, self.config.embed_dropout, dropout_keys)
        modulation = self._modulation(x, is_caption, positions, packing, cache)
        angles = rope_angles(positions, self.config.head_dim)
        rope_cos_sin = torch.stack([angles.cos(), angles.sin()], -1)
        for number, layer in enumerate(self.layers):
            x = layer(x, rope_cos_sin, packing, cache, modulation, branch(dropout_keys, number))
        x = self.norm(x)
        return x if packing is None else packing.unpack(x)

    def _modulation(
        self,
        x: Tensor,
        is_caption: Tensor,
        positions: Tensor,
        packing: Packing | None,
        cache: KvCache | None,
    ) -> list[Tensor]:
        """A caption's own slots get none, since they must not see the words that follow them."""
        if not self.config.caption_modulation:
            return []
        if cache is None or cache.context is None:
            weights = is_caption[..., None].float()
            words = (x if packing is None else packing.unpack(x)) * weights
            context = self.modulation(words.sum(1) * weights.sum(1).clamp(min=1).rsqrt()).float()
            if cache is not None:
                cache.context = context
        else:
            context = cache.context
        rows = None if packing is None else floor_divide(packing.real, packing.shape[1])
        draws = (positions[..., :1] >= -1).float()
        parts = [each[:, None] if rows is None else each[rows] for each in context.chunk(4, -1)]
        return [
            (draws * each).add_(1) if n % 2 == 0 else draws * each for n, each in enumerate(parts)
        ]

    def _embed(self, ids: Tensor) -> Tensor:
        offset = self._first_code_id
        levels = self._levels
        if not levels:
            return self.embedding(ids)
        codes = ids - offset
        is_code = ids >= offset
        x = self.digits_in(digit_features(codes, levels))
        if self.low is not None:
            x = x + self.low.embedding(codes % self.low.size)
            ids = torch.where(is_code, offset + floor_divide(codes, self.low.size), ids)
        return self.embedding(ids) + x * is_code[..., None]

    def _text_logits(self, hidden: Tensor) -> Tensor:
        return _project(hidden, self.text_head, self.spec.text_size + 1).float()

    def _image_logits(self, hidden: Tensor) -> Tensor:
        """Of the codes, or of their high halves."""
        rows = hidden.flatten(0, -2)
        levels = self._levels
        logits = _project(rows, self.image_head, self._num_classes)
        if levels and self.low is None:
            features = digit_features(torch.arange(self._num_classes, device=rows.device), levels)
            logits = torch.addmm(logits, self.digits_out(rows), features.T)
        return logits.unflatten(0, hidden.shape[:-1]).float()

    def _image_losses(self, hidden: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
        if self.low is None:
            return self._losses(self._image_logits(hidden), codes)
        high = floor_divide(codes, self.low.size)
        first, first_z = self._losses(self._image_logits(hidden), high)
        second, second_z = self._losses(self.low(hidden, high), codes % self.low.size)
        return first + second, first_z + second_z

    def _losses(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each target's cross-entropy and its weighted z-loss."""
        rows = logits.flatten(0, -2)
        flat = targets.flatten()
        if not self.config.z_loss:
            losses = cross_entropy(rows, flat).view_as(targets)
            return losses, torch.zeros_like(losses)
        losses = F.cross_entropy(rows, flat, reduction="none").view_as(targets)
        return losses, self.config.z_loss * logits.logsumexp(-1).square()


def _take(hidden: Tensor, slots: Tensor) -> Tensor:
    return hidden.gather(1, slots[..., None].expand(-1, -1, hidden.shape[-1]))


def _project(hidden: Tensor, head: nn.Module, size: int) -> Tensor:
    """The ids that only pad a table are cut off, so they are never scored or sampled."""
    weight = getattr(head, "weight", None)
    if type(weight) is nn.Parameter and weight.is_cpu and hidden.numel() > weight.shape[1] ** 2:
        # Slice the weight, not the logits: a slice's backward pass allocates a full-size gradient.
        return linear(hidden, weight[:size])
    return head(hidden)[..., :size]
