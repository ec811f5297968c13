"""Low-rank adaptation (LoRA; Hu et al., 2021).

Training goes through `peft`. Most families draw with the adapters merged into the base's weights,
as fast as the base does and without `peft`. A pipeline keeps them apart, since its base may be
quantized, and a request may change their strength.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..interfaces import Trainable
from .published import import_library
from .weights import Box, StoredTensors, Weights, named_tensors

_DOWN = ".lora_A.default.weight"
_UP = ".lora_B.default.weight"
_FROZEN = ".base_layer."


def add_adapters(
    model: Trainable,
    rank: int,
    alpha: float,
    layers: Sequence[str] = (),
    base: Weights | None = None,
) -> None:
    """Freeze a model on the meta device, and adapt these layers, or else its usual ones.

    Tensors that `base` lacks, such as those of a new task, are trained whole.
    """
    peft = import_library("peft")
    targets = map(re.escape, layers or model.layers_to_adapt())
    config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules="|".join(targets))
    with torch.device("meta"):
        peft.inject_adapter_in_model(config, model)
    for module in model.modules():
        if hasattr(module, "lora_A"):  # Or each would keep its own float32 copy of its input.
            cast(Any, module).cast_input_dtype_enabled = False
    inherited = set()
    for name, tensor in named_tensors(model).items():
        if not is_adapter(name) and (base is None or _base_name(name) in base):
            inherited.add(name)
        elif isinstance(tensor, nn.Parameter):
            tensor.requires_grad_()
    model.inherited_tensor_names = frozenset(inherited)


@contextlib.contextmanager
def at_strength(model: nn.Module, strength: float) -> Iterator[None]:
    """Scale what a model's adapters add, for as long as the context lasts."""
    layers: list[Any] = [each for each in model.modules() if hasattr(each, "lora_A")]
    for layer in layers:
        layer.set_scale("default", strength)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale("default", 1)


def named(layer: str, down: Tensor, up: Tensor) -> dict[str, Tensor]:
    """Give a layer's two matrices the names that they are stored under."""
    return {layer + _DOWN: down, layer + _UP: up}


def matrices(adapters: StoredTensors) -> dict[str, tuple[Tensor, Tensor]]:
    """Read each adapted layer's two matrices, the one that reduces to the rank first."""
    tensors = {name: adapters.read(name, shape) for name, shape in adapters.shapes().items()}
    layers = (name.removesuffix(_UP) for name in tensors if name.endswith(_UP))
    return {layer: (tensors[layer + _DOWN], tensors[layer + _UP]) for layer in layers}


def is_adapter(name: str) -> bool:
    return name.endswith((_DOWN, _UP))


def initial_value(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Draw an adapter as `peft` does. The product is zero, so training starts from the base."""
    if name.endswith(_UP):
        return torch.zeros(shape)
    return (2 * torch.rand(shape, generator=generator) - 1) * shape[1:].numel() ** -0.5


def _base_name(name: str) -> str:
    return name.replace(_FROZEN, ".")


def for_peft(adapters: StoredTensors) -> tuple[dict[str, Tensor], list[str]]:
    """Return the content of an `adapter_model.safetensors`, and the layers that it adapts."""
    tensors = {
        "base_model.model." + name.replace(".default.", "."): adapters.read(name, shape)
        for name, shape in adapters.shapes().items()
    }
    return tensors, [name.removesuffix(_UP) for name in adapters.shapes() if name.endswith(_UP)]


class NoAdapters(Weights):
    """Has only zeros for the adapters, which turn a model that has them into its base."""

    def __contains__(self, name: str) -> bool:
        return name.endswith(_UP)

    def read(self, name: str, shape: Sequence[int], box: Box | None = None) -> Tensor:
        return torch.zeros(*shape)[box or ...]


class Unmerged(Weights):
    """What a model with adapters starts from: a base, and any adapters that it already has."""

    def __init__(self, base: Weights, adapters: Weights | None = None) -> None:
        self._base = base
        self._adapters = adapters

    def __contains__(self, name: str) -> bool:
        return name in (self._adapters or ()) or _base_name(name) in self._base

    def read(self, name: str, shape: Sequence[int], box: Box | None = None) -> Tensor:
        if self._adapters is not None and name in self._adapters:
            return self._adapters.read(name, shape, box)
        return self._base.read(_base_name(name), shape, box)


class Merged(Unmerged):
    """The weights of a model without adapters that computes what the adapted one does."""

    def __init__(self, base: Weights, adapters: Weights, rank: int, alpha: float) -> None:
        super().__init__(base, adapters)
        self._changes = adapters
        self._rank = rank
        self._scale = alpha / rank

    def read(self, name: str, shape: Sequence[int], box: Box | None = None) -> Tensor:
        weight = super().read(name, shape, box)
        layer = name.removesuffix(".weight")
        if layer + _UP not in self._changes:
            return weight
        down = self._changes.read(layer + _DOWN, [self._rank, *shape[1:]])
        up = self._changes.read(layer + _UP, [shape[0], self._rank, *[1] * (len(shape) - 2)])
        change = (up.flatten(1) @ down.flatten(1)).view(*shape)
        return weight + self._scale * change[box or ...]
