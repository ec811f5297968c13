"""Spreading units of work: over the Ray cluster if there is one, and else over this machine.

Every function here yields `worker(item)` for each item, in order. Each process calls `make_worker`
once, so that is the place to load a model. `items` is read only a little ahead. A call whose
process dies is made again, so a worker must be safe to repeat. Run the iterator to its end or
close it: that ends the processes.
"""

import itertools
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from infra.devices.compute import num_local_cores, num_local_gpus
from infra.devices.local_gpus import has_apple_gpu
from infra.runtime import Item, MakeWorker, Result

Mapper = Callable[[MakeWorker[Any, Any], Iterable[Any]], Iterator[Any]]

_SECONDS_WORTH_PROCESSES = 2
_SECONDS_WORTH_RAY = 15


def has_cluster() -> bool:
    """Tell whether `RAY_ADDRESS` names a cluster, or the calling program has connected to Ray."""
    ray = sys.modules.get("ray")
    return bool(os.environ.get("RAY_ADDRESS") or (ray and ray.is_initialized()))


def map_shards(
    make_worker: MakeWorker[Item, Result],
    items: Iterable[Item],
    *,
    use_gpu: bool = False,
    max_workers: int | None = None,
) -> Iterator[Result]:
    """Spread the work over one worker for each core, or with `use_gpu` for each GPU if any."""
    from infra.runtime.ray_runtime import map_on_ray

    spread = map_on_ray if has_cluster() else map_on_this_machine
    return spread(make_worker, items, use_gpu=use_gpu, max_workers=max_workers)


def map_on_this_machine(
    make_worker: MakeWorker[Item, Result],
    items: Iterable[Item],
    *,
    use_gpu: bool = False,
    max_workers: int | None = None,
) -> Iterator[Result]:
    """Spread the work over processes of this machine, even if there is a cluster."""
    from infra.runtime.pool import map_on_processes  # It needs cloudpickle, which TPU hosts lack.

    one_thread = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}
    environments = [one_thread] * num_local_cores()
    num_gpus = num_local_gpus() if use_gpu else 0
    if num_gpus:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",")[:num_gpus] if visible else range(num_gpus)
        environments = [one_thread | {"CUDA_VISIBLE_DEVICES": str(each)} for each in gpus]
    elif use_gpu and has_apple_gpu():
        environments = [one_thread]
    return map_on_processes(make_worker, items, environments[:max_workers])


def map_here(make_worker: MakeWorker[Item, Result], items: Iterable[Item]) -> Iterator[Result]:
    """Do the work in this process."""
    return map(make_worker(), items)


def map_if_several(
    make_worker: MakeWorker[Item, Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Spread the work, unless it is one item, which could use only one core elsewhere too."""
    items = iter(items)
    first = list(itertools.islice(items, 2))
    if len(first) == 1 and not has_cluster():
        return map_here(make_worker, first)
    return map_shards(make_worker, itertools.chain(first, items))


def map_once_it_pays(
    make_worker: MakeWorker[Item, Result],
    items: Iterable[Item],
    *,
    stay_local: bool = False,
) -> Iterator[Result]:
    """Start the work in this process, and spread it once it has proved long enough to repay that.

    `stay_local` is for work on files that a cluster's machines do not have.
    """
    is_local = stay_local or not has_cluster()
    items = iter(items)
    worker = make_worker()
    seconds = 0.0
    for item in items:
        started = time.monotonic()
        result = worker(item)
        seconds += time.monotonic() - started
        yield result
        if seconds > (_SECONDS_WORTH_PROCESSES if is_local else _SECONDS_WORTH_RAY):
            spread = map_on_this_machine if is_local else map_shards
            yield from spread(make_worker, items)
