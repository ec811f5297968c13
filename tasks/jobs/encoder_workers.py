"""Running pretrained encoders in as many worker processes as this machine has room for."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import psutil

from infra.devices.accelerators import describe_devices
from infra.devices.compute import num_local_cores, num_local_gpus
from infra.devices.local_gpus import gpu_names, has_apple_gpu
from infra.runtime.mapping import Mapper, map_shards
from infra.runtime.spinning import share_the_cores

_CORES_PER_WORKER = 4  # A small dataset is one shard, which should not be left to one core.
_WORKER_BYTES = 4 * 2**30  # Beside the weights: torch, a shard, and its compressed copy.


def encoder_workers(
    configs: Sequence[Any], precision: str = "float32", max_workers: int | None = None
) -> Mapper:
    """Return what spreads work over workers that each hold models of these `transformers` configs.

    A cluster decides for itself how many workers it has room for.
    """

    def spread(make_worker: Callable[[], Any], items: Iterable[Any]) -> Iterator[Any]:
        num_workers = max_workers
        if not os.environ.get("RAY_ADDRESS"):
            num_workers, num_threads = _plan_workers(configs, precision, max_workers)
            make_worker = functools.partial(_with_threads, make_worker, num_threads)
        return map_shards(make_worker, items, use_gpu=True, max_workers=num_workers)

    return spread


def _plan_workers(configs: Sequence[Any], precision: str, chosen: int | None) -> tuple[int, int]:
    """Return the number of workers and each one's threads. `chosen` is the user's number."""
    import torch

    # Torch counts physical cores, or what OMP_NUM_THREADS allows.
    num_cores = min(torch.get_num_threads(), num_local_cores())
    weight_bytes = getattr(torch, precision).itemsize * sum(map(_num_parameters, configs))
    # This goes by all memory and not by what is free, so that each run computes in the same way.
    fitting = int(0.8 * psutil.virtual_memory().total) // (weight_bytes + _WORKER_BYTES)
    wanted = torch.cuda.device_count() or num_cores // _CORES_PER_WORKER
    num_workers = min(chosen or max(1, min(wanted, fitting)), os.cpu_count() or 1)
    return num_workers, max(1, num_cores // num_workers)


def _with_threads(make_worker: Callable[[], Any], num_threads: int) -> Any:
    import torch

    torch.set_num_threads(num_threads)
    share_the_cores()
    return make_worker()


def describe_workers() -> str:
    """Name the devices on which workers that ask for a GPU will compute."""
    if cluster := os.environ.get("RAY_ADDRESS"):
        return f"the Ray cluster at {cluster}, with its GPUs if it has any"
    if not (num_gpus := num_local_gpus()):
        return "one Apple GPU" if has_apple_gpu() else "the CPU"
    return describe_devices(next(iter(gpu_names()), "GPU"), num_gpus)


def _num_parameters(config: Any) -> int:
    """Estimate a model's parameters from the sizes of its layers."""
    if hasattr(config, "text_config"):
        return _num_parameters(config.text_config) + _num_parameters(config.vision_config)
    inner = getattr(config, "d_ff", None) or getattr(config, "hidden_dim", None)
    inner = inner or config.intermediate_size
    layers = config.num_hidden_layers * (4 * config.hidden_size + 3 * inner)
    return config.hidden_size * (layers + getattr(config, "vocab_size", 0))
