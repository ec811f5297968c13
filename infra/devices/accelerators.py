"""What the makers say of their accelerators: memory, peak speed, and the chips in a slice."""

import difflib
import re
from dataclasses import dataclass, replace

from infra.errors import UserError

GIB = 2**30


@dataclass(frozen=True)
class Accelerator:
    name: str
    memory_bytes: int
    """Of one chip."""
    peak_flops: float
    """Of one chip, in dense 16-bit arithmetic."""
    num_chips: int | None = None
    """In a TPU slice. A GPU's name does not say how many there are."""
    has_bfloat16: bool = True
    """Older GPUs compute in fp16 instead."""

    @property
    def is_tpu(self) -> bool:
        return self.num_chips is not None


_OLDER = ("t4", "v100-16gb", "v100-32gb")
_GPUS = {
    name: Accelerator(name, int(gib * GIB), teraflops * 1e12, has_bfloat16=name not in _OLDER)
    for name, gib, teraflops in [
        ("t4", 15, 65),
        ("v100-16gb", 16, 125),
        ("v100-32gb", 32, 125),
        ("l4", 22.5, 121),
        ("a10g", 22.5, 70),
        ("rtx-3090", 24, 71),
        ("rtx-4090", 24, 165),
        ("a100-40gb", 40, 312),
        ("l40s", 45, 362),
        ("a100-80gb", 80, 312),
        ("h100", 79, 989),
        ("h200", 140, 989),
        ("b200", 179, 2250),
    ]
}


@dataclass(frozen=True)
class _Generation:
    gib: int
    teraflops: float
    units_per_chip: int
    """The number in a slice's name counts cores in some generations, and chips in others."""
    slices: tuple[int, ...]
    """The usual numbers, for suggestions."""


_TPUS = {
    "v4": _Generation(32, 275, 2, tuple(2**n for n in range(3, 13))),
    "v5litepod": _Generation(16, 197, 1, (1, 4, 8, 16, 32, 64, 128, 256)),
    "v5p": _Generation(95, 459, 2, tuple(2**n for n in range(3, 13))),
    "v6e": _Generation(32, 918, 1, (1, 4, 8, 16, 32, 64, 128, 256)),
}
# Dollars for a chip for an hour on demand. These are round assumptions, and nobody's quote.
_PRICES = {"v4": 3.2, "v5litepod": 1.2, "v5p": 4.2, "v6e": 2.7}
_PRICES |= {"t4": 0.5, "l4": 0.8, "a10g": 1.0, "l40s": 1.5, "v100-16gb": 1.0, "v100-32gb": 1.0}
_PRICES |= {"rtx-3090": 0.4, "rtx-4090": 0.7, "a100-40gb": 2.0, "a100-80gb": 2.5}
_PRICES |= {"h100": 4.0, "h200": 5.0, "b200": 7.0}
_ALIASES = {"v5e": "v5litepod", "a100": "a100-40gb", "v100": "v100-16gb"}


def find(name: str) -> Accelerator | None:
    """Find a GPU such as `a100-80gb`, or a TPU slice such as `v5e-16`, under the API's name."""
    name = name.strip().lower()
    if gpu := _GPUS.get(_ALIASES.get(name, name)):
        return gpu
    match = re.fullmatch(r"(\w+)-([1-9]\d*)", name)
    family = _ALIASES.get(match[1], match[1]) if match else ""
    if not match or family not in _TPUS or int(match[2]) % _TPUS[family].units_per_chip:
        return None
    tpu = _TPUS[family]
    units = int(match[2])
    num_chips = units // tpu.units_per_chip
    return Accelerator(f"{family}-{units}", tpu.gib * GIB, tpu.teraflops * 1e12, num_chips)


def named(name: str) -> Accelerator:
    """Find an accelerator, or raise an error that lists the known ones."""
    if found := find(name):
        return found
    near = difflib.get_close_matches(name.lower(), _GPUS, 1)
    hint = f" Did you mean {near[0]}?" if near else ""
    raise UserError(
        f"There is no accelerator {name!r}.{hint} The GPUs "
        f"are {', '.join(_GPUS)}. A TPU slice is written v4-32, v5e-16, v5p-8 or v6e-8."
    )


def assumed_price(device: Accelerator) -> float | None:
    """Return a chip's dollars an hour, or None for a CPU or a GPU that was found and not named."""
    return _PRICES.get(device.name.partition("-")[0] if device.is_tpu else device.name)


def recognise_gpu(product: str, memory_bytes: int) -> Accelerator:
    """Describe a GPU by the name that its driver gives. An unknown one's peak speed is 0."""
    words = set(re.split(r"[ -]", product.lower()))
    for name, gpu in _GPUS.items():
        if {word for word in name.split("-") if not word.endswith("gb")} <= words:
            return replace(gpu, name=product, memory_bytes=memory_bytes)
    return Accelerator(product, memory_bytes, 0.0)


def cpu(memory_bytes: int, num_devices: int) -> Accelerator:
    """Describe one of the devices that share half of a machine's memory."""
    return Accelerator("cpu", memory_bytes // (2 * num_devices), 0.0)


def describe_devices(name: str, count: int) -> str:
    """Name some devices of one kind, to follow the word "on"."""
    if name == "cpu":
        return "the CPU" if count == 1 else f"{count:,} CPU processes"
    return f"one {name}" if count == 1 else f"{count:,} of the {name}"


def gpus() -> list[Accelerator]:
    """List the known GPUs, from the least memory to the most."""
    return list(_GPUS.values())


def slices_like(tpu: Accelerator) -> list[Accelerator]:
    """List the slices of the same generation, from the smallest."""
    family = tpu.name.partition("-")[0]
    return [named(f"{family}-{units}") for units in _TPUS[family].slices]
