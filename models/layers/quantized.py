"""Frozen linear layers that are held in 8 or 4 bits, and widened only while they are used.

Each run of 64 weights has a scale of its own. `fp8` rounds the scaled weights to float8 (e4m3), and
`nf4` to the 16 normal quantiles of QLoRA (Dettmers et al., 2023), through `bitsandbytes`.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..io.published import import_library

BLOCK = 64
BITS = {"fp8": 8, "nf4": 4}
"""The formats, from the least lossy to the most."""
_FP8 = torch.float8_e4m3fn


def quantizable(blocks: Iterable[nn.Module]) -> list[tuple[nn.Module, str, nn.Linear]]:
    """List the blocks' frozen linear layers, each after its owner and its name there."""
    return [
        (owner, name, layer)
        for block in blocks
        for owner in block.modules()
        for name, layer in owner.named_children()
        if isinstance(layer, nn.Linear)
        and name != "default"  # That is an adapter's matrix, which is frozen too for drawing.
        and not (layer.weight.requires_grad or layer.in_features % BLOCK)
    ]


def num_bytes(num_weights: int, format: str) -> int:
    return num_weights * BITS[format] // 8 + 4 * num_weights // BLOCK


def num_quantized(model: nn.Module) -> int:
    """Count the weights that are no longer among a model's parameters."""
    return sum(each.num_weights for each in model.modules() if isinstance(each, QuantizedLinear))


def quantize(weight: Tensor, format: str) -> tuple[Tensor, Tensor]:
    """Return the codes and the scales of an [outputs, inputs] weight, in a row for each output."""
    weight = weight.to("cuda" if torch.cuda.is_available() else "cpu", torch.float32)
    if format == "nf4":
        functional = import_library("bitsandbytes").functional
        codes, state = functional.quantize_4bit(weight, blocksize=BLOCK, quant_type="nf4")
        scales = state.absmax
    else:
        blocks = weight.reshape(-1, BLOCK)
        scales = blocks.abs().amax(1, keepdim=True).clamp(min=1e-12) / torch.finfo(_FP8).max
        codes = (blocks / scales).to(_FP8)
    return codes.view(len(weight), -1).cpu(), scales.view(len(weight), -1).cpu()


def dequantize(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    shape = torch.Size([len(scales), BLOCK * scales.shape[1]])
    if codes.dtype == _FP8:
        return codes.to(dtype).view(-1, BLOCK).mul_(scales.view(-1, 1)).view(shape)
    functional = import_library("bitsandbytes").functional
    state = functional.QuantState(
        scales.flatten(), shape, blocksize=BLOCK, quant_type="nf4", dtype=dtype
    )
    return functional.dequantize_4bit(codes.view(-1, 1), state)


class QuantizedLinear(nn.Module):
    """Stands for a layer on the meta device. Its buffers' names say what is to fill them."""

    def __init__(self, layer: nn.Linear, format: str) -> None:
        super().__init__()
        self._format = format
        self.num_weights = layer.weight.numel()
        self.bias = layer.bias
        outputs, inputs = layer.weight.shape
        dtype = _FP8 if format == "fp8" else torch.uint8
        codes = torch.empty(outputs, inputs * BITS[format] // 8, dtype=dtype, device="meta")
        self.register_buffer(f"{format}_codes", codes)
        self.register_buffer(
            f"{format}_scales", torch.empty(outputs, inputs // BLOCK, device="meta")
        )

    def forward(self, x: Tensor) -> Tensor:
        device = x.device.type
        if torch.is_autocast_enabled(device):
            x = x.to(torch.get_autocast_dtype(device))
        stored = (self.get_buffer(f"{self._format}_{each}") for each in ("codes", "scales"))
        product = _Product.apply(x, *stored)
        return product if self.bias is None else product + self.bias.to(product.dtype)


class _Product(torch.autograd.Function):
    """Widens the weight again in the backward pass. Autograd would keep every wide copy."""

    @staticmethod
    def forward(context: Any, x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        context.save_for_backward(codes, scales)
        return F.linear(x, dequantize(codes, scales, x.dtype))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        codes, scales = context.saved_tensors
        return gradient @ dequantize(codes, scales, gradient.dtype), None, None
