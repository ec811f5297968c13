"""The mesh of devices, and which part of a tensor each device holds. No torch is needed here."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Literal

from infra.errors import UserError

AXES = ("data", "fsdp", "model")

Box = tuple[slice, ...]
Spec = tuple[str | None, ...]
"""For each dimension of a tensor, the axis of the mesh that splits it."""
Split = Literal["outputs", "inputs", "table", "logits"]
"""How the `model` axis divides a layer.

outputs: each device computes some of the outputs, and keeps them for an "inputs" layer.
inputs: each device has some of the inputs, and their results are summed.
table: each device has some rows of an embedding.
logits: each device computes some of the outputs, and all get them all.
"""


@dataclass(frozen=True)
class Mesh:
    """Devices are numbered with `model` changing fastest, since it needs the fastest links."""

    data: int = 1
    fsdp: int = 1
    model: int = 1

    def __str__(self) -> str:
        return f"data={self.data}, fsdp={self.fsdp}, model={self.model}"

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.data, self.fsdp, self.model

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def num_replicas(self) -> int:
        """The ways that a batch is split."""
        return self.data * self.fsdp

    @property
    def flags(self) -> str:
        """What a user types to get this mesh."""
        return " ".join(f"--set compute.mesh.{axis}={n}" for axis, n in asdict(self).items())

    def without_model_axis(self) -> "Mesh":
        """Rearrange the devices for a model that has no layers to divide."""
        return Mesh(self.data, self.fsdp * self.model)

    def without_fsdp_axis(self) -> "Mesh":
        """Rearrange the devices for a model that each of them can hold."""
        return Mesh(self.num_replicas, 1, self.model)

    def reduces_once(self, num_parameters: int, device_bytes: int) -> bool:
        """Whether a device has room to add up whole gradients until a step's last microbatch."""
        # Gradients are float32, and may take a quarter of the memory.
        return self.fsdp == 1 or 4 * num_parameters / self.model <= device_bytes / 4

    def spec(self, ndim: int, split: Split | None = None) -> Spec:
        """Lay out a weight. `fsdp` takes the first dimension that `model` has left."""
        axes: list[str | None] = [None] * ndim
        if split is not None and self.model > 1:
            axes[1 if split == "inputs" else 0] = "model"
        if self.fsdp > 1 and None in axes:
            axes[axes.index(None)] = "fsdp"
        return tuple(axes)

    def even(self, shape: Sequence[int], spec: Spec) -> Spec:
        """Drop from `spec` the axes that do not divide their dimension."""
        pairs = zip(shape, spec, strict=True)
        return tuple(axis if axis and n % getattr(self, axis) == 0 else None for n, axis in pairs)

    def box(self, shape: Sequence[int], spec: Spec, device: int) -> Box:
        """Return a device's part of a tensor. Where a split is uneven, the last parts are short."""
        place = self._coordinates(device)
        sides = []
        for size, axis in zip(shape, spec, strict=True):
            step = math.ceil(size / getattr(self, axis)) if axis else size
            start = place[axis] * step if axis else 0
            sides.append(slice(min(start, size), min(start + step, size)))
        return tuple(sides)

    def num_copies(self, spec: Spec) -> int:
        """Count the devices that hold each part."""
        return math.prod(getattr(self, axis) for axis in AXES if axis not in spec)

    def holds_first_copy(self, spec: Spec, device: int) -> bool:
        return not any(at for axis, at in self._coordinates(device).items() if axis not in spec)

    def own_rows(self, rows: range, devices: range) -> range:
        """Return the rows of a batch that some consecutive devices work on."""
        if len(rows) % self.num_replicas:
            raise UserError(
                f"A batch of {len(rows)} cannot be split {self.num_replicas} ways, as the mesh "
                f"({self}) needs. Make batch_size a multiple of {self.num_replicas}."
            )
        per_replica = len(rows) // self.num_replicas
        first = devices[0] // self.model
        last = devices[-1] // self.model
        return rows[first * per_replica : (last + 1) * per_replica]

    def _coordinates(self, device: int) -> dict[str, int]:
        replica, model = divmod(device, self.model)
        return {"data": replica // self.fsdp, "fsdp": replica % self.fsdp, "model": model}


@dataclass(frozen=True)
class MeshConfig:
    data: int | None = field(default=None, metadata={"ge": 1})
    """Copies of the weights, each given a part of the batch. By default, the devices that are
    left, if `fsdp` is set or the model fits a GPU or CPU with room to spare."""
    fsdp: int | None = field(default=None, metadata={"ge": 1})
    """Ways to split the weights, the optimizer's state and the batch. Otherwise it takes them."""
    model: int | None = field(default=None, metadata={"ge": 1})
    """Ways to split attention heads, the MLP and the vocabulary. By default 1."""

    @property
    def min_devices(self) -> int:
        return (self.data or 1) * (self.fsdp or 1) * (self.model or 1)

    @property
    def is_open(self) -> bool:
        """Whether an axis is left to take up more devices."""
        return self.data is None or self.fsdp is None

    def on(self, num_devices: int) -> Mesh:
        """Return the mesh that uses all of that many devices."""
        rest, odd = divmod(num_devices, self.min_devices)
        if odd or (rest > 1 and not self.is_open):
            there = "there is 1" if num_devices == 1 else f"there are {num_devices}"
            asked = ", ".join(f"{axis}={n}" for axis, n in asdict(self).items() if n)
            needed = f"a multiple of {self.min_devices}" if self.is_open else self.min_devices
            raise UserError(
                f"compute.mesh ({asked}) takes {needed} devices, and {there}. One that fits: "
                f"{self.nearest(num_devices).flags}"
            )
        if self.fsdp is None:
            return Mesh(self.data or 1, rest, self.model or 1)
        return Mesh(self.data or rest, self.fsdp, self.model or 1)

    def nearest(self, num_devices: int) -> Mesh:
        """Return the mesh of that many devices whose split of the weights is most like this."""
        model = math.gcd(self.model or 1, num_devices)
        rest = num_devices // model
        fsdp = math.gcd(self.fsdp or (1 if self.data else rest), rest)
        return Mesh(rest // fsdp, fsdp, model)
