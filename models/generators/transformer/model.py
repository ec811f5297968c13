"""The decoder-only, autoregressive transformer over text and image tokens."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...examples import Example, Shape
from ...interfaces import Estimate, Kernel, Split, count_parameters
from ...layers import Embedding, LayerNorm, Linear
from ...layers.attention import Attention, KvCache, Packing, rope_table
from ...layers.dropout import branch, dropout, spread
from ...layers.frames import NUM_FRAME_FEATURES, frame_features, table_cells
from ...layers.lowering import floor_divide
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
    """Return [..., features] cosines of each digit, which are alike for codes that look alike."""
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
        config = spec.config
        self.config = config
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
        if spec.buckets:
            self.frame = Linear(NUM_FRAME_FEATURES, config.width)
        self.layers = nn.ModuleList(Block(config, layer) for layer in range(config.num_layers))
        self.norm = LayerNorm(config.width)
        self.text_head = Linear(config.width, self._first_code_id)
        self.image_head = Linear(config.width, padded(self._num_classes))
        # What is learned about one code then carries over to its neighbours.
        if num_features := sum(level - 1 for level in self._levels):
            self.digits_in = Linear(num_features, config.width)
            if self.low is None:
                self.digits_out = Linear(config.width, num_features)
        if spec.condition_channels:
            self.stem = ConditionStem(config, spec.condition_channels, spec.latents.reduction)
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
        is_new_condition = name == "stem.mix.weight" and self.config.condition_norm
        if name in ("modulation.weight", "frame.weight") or is_new_condition:
            return torch.zeros(shape)  # These start with no effect.
        std = 0.5 / math.sqrt(shape[1:].numel())
        if name.endswith(".out.weight"):  # Two branches a layer add to the residual stream.
            std /= math.sqrt(2 * self.config.num_layers)
        return torch.randn(shape, generator=generator) * (2 * std if "embedding" in name else std)

    def estimate(
        self, text_length: float = 0, value_bytes: int = 4, tensor_parallel_size: int = 1
    ) -> Estimate:
        """Count attention's arithmetic whole, as PaLM's MFU does, though half of it is masked."""
        config = self.config
        cells = max(map(math.prod, self.spec.grids))
        low = self.low
        tokens = cells + text_length + 2  # There are two control tokens.
        depth = config.num_layers
        products = count_parameters(self.layers) * tokens
        products += self.text_head.weight.numel() * (text_length + 1)
        products += count_parameters([self.image_head, low and low.mix, low and low.head]) * cells
        products += 2 * depth * config.width * tokens**2
        # The rest are bytes that are kept for the backward pass. Norms work in float32.
        norms = ((4 if config.sandwich_norm else 2) * 4 + 2 * value_bytes) * config.width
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
        """Return each example's losses, as [batch] tensors.

        "image_loss" is in nats per code, and "text_loss" in nats per text token, or 0 without a
        caption. "loss" is the first, plus the example's `text_weight` times the second, plus any
        z-loss.

        They are means within an example, so a batch's loss does not depend on how it is split
        into microbatches or across devices.
        """
        added = []
        if batch.conditions is not None:  # Each cell's vector goes to the slot that predicts it.
            cells = self.stem(batch.conditions)
            slots = batch.image_at[..., None].expand_as(cells)
            added.append(
                cells.new_zeros((*batch.ids.shape, cells.shape[-1])).scatter(1, slots, cells)
            )
        if batch.text_states is not None:
            states = self.text_projection(batch.text_states)
            added.append(F.pad(states, (0, 0, 0, math.prod(batch.grid))))
        keys = batch.dropout_keys if self.training else None
        hidden = self._hidden(batch.ids, batch.positions, batch.grid, added, batch.real, keys)

        # These are [batch, targets], and "z" is the weighted z-loss.
        image, image_z = self._image_losses(_take(hidden, batch.image_at), batch.image_targets)
        text, text_z = self._text_losses(_take(hidden, batch.text_at), batch)
        share = batch.text_mask / batch.text_mask.sum(1, keepdim=True).clamp(min=1)
        weighted_text = batch.text_weight * ((text + text_z) * share).sum(1)
        return {
            "loss": (image + image_z).mean(1) + weighted_text,
            "image_loss": image.mean(1),
            "text_loss": (text * share).sum(1),
        }

    def read_conditions(self, conditions: Tensor) -> Tensor:
        """Return the [batch, cells, width] vectors that are added as each cell is predicted."""
        return self.stem(conditions)

    def read_text_states(self, states: Tensor) -> Tensor:
        """Return the [batch, length, width] vectors that a text encoder adds to a prompt."""
        return self.text_projection(states)

    def next_logits(
        self,
        ids: Tensor,
        positions: Tensor,
        grid: Shape,
        modality: str,
        cache: KvCache | None = None,
        added: Sequence[Tensor] = (),
    ) -> Tensor:
        """Return the [batch, vocabulary] logits of the "image" or "text" token after `ids`.

        Each of `added` is added to the embeddings of the last slots, as many as it has.
        """
        added = [F.pad(each, (0, 0, ids.shape[1] - each.shape[1], 0)) for each in added]
        hidden = self._hidden(ids, positions, grid, added, cache=cache)[:, -1]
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
        grid: Shape,
        added: Sequence[Tensor],
        real: Tensor | None = None,
        dropout_keys: Tensor | None = None,
        cache: KvCache | None = None,
    ) -> Tensor:
        """Embed the tokens and run the blocks. Given `real`, only those slots are computed."""
        packing = Packing.of(ids, real)
        # Time -1 is the control token just before the image, so a prompt lies before that.
        is_caption = (positions[..., 0] < -1) & (ids != Control.START.id_in(self.spec))
        if dropout_keys is not None:  # Each example's key becomes one for each of its tokens.
            dropout_keys = packing.pack(spread(dropout_keys, ids.shape[1]))
        if cache is not None:
            cache.advance(ids.shape[1])
        positions = packing.pack(positions)
        # The residual stream is float32.
        x = self._embed(packing.pack(ids)).float() + self._places(positions, grid)
        if added:
            x = x + packing.pack(sum(added[1:], added[0]))
        x = dropout(x, self.config.embed_dropout, dropout_keys)
        modulation = self._modulation(x, is_caption, positions, packing, cache)
        rope_cos_sin = rope_table(positions, self.config.head_dim)
        for number, layer in enumerate(self.layers):
            x = layer(x, rope_cos_sin, packing, cache, branch(dropout_keys, number), *modulation)
        return packing.unpack(self.norm(x))

    def _places(self, positions: Tensor, grid: Shape) -> Tensor:
        """Return the vectors that say where each token lies. Text has the table's first."""
        _, rows, columns = (positions - 1).unbind(-1)
        cells = table_cells(rows, columns, grid, self.spec.grid)
        places = self.cell_embedding((cells + 1) * (rows >= 0))
        if self.spec.buckets:  # Text gets these too, so the shape is known from the first cell.
            places = places + self.frame(frame_features(rows, columns, grid))
        return places

    def _modulation(
        self,
        x: Tensor,
        is_caption: Tensor,
        positions: Tensor,
        packing: Packing,
        cache: KvCache | None,
    ) -> list[Tensor]:
        """Turn the sum of a caption's words into a scale and a shift for each branch of a block.

        The caption's own slots get none, since they must not see the words that follow them.
        """
        if not self.config.caption_modulation:
            return []
        context = None if cache is None else cache.context
        if context is None:
            weights = is_caption[..., None].float()
            words = packing.unpack(x) * weights
            context = self.modulation(words.sum(1) * weights.sum(1).clamp(min=1).rsqrt()).float()
        if cache is not None:
            cache.context = context
        is_drawing = (positions[..., :1] >= -1).float()
        scale, shift, mlp_scale, mlp_shift = (
            is_drawing * packing.to_tokens(each) for each in context.chunk(4, -1)
        )
        return [scale.add_(1), shift, mlp_scale.add_(1), mlp_shift]

    def _embed(self, ids: Tensor) -> Tensor:
        """Look ids up. An FSQ code also gets the features of its digits."""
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
        """Return the logits of the text's ids and END. The rest of the head only pads it."""
        return self.text_head(hidden)[..., : self.spec.text_size + 1].float()

    def _image_logits(self, hidden: Tensor) -> Tensor:
        """Return the logits of the codes, or of their high halves."""
        rows = hidden.flatten(0, -2)
        levels = self._levels
        logits = self.image_head(rows)[:, : self._num_classes]  # The rest only pads the head.
        if levels and self.low is None:
            features = digit_features(torch.arange(self._num_classes, device=rows.device), levels)
            logits = torch.addmm(logits, self.digits_out(rows), features.T)
        return logits.unflatten(0, hidden.shape[:-1]).float()

    def _text_losses(self, hidden: Tensor, batch: Sequences) -> tuple[Tensor, Tensor]:
        targets = batch.text_targets
        real = batch.real_text
        if real is None:
            return self._losses(self._text_logits(hidden), targets)
        # The text's head is the widest layer, so padding is kept out of it.
        logits = self._text_logits(hidden.flatten(0, 1).index_select(0, real))
        zeros = torch.zeros_like(batch.text_mask).flatten()
        found = self._losses(logits, targets.flatten()[real])
        losses, z_losses = (zeros.index_copy(0, real, each).view_as(targets) for each in found)
        return losses, z_losses

    def _image_losses(self, hidden: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
        if self.low is None:
            return self._losses(self._image_logits(hidden), codes)
        high = floor_divide(codes, self.low.size)
        first, first_z = self._losses(self._image_logits(hidden), high)
        second, second_z = self._losses(self.low(hidden, high), codes % self.low.size)
        return first + second, first_z + second_z

    def _losses(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return each target's cross-entropy and its weighted z-loss."""
        losses = F.cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction="none")
        losses = losses.view_as(targets)
        if not self.config.z_loss:
            return losses, torch.zeros_like(losses)
        return losses, self.config.z_loss * logits.logsumexp(-1).square()


def _take(hidden: Tensor, slots: Tensor) -> Tensor:
    """Pick the [batch, count] slots out of [batch, length, width] states."""
    return hidden.gather(1, slots[..., None].expand(-1, -1, hidden.shape[-1]))
