"""The processes of one job, and how they talk apart from their devices: over gloo, as JSON."""

import json
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from infra.devices.compute import ComputeConfig
from infra.errors import UserError

# NCCL's and gloo's words for what is wrong with the setup or the call, and would be so again.
_NOT_A_LOSS = (
    "ncclInvalidArgument",
    "ncclInvalidUsage",
    "out of memory",
    "no socket interface found",
    "Unable to find address for",
    "op.preamble.length",
)


def launched_hosts() -> int:
    """Count the processes that the launcher started, by the variables that torchrun sets."""
    return int(os.environ.get("WORLD_SIZE", 1))


def patience(compute: ComputeConfig) -> timedelta:
    """Return a collective's timeout. It outlasts a stall, so that the job's diagnosis is first."""
    return timedelta(minutes=compute.stall_minutes + 5)


class PeerError(RuntimeError):
    """Another host failed, and says why itself."""


def is_loss_of_peer(error: BaseException) -> bool:
    """Whether another host went away. Gloo raises plain RuntimeErrors, which name its sources."""
    if isinstance(error, PeerError):
        return True
    text = str(error)
    by_gloo = isinstance(error, RuntimeError) and "gloo/transport" in text
    is_collective = by_gloo or isinstance(error, dist.DistError)
    return is_collective and not any(words in text for words in _NOT_A_LOSS)


class Hosts:
    """A job of one process. In a `Group`, every host must call each method, in the same order."""

    index = 0
    count = 1

    def all_reduce_max(self, values: Sequence[float]) -> list[float]:
        """Return the largest of each value over the hosts, so that all take the same decision."""
        return list(values)

    def gather(self, value: Any) -> list[Any]:
        """Return every host's JSON value. Another thread may be in `all_reduce_max` meanwhile."""
        return [value]

    def each(self, work: Callable[[], Any]) -> list[Any]:
        """Return every host's JSON result. If `work` raises on one host, this raises on all."""
        try:
            result = work()
        except Exception as error:
            self.gather({"error": str(error)})
            raise
        answers = self.gather({"result": result})
        for host, answer in enumerate(answers):
            if "error" in answer:
                raise PeerError(f"Host {host} failed: {answer['error']}")
        return [answer["result"] for answer in answers]

    def first(self, work: Callable[[], Any]) -> Any:
        """Do `work` on host 0 alone, and return its JSON result on every host."""
        return self.each(work if self.index == 0 else lambda: None)[0]


class Group(Hosts):
    """Several processes. Steps and checkpoints run on two threads, so each has a gloo group."""

    def __init__(self, backend: str, timeout: timedelta, init_method: str = "env://") -> None:
        if not dist.is_initialized():
            needed = ("RANK", "MASTER_ADDR", "MASTER_PORT") if init_method == "env://" else ()
            if missing := [name for name in needed if name not in os.environ]:
                raise UserError(
                    f"WORLD_SIZE is set, but not {' or '.join(missing)}. Start the hosts with "
                    "torchrun, or set them all."
                )
            dist.init_process_group(backend, init_method, timeout)
        self.index = dist.get_rank()
        self.count = dist.get_world_size()
        self._steps = dist.new_group(backend="gloo", timeout=timeout)
        self._files = dist.new_group(backend="gloo", timeout=timeout)

    def all_reduce_max(self, values: Sequence[float]) -> list[float]:
        return _all_reduce_max(values, self._steps)

    def gather(self, value: Any) -> list[Any]:
        text = json.dumps(value).encode()
        (length,) = _all_reduce_max([len(text)], self._files)
        mine = torch.frombuffer(bytearray(text.ljust(int(length))), dtype=torch.uint8)
        everyone = [torch.empty_like(mine) for _ in range(self.count)]
        dist.all_gather(everyone, mine, self._files)
        return [json.loads(each.numpy().tobytes()) for each in everyone]


def _all_reduce_max(values: Sequence[float], group: Any) -> list[float]:
    tensor = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
    return tensor.tolist()
