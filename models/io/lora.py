"""Low-rank adaptation (LoRA; Hu et al., 2021).

Training goes through `peft`. Everything else reads the adapters merged into the base's weights, so
it runs as fast as the base does and needs no `peft`.
"""

import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..interfaces import Trainable
from .published import import_library
from .weights import Box, StoredTensors, Weights, named_tensors

STORED_AS = "transformer-lora"
"""The name of a bundle's files that hold the adapters."""
_DOWN = ".lora_A.default.weight"
_UP = ".lora_B.default.weight"
_FROZEN = ".base_layer."


def add_adapters(model: Trainable, rank: int, alpha: float, base: Weights | None = None) -> None:
    """Freeze a model on the meta device, and adapt its blocks' linear layers and convolutions.

    Tensors that `base` lacks, such as those of a new task, are trained whole.
    """
    peft = import_library("peft")
    inside = {module for block in model.blocks() for module in block.modules()}
    targets = [
        re.escape(name)
        for name, module in model.named_modules()
        if module in inside
        and isinstance(module, nn.Linear | nn.Conv2d)
        and getattr(module, "groups", 1) == 1
    ]
    config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules="|".join(targets))
    with torch.device("meta"):
        peft.inject_adapter_in_model(config, model)
    inherited = set()
    for name, tensor in named_tensors(model).items():
        if not is_adapter(name) and (base is None or _base_name(name) in base):
            inherited.add(name)
        elif isinstance(tensor, nn.Parameter):
            tensor.requires_grad_()
    model.inherited_tensor_names = frozenset(inherited)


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
