"""Named tensors stored as safetensors pieces, with a JSON index of shapes and offsets.

`NAME.index.json` maps each tensor to its shape and its parts; a part names its file, its key
there, and its offset and shape in the whole tensor. Each host writes one `NAME-NNNNN.safetensors`
with the parts it holds. Any box of any tensor can be read back, so the mesh may change.
"""

import functools
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from ..errors import ModelError
from .hub import weight_map
from .hub_client import HubError, first_line
from .published import HubRef

Box = tuple[slice, ...]
Index = dict[str, dict[str, Any]]
Parts = tuple[Sequence[int], list[tuple[Sequence[int], Tensor]]]
"""A tensor's whole shape, and the (offset, values) of the parts that this host stores."""
Locate = Callable[[str], Path]
"""Gives the local path of a file, by its name in a bundle."""
Model = TypeVar("Model", bound=nn.Module)


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return all that is stored of a model: its parameters, frozen or not, and its buffers."""
    return dict(model.named_parameters()) | dict(model.named_buffers())


def piece_name(name: str, host: int) -> str:
    return f"{name}-{host:05}.safetensors"


def index_name(name: str) -> str:
    return f"{name}.index.json"


def write_piece(tensors: Mapping[str, Parts], file: Path) -> Index:
    """Write one host's parts, and return its share of the index."""
    index: Index = {}
    content = {}
    for name, (shape, parts) in tensors.items():
        index[name] = {"shape": list(shape), "parts": []}
        for offset, values in parts:
            whole = list(values.shape) == list(shape)
            key = name if whole else f"{name}@{','.join(map(str, offset))}"
            content[key] = values.contiguous()
            part = {"file": file.name, "key": key, "offset": list(offset), "shape": [*values.shape]}
            index[name]["parts"].append(part)
    save_file(content, file)
    return index


def merge_indexes(indexes: Iterable[Index]) -> Index:
    merged: Index = {}
    for index in indexes:
        for name, entry in index.items():
            merged.setdefault(name, {"shape": entry["shape"], "parts": []})
            merged[name]["parts"] += entry["parts"]
    return merged


class Weights(ABC):
    """A model's tensors by name, wherever they are kept."""

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def read(self, name: str, shape: Sequence[int], box: Box | None = None) -> Tensor:
        """Read a box of a tensor, or all of it. The whole tensor must have this shape."""

    def load_into(self, model: Model, device: torch.device | str) -> Model:
        """Give a model that was built on the meta device these weights, for inference."""
        for name, meta in named_tensors(model).items():
            owner, _, own = name.rpartition(".")
            value = self.read(name, meta.shape).to(device, meta.dtype)
            value = nn.Parameter(value) if isinstance(meta, nn.Parameter) else value
            setattr(model.get_submodule(owner), own, value)
        return model.eval().requires_grad_(False)


class PublishedTensors(Weights):
    """The weights of a published model's submodule, which our own model holds as `model`."""

    def __init__(self, published: HubRef, submodule: str) -> None:
        self._published = published
        self._submodule = submodule

    @functools.cached_property
    def _tensors(self) -> dict[str, Tensor]:
        module = self._published.load_model().get_submodule(self._submodule)
        return module.state_dict(prefix="model.")

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, shape: Sequence[int], box: Box | None = None) -> Tensor:
        if name not in self or list(self._tensors[name].shape) != list(shape):
            raise ModelError(f"{self._published.name} has no {name} of shape {list(shape)}.")
        return self._tensors[name][box or ...]


class PublishedFiles(Weights):
    """The weights in a published model's files, which our own model holds as `model`.

    They are read a tensor at a time, so a model may be larger than the host's memory.
    """

    def __init__(self, published: HubRef) -> None:
        self._published = published
        self._open = functools.cache(self._open_file)

    def __contains__(self, name: str) -> bool:
        return name.removeprefix("model.") in self._file_names

    def read(self, name: str, shape: Sequence[int], box: Box | None = None) -> Tensor:
        own = name.removeprefix("model.")
        tensor = self._open(self._file_names[own]).get_tensor(own) if name in self else None
        if tensor is None or list(tensor.shape) != list(shape):
            raise ModelError(f"{self._published.name} has no {own} of shape {list(shape)}.")
        return tensor[box or ...]

    @functools.cached_property
    def _file_names(self) -> dict[str, str]:
        """The file that holds each tensor."""
        whole, index = self._published.weight_names
        found = self._published.find(index, whole)
        if found.name == index:
            return weight_map(found)
        return dict.fromkeys(self._open(whole).keys(), whole)

    def _open_file(self, name: str) -> Any:
        path = self._published.find(name)
        try:
            return safe_open(path, "pt")
        except (OSError, SafetensorError) as error:
            raise HubError(
                f"{path.resolve()}, which has weights of {self._published.name}, is damaged "
                f"({first_line(error)}). Delete it, and download it again."
            ) from None


class StoredTensors(Weights):
    """Weights in pieces with an index. Only the files that hold what is asked for are read."""

    def __init__(self, name: str, locate: Locate) -> None:
        self._name = name
        self._locate = locate
        self._index: Index = json.loads(locate(index_name(name)).read_bytes())
        self._files: dict[str, Any] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._index

    def shapes(self) -> dict[str, list[int]]:
        return {name: entry["shape"] for name, entry in self._index.items()}

    def open(self, name: str, box: Box) -> None:
        """Locate the files that reading this box will need, which finds any that is damaged."""
        for part, _ in _overlaps(self._index.get(name, {}).get("parts", []), box):
            self._file(part["file"])

    def read(self, name: str, shape: Sequence[int], box: Box | None = None) -> Tensor:
        entry = self._index.get(name)
        if entry is None or entry["shape"] != list(shape):
            raise ModelError(f"The stored {self._name} has no {name} of shape {list(shape)}.")
        box = box or tuple(slice(0, size) for size in shape)
        result = torch.empty([side.stop - side.start for side in box])
        num_found = 0
        for part, shared in _overlaps(entry["parts"], box):
            values = self._file(part["file"]).get_tensor(part["key"])
            result = result.to(values.dtype)
            origin = [side.start for side in box]
            result[_within(shared, origin)] = values[_within(shared, part["offset"])]
            num_found += math.prod(stop - start for start, stop in shared)
        if num_found != result.numel():
            raise ModelError(f"The stored parts of {name} do not add up to the whole tensor.")
        return result

    def _file(self, name: str) -> Any:
        if name not in self._files:
            self._files[name] = safe_open(self._locate(name), "pt")
        return self._files[name]


def _overlaps(
    parts: Iterable[dict[str, Any]], box: Box
) -> Iterator[tuple[dict[str, Any], list[tuple[int, int]]]]:
    """Yield the parts that reach into a box, each with the range that it shares on every side."""
    for part in parts:
        shared = [
            (max(side.start, at), min(side.stop, at + size))
            for side, at, size in zip(box, part["offset"], part["shape"], strict=True)
        ]
        if all(start < stop for start, stop in shared):
            yield part, shared


def _within(ranges: Sequence[tuple[int, int]], origin: Sequence[int]) -> Box:
    return tuple(slice(a - at, b - at) for (a, b), at in zip(ranges, origin, strict=True))
