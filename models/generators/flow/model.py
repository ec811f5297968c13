"""A denoiser trained by flow matching: a transformer inside a convolutional U-Net.

Without `stages` it is a plain diffusion transformer.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...examples import Example, Text
from ...interfaces import Estimate, Generator, Runtime, Split, count_parameters
from ...layers import Conv2d, Embedding, Linear
from ...layers.attention import rope_table
from ...layers.dropout import branch, dropout
from ...layers.frames import NUM_FRAME_FEATURES, frame_features, table_cells
from ...layers.lowering import layer_norm
from ...spec import ModelSpec
from ..common import padded, text_table_size
from .baseline import linear_filter_losses
from .batches import LEAST_SIGMA, Batch, Prompts, build_batch
from .layers import ConvBlock, Down, JointBlock, Level, Up, convolve, fold, unfold
from .sampling import FlowSampler

_MAX_BASELINE_IMAGES = 256
_NUM_FREQUENCIES = 16
_BLOCK_SPLITS: dict[str, Split] = {
    "query_key": "outputs",
    "value": "outputs",
    "attention_out": "inputs",
    "gate": "outputs",
    "up": "outputs",
    "out": "inputs",
}


class Flow(Generator):
    METHODS = ("denoise",)

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        config = spec.config
        self.config = config
        width = config.width
        widths = [channels for _, channels in config.stages] + [width]
        # Each cell has one more channel: on the way in, whether it is kept, and on the way out,
        # how much of its input to pass on.
        patch_values = config.patch_size**2 * (spec.latents.channels + 1)
        # Latents with levels lie between -1 and 1, and the others have been normalised.
        self._data_std = 0.5 if spec.latents.levels else 1.0
        self._table = spec.grid[0] // config.patch_size, spec.grid[1] // config.patch_size
        # The cells along the side of one of the transformer's tokens.
        self._token_side = config.patch_size * 2 ** len(config.stages)
        self._pixels_per_patch = config.patch_size * spec.latents.reduction
        self.embedding = Embedding(text_table_size(spec), width)
        self.time = Linear(2 * _NUM_FREQUENCIES, width)
        self.mix = Linear(width, width)
        self.patches = Linear(patch_values, widths[0])
        self.cell_embedding = Embedding(padded(math.prod(self._table)), widths[0])
        if spec.buckets:
            self.frame = Linear(NUM_FRAME_FEATURES, widths[0])
        self.levels = nn.ModuleList(
            Level(depth, channels, coarser, config)
            for (depth, channels), coarser in zip(config.stages, widths[1:], strict=True)
        )
        self.layers = nn.ModuleList(JointBlock(config) for _ in range(config.num_layers))
        self.head_modulation = Linear(width, 2 * widths[0])
        self.head = Conv2d(widths[0], patch_values, 3, padding=1, bias=False)
        if spec.text_width:
            self.text_projection = Linear(spec.text_width, width)
        if spec.condition_channels:  # With no bias, a condition of zeros adds exactly nothing.
            self.stem = Linear(spec.condition_channels * self._pixels_per_patch**2, widths[0])

    def blocks(self) -> list[nn.Module]:
        kinds = (ConvBlock, Down, Up, JointBlock)
        return [each for each in self.modules() if isinstance(each, kinds)]

    def splits(self) -> dict[str, Split]:
        layers = range(self.config.num_layers)
        return {f"layers.{n}.{name}": how for n in layers for name, how in _BLOCK_SPLITS.items()}

    def initial_value(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        """Draw a weight, such that every block starts as the identity."""
        if name.endswith(("modulation.weight", "out.weight", "head.weight", "frame.weight")):
            return torch.zeros(shape)
        std = {"embedding.weight": 1.0, "cell_embedding.weight": 0.1}.get(name)
        return torch.randn(shape, generator=generator) * (std or shape[1:].numel() ** -0.5)

    def estimate(
        self, text_length: float = 0, value_bytes: int = 4, tensor_parallel_size: int = 1
    ) -> Estimate:
        config = self.config
        num_cells = max(
            math.prod(side + -side % self._token_side for side in grid) for grid in self.spec.grids
        )
        area = num_cells // config.patch_size**2
        products = float(count_parameters([self.patches, self.head]) * area)
        inputs = []
        insides = []
        for (depth, channels), level in zip(config.stages, self.levels, strict=True):
            down = count_parameters([level.get_submodule("down")])
            products += area * (36 * depth * channels**2 + down / 2)
            inputs += [4.0 * area * channels] * 2 * depth
            insides += [(2 * 4.0 + 4 * value_bytes) * area * channels] * 2 * depth
            area //= 4
        tokens = area + text_length + 1
        width = config.width
        depth = config.num_layers
        products += depth * tokens * width * (4 * width + 3 * config.inner_width + 2 * tokens)
        # These are bytes for each token. Tensor parallelism divides attention and the MLP.
        split = (2 * 4 + 6 * value_bytes) * width + 4 * value_bytes * config.inner_width
        inputs += [4 * tokens * width] * depth
        norms = (4 * 4 + 2 * value_bytes) * width
        insides += [tokens * (norms + split / tensor_parallel_size)] * depth
        rest = 4 * 12 * num_cells * self.spec.latents.channels + 4 * inputs[0]
        return Estimate(tokens, 6 * products, inputs, insides, rest)

    def inputs(self, examples: Sequence[Example], text_length: int | None) -> tuple[Batch]:
        return (build_batch(examples, self.spec, text_length),)

    def sampler(self, runtime: Runtime) -> FlowSampler:
        return FlowSampler(self, runtime)

    def baseline_losses(self, train: np.ndarray, held_out: np.ndarray) -> dict[str, np.ndarray]:
        """Score the best linear filter, on the same noise as the model gets."""
        examples = [
            Example("text_to_image", Text(), each) for each in held_out[:_MAX_BASELINE_IMAGES]
        ]
        floats = self.spec.latents.to_floats(train[:_MAX_BASELINE_IMAGES])
        return {"linear_filter_loss": linear_filter_losses(floats, *self.inputs(examples, None))}

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return each example's mean squared error of the velocity, in the cells that are drawn.

        The model predicts the clean latents. The velocity is `(noisy - clean) / sigma`, so its
        error is that of the prediction divided by sigma.

        Overshooting a value at the end of its range costs nothing, since `denoise` clips it. A
        black ground then comes out black, and not faintly noisy.
        """
        sigma = batch.sigma[:, None, None, None]
        noisy = torch.where(batch.kept, batch.clean, batch.clean.lerp(batch.noise, sigma))
        keys = batch.dropout_keys if self.training else None
        denoised = self._denoise(noisy, batch.sigma, batch.kept, batch.prompts, keys)
        denoised = torch.where(batch.clean * denoised.sign() >= 1, self.clip(denoised), denoised)
        errors = ((denoised - batch.clean) / sigma.clamp(min=LEAST_SIGMA)).square().mean(-1)
        drawn = (~batch.kept[..., 0]).float()
        loss = (errors * drawn).sum((1, 2)) / drawn.sum((1, 2)).clamp(min=1)
        return {"loss": loss, "image_loss": loss, "text_loss": torch.zeros_like(loss)}

    def denoise(self, noisy: Tensor, sigma: Tensor, kept: Tensor, prompts: Prompts) -> Tensor:
        """Return the expected clean latents. Where `kept` is True, `noisy` holds clean ones."""
        return self.clip(self._denoise(noisy, sigma, kept, prompts, None))

    def clip(self, values: Tensor) -> Tensor:
        """Clip values to their range, which only latents with levels have."""
        return values.clamp(-1, 1) if self.spec.latents.levels else values

    def _denoise(
        self, noisy: Tensor, sigma: Tensor, kept: Tensor, prompts: Prompts, keys: Tensor | None
    ) -> Tensor:
        dropout_keys = (branch(keys, layer) for layer in itertools.count())
        text = self.embedding(prompts.ids).float()
        if prompts.text_states is not None:
            text = text + self.text_projection(prompts.text_states)
        text = dropout(text, self.config.embed_dropout, next(dropout_keys))
        context = self._context(sigma, text, prompts.mask)
        # Karras et al. (2022): scale the input and the target to unit variance at every sigma.
        sigma = sigma[:, None, None, None]
        signal = (1 - sigma) * self._data_std
        scale = (signal.square() + sigma.square()).rsqrt()
        scaled = torch.where(kept, noisy / self._data_std, noisy * scale)
        x = torch.cat([scaled, kept.float()], -1)
        found = self._network(x, context, text, prompts, dropout_keys)
        # The network also says how much of each noisy value to pass on, so that it can clear a
        # plain background without carrying all of its noise through.
        passed = signal * scaled * (1 + found[..., -1:] * (sigma * scale / 2))
        return self._data_std * scale * (passed + sigma * found[..., :-1] / 2)

    def _context(self, sigma: Tensor, text: Tensor, mask: Tensor) -> Tensor:
        """Mix the noise level and the pooled caption into the vector that modulates every block."""
        exponents = torch.arange(_NUM_FREQUENCIES, device=sigma.device) / (_NUM_FREQUENCIES - 1)
        angles = sigma[:, None] * (math.log(100) * exponents).exp()
        weights = mask[..., None].float()
        pooled = (text * weights).sum(1) * weights.sum(1).rsqrt()
        time = self.time(torch.cat([angles.cos(), angles.sin()], -1))
        return F.silu(self.mix(F.silu(time + pooled)))

    def _network(
        self,
        x: Tensor,
        context: Tensor,
        text: Tensor,
        prompts: Prompts,
        dropout_keys: Iterator[Tensor | None],
    ) -> Tensor:
        """Go down the U-Net's levels, through the transformer, and up again."""
        rows, columns = x.shape[1:3]
        x = self.patches(fold(_pad(x, self._token_side), self.config.patch_size)).float()
        x = x + self._places(x)
        if (conditions := prompts.conditions) is not None:
            pixels = _pad(conditions.float() / 64, self._token_side * self.spec.latents.reduction)
            x = x + self.stem(fold(pixels, self._pixels_per_patch))
        skips = []
        levels = cast(list[Level], list(self.levels))
        for level in levels:
            for block in level.before:
                x = block(x, context, next(dropout_keys))
            skips.append(x)
            x = level.down(x)
        x = self._transform(x, context, text, prompts.mask, dropout_keys)
        for level in reversed(levels):
            x = skips.pop() + level.up(x)
            for block in level.after:
                x = block(x, context, next(dropout_keys))
        scale, shift = self.head_modulation(context)[:, None, None].chunk(2, -1)
        patches = convolve(self.head, torch.addcmul(shift, layer_norm(x), 1 + scale))
        return unfold(patches, self.config.patch_size)[:, :rows, :columns].float()

    def _places(self, patches: Tensor) -> Tensor:
        """Return [1, rows, columns, width] vectors that say where each of the patches lies."""
        grid = patches.shape[1], patches.shape[2]
        axes = [torch.arange(size, device=patches.device) for size in grid]
        rows, columns = (each[None] for each in torch.meshgrid(axes, indexing="ij"))
        places = self.cell_embedding(table_cells(rows, columns, grid, self._table))
        if self.spec.buckets:
            places = places + self.frame(frame_features(rows, columns, grid))
        return places

    def _transform(
        self,
        x: Tensor,
        context: Tensor,
        text: Tensor,
        mask: Tensor,
        dropout_keys: Iterator[Tensor | None],
    ) -> Tensor:
        """Run the transformer on the coarsest cells and the caption together.

        A position is (time, row, column). Cells are at time 0, and the caption follows them.
        """
        grid = x.shape[1:3]
        axes = [torch.arange(1, size + 1, device=x.device) for size in grid]
        rows, columns = (each.flatten() for each in torch.meshgrid(axes, indexing="ij"))
        cells = torch.stack([0 * rows, rows, columns], -1)
        times = torch.arange(1, text.shape[1] + 1, device=x.device)
        positions = torch.cat([cells, F.pad(times[:, None], (0, 2))])
        rope_cos_sin = rope_table(positions, self.config.head_dim)
        visible = F.pad(mask, (len(cells), 0), value=True)[:, None, None]
        x = torch.cat([x.flatten(1, 2), text], 1)
        for layer in self.layers:
            x = layer(x, context, rope_cos_sin, visible, next(dropout_keys))
        return x[:, : len(cells)].unflatten(1, grid)


def _pad(x: Tensor, multiple: int) -> Tensor:
    """Add zeros below and to the right of [batch, rows, columns, channels], up to a multiple.

    A bucket's sides suit the autoencoder, but need not divide into this model's tokens.
    """
    below, right = (-side % multiple for side in x.shape[1:3])
    return F.pad(x, (0, 0, 0, right, 0, below)) if below or right else x
