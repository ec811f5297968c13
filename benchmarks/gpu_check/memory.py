"""The peak memory of each family at full size, beside what `tessera plan` says for 24 GiB.

Each model's figures are printed once they are known. The weights are zeros, so none is downloaded.
"""

import gc
import importlib.util
import json
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from benchmarks.gpu_check.workload import activities, with_unpublished_parts
from benchmarks.peak_memory import PeakMemory
from benchmarks.shapes import BILLION, REHEARSING
from infra.devices.accelerators import GIB
from infra.devices.backends import Backend
from infra.devices.compute import ComputeConfig
from models.generators import family_named
from models.io.loading import trainable_generator
from models.spec import ModelSpec
from tasks.training.config import TrainConfig
from tasks.training.sizing.cost import USABLE, Cost
from tasks.training.sizing.precision import can_use_fp16

_PLANNED_FOR = 24 * GIB
_TRAIN = TrainConfig(batch_size=2, activation_checkpointing="auto")
_MOST_DRAWN = 8
_MOST_ENCODED = 32
_LORA = ("transformers", "peft")
_PIPELINE = (*_LORA, "diffusers")


def _published(family: str, name: str = "") -> Callable[[], ModelSpec]:
    def describe() -> ModelSpec:
        kind: Any = family_named(family)
        base = {"name": family, "library": kind.library, "architecture": kind.architecture}
        untuned = kind.describe(base | kind.known_base(name or kind.base_to_train_on))
        return with_unpublished_parts(replace(untuned, lora={"rank": 16, "alpha": 16}))

    return describe


MODELS: dict[str, tuple[Callable[[], ModelSpec], tuple[str, ...]]] = {
    "transformer": (lambda: BILLION.ours().spec, ()),
    "klein": (_published("klein"), _PIPELINE),
    "janus-7b": (_published("janus", "deepseek-community/Janus-Pro-7B"), _LORA),
    "sdxl": (_published("sdxl"), _PIPELINE),
    "z_image": (_published("z_image"), _PIPELINE),
    "qwen_image": (_published("qwen_image"), (*_PIPELINE, "bitsandbytes")),
}
"""What describes each, and the libraries that it needs."""


def measure(spec: ModelSpec, backend: Backend, peak_of: Callable[[], int]) -> dict[str, Any]:
    """Run a model as it is planned. `peak_of` returns the peak in bytes since its last call."""
    device = backend.accelerator
    device = replace(device, memory_bytes=min(device.memory_bytes, _PLANNED_FOR))
    cost = Cost(trainable_generator(spec), spec.max_text_tokens)
    if backend.dtype == torch.float16 and not can_use_fp16(cost.model, "auto"):
        backend.dtype = torch.float32
    devices = ComputeConfig(), backend.mesh, backend.dtype != torch.float32, device.memory_bytes
    config = cost.least_lossy(_TRAIN, *devices)
    layout = cost.layout(config, *devices)
    if not layout.fits(device.memory_bytes):
        return {"skipped": "it would not fit"}
    sizes, planned = cost.batches(layout, device, _MOST_DRAWN, _MOST_ENCODED)
    peak_of()
    work = activities(spec, config, spec.max_text_tokens, sizes, backend)
    measured = {name: peak_of() for name in work}
    # A plan leaves this much for what it does not count, such as cuDNN's workspace.
    slack = (1 - USABLE) * device.memory_bytes
    return {
        "passed": all(measured[name] <= planned[name] + slack for name in planned),
        "frozen_weights": config.frozen_weights,
        "batch_sizes": sizes,
        "planned_gib": {name: round(each / GIB, 4) for name, each in planned.items()},
        "measured_gib": {name: round(each / GIB, 4) for name, each in measured.items()},
    }


def _take_peak_of_gpu() -> int:
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak


def _results() -> Iterator[tuple[str, dict[str, Any]]]:
    if REHEARSING:
        describe, _ = MODELS["transformer"]
        with PeakMemory() as memory:
            yield "transformer", measure(describe(), Backend.on("cpu"), memory.take_peak)
        return
    for name, (describe, needs) in MODELS.items():
        if absent := [each for each in needs if not importlib.util.find_spec(each)]:
            yield name, {"skipped": f"it needs {', '.join(absent)}"}
            continue
        gc.collect()
        torch.cuda.empty_cache()
        try:
            yield name, measure(describe(), Backend.on("cuda"), _take_peak_of_gpu)
        except Exception as error:  # The next model may still run.
            traceback.print_exc()
            yield name, {"passed": False, "error": str(error)}


def main() -> int:
    passed = True
    for name, result in _results():
        print(json.dumps({name: result}), flush=True)
        passed &= result.get("passed", True)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
