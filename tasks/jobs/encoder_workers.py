"""How many encoders this machine can run at once."""

import os
from collections.abc import Sequence
from typing import Any

import psutil

from infra.devices.accelerators import describe_devices
from infra.devices.compute import num_local_gpus
from infra.devices.local_gpus import gpu_names

_CORES_PER_WORKER = 4  # A small dataset is one shard, which should not be left to one core.
_WORKER_BYTES = 4 * 2**30  # Beside the weights: torch, a shard, and its compressed copy.


def plan_workers(
    configs: Sequence[Any], precision: str, most: int | None = None
) -> tuple[int | None, int | None]:
    """The workers to start for models of these `transformers` configs, and each one's threads."""
    if os.environ.get("RAY_ADDRESS"):
        return most, None
    import torch

    num_cores = torch.get_num_threads()  # Physical cores, or what OMP_NUM_THREADS allows.
    itemsize = getattr(torch, precision).itemsize
    weights = itemsize * sum(_parameters(each) for each in configs)
    # Of all memory and not of what is free, so that each run computes in the same way.
    fitting = int(0.8 * psutil.virtual_memory().total) // (weights + _WORKER_BYTES)
    wanted = torch.cuda.device_count() or num_cores // _CORES_PER_WORKER
    workers = min(most or max(1, min(wanted, fitting)), os.cpu_count() or 1)
    return workers, max(1, num_cores // workers)


def describe_workers() -> str:
    """Name the devices on which workers that ask for a GPU will compute."""
    if cluster := os.environ.get("RAY_ADDRESS"):
        return f"the Ray cluster at {cluster}, with its GPUs if it has any"
    if not (num_gpus := num_local_gpus()):
        return "the CPU"
    return describe_devices(next(iter(gpu_names()), "GPU"), num_gpus)


def _parameters(config: Any) -> int:
    """Roughly, from the sizes of the layers."""
    if hasattr(config, "text_config"):
        return _parameters(config.text_config) + _parameters(config.vision_config)
    inner = getattr(config, "d_ff", None) or getattr(config, "hidden_dim", None)
    inner = inner or config.intermediate_size
    layers = config.num_hidden_layers * (4 * config.hidden_size + 3 * inner)
    return config.hidden_size * (layers + getattr(config, "vocab_size", 0))
