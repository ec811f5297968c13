"""The processes of one job, and how they talk apart from their devices: over gloo, as JSON."""

import json
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from infra.compute import ComputeConfig
from infra.errors import UserError


def launched_hosts() -> int:
    """How many processes the launcher started, by the variables that torchrun sets."""
    return int(os.environ.get("WORLD_SIZE", 1))


def patience(compute: ComputeConfig) -> timedelta:
    """Longer than a stall, so that the job's own diagnosis comes before a collective's timeout."""
    return timedelta(minutes=compute.stall_minutes + 5)


class Hosts:
    """Each method must be called by every host, in the same order. This one is alone."""

    index = 0
    count = 1

    def largest(self, values: Sequence[float]) -> list[float]:
        return list(values)

    def gather(self, value: Any) -> list[Any]:
        """Every host's JSON value. One thread may be here while another is in `largest`."""
        return [value]


class Group(Hosts):
    def __init__(self, backend: str, timeout: timedelta, init_method: str = "env://") -> None:
        if not dist.is_initialized():
            needed = ("RANK", "MASTER_ADDR", "MASTER_PORT") if init_method == "env://" else ()
            if missing := [name for name in needed if name not in os.environ]:
                raise UserError(
                    f"WORLD_SIZE is set, but not {' or '.join(missing)}. Start the hosts with "
                    "torchrun, or set them all."
                )
            dist.init_process_group(backend, init_method, timeout)
        self.index, self.count = dist.get_rank(), dist.get_world_size()
        self._steps = dist.new_group(backend="gloo", timeout=timeout)
        self._files = dist.new_group(backend="gloo", timeout=timeout)

    def largest(self, values: Sequence[float]) -> list[float]:
        return _largest(values, self._steps)

    def gather(self, value: Any) -> list[Any]:
        text = json.dumps(value).encode()
        (length,) = _largest([len(text)], self._files)
        mine = torch.frombuffer(bytearray(text.ljust(int(length))), dtype=torch.uint8)
        everyone = [torch.empty_like(mine) for _ in range(self.count)]
        dist.all_gather(everyone, mine, self._files)
        return [json.loads(each.numpy().tobytes()) for each in everyone]


def _largest(values: Sequence[float], group: Any) -> list[float]:
    tensor = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
    return tensor.tolist()
