"""Giving a model's frozen layers fewer bits, and filling them from the weights as published."""

import functools
import math
from collections.abc import Sequence

from torch import Tensor

from ..errors import ModelError
from ..interfaces import Autoencoder, Trainable
from ..layers import quantized
from .weights import Box, Weights, named_tensors

_PARTS = {
    f"{format}_{part}": (format, part) for format in quantized.BITS for part in ("codes", "scales")
}
ROOM_TO_DRAW = 7 * 2**29
"""The bytes that most published autoencoders and their decoding of an image of 1024 px take."""


def quantize(model: Trainable, format: str) -> None:
    """Have a model on the meta device hold its blocks' frozen layers in `fp8` or `nf4`."""
    before = named_tensors(model).keys()
    for owner, name, layer in quantized.quantizable(model.blocks()):
        setattr(owner, name, quantized.QuantizedLinear(layer, format))
    if inherited := model.inherited_tensor_names:
        now = named_tensors(model).keys()
        model.inherited_tensor_names = frozenset((now & inherited) | (now - before))


def room_to_draw(autoencoder: Autoencoder) -> int:
    """Return the bytes that this autoencoder and its decoding of an image take."""
    decoding = autoencoder.bytes_to_decode(math.prod(autoencoder.spec.image_shape[:2]))
    weights = sum(each.nbytes for each in autoencoder.parameters())
    return max(ROOM_TO_DRAW, weights + round(decoding))


def quantize_to_fit(model: Trainable, free_bytes: int, spared: int = ROOM_TO_DRAW) -> str | None:
    """Quantize a model for drawing if it would not leave `spared` bytes. Return the format."""
    if not model.CAN_BE_QUANTIZED:
        return None
    layers = [layer.weight for _, _, layer in quantized.quantizable(model.blocks())]
    whole = sum(each.nbytes for each in model.parameters())
    if whole <= free_bytes - spared:
        return None
    room = free_bytes - spared - whole + sum(each.nbytes for each in layers)
    count = sum(each.numel() for each in layers)
    format = "fp8" if quantized.num_bytes(count, "fp8") <= room else "nf4"
    quantize(model, format)
    return format


def check_fits_unquantized(model: Trainable, free_bytes: int) -> None:
    """Raise if a model's weights are too large for Apple's GPU, which has neither format."""
    needed = sum(each.nbytes for each in model.parameters())
    if needed > free_bytes:
        raise ModelError(
            f"This model's weights take {needed / 2**30:.1f} GiB, and Apple's GPU has "
            f"{free_bytes / 2**30:.1f} GiB free. It cannot hold them in fp8 or nf4. Use a smaller "
            "model or an NVIDIA GPU."
        )


class Quantizing(Weights):
    """Some weights, and beside each matrix the codes and the scales of every format."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._quantized = functools.lru_cache(maxsize=1)(self._quantize)

    def __contains__(self, name: str) -> bool:
        layer, _, own = name.rpartition(".")
        return (f"{layer}.weight" if own in _PARTS else name) in self._weights

    def read(self, name: str, shape: Sequence[int], box: Box | None = None) -> Tensor:
        layer, _, own = name.rpartition(".")
        if own not in _PARTS:
            return self._weights.read(name, shape, box)
        format, part = _PARTS[own]
        outputs, columns = shape
        inputs = columns * (quantized.BLOCK if part == "scales" else 8 // quantized.BITS[format])
        codes, scales = self._quantized(layer, outputs, inputs, format)
        return (codes if part == "codes" else scales)[box or ...]

    def _quantize(
        self, layer: str, outputs: int, inputs: int, format: str
    ) -> tuple[Tensor, Tensor]:
        return quantized.quantize(self._weights.read(f"{layer}.weight", (outputs, inputs)), format)
