"""Going on with half the batch when a device runs out of memory, and remembering its size."""

import contextlib
import functools
import gc
import logging
import math
import re
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from infra import storage
from infra.devices.backends import Backend
from infra.errors import InterruptedRunError, UserError
from infra.storage.manifest import digest
from models.interfaces import Trainable, count_parameters

_log = logging.getLogger(__name__)

Result = TypeVar("Result")

FOLDER = "batch-limits"
"""In the storage root."""
# `torch.compile` wraps CUDA's error in one of its own, and MPS raises a plain RuntimeError.
_OUT_OF_MEMORY = re.compile("(CUDA|MPS backend) out of memory")
_REMEDIES = (
    "Close other programs that use the device. Otherwise set train.activation_checkpointing=true, "
    "or train.frozen_weights=nf4 for a pipeline, lower data.image_size, or share the model among "
    "more devices with compute.mesh.fsdp. `tessera plan` shows what each of those saves."
)


class SmallerBatchError(InterruptedRunError):
    """One of several hosts ran out of memory. All must start again, to take the smaller batch."""


class BatchLimit:
    """The most samples that a device has room for, in one activity with one model.

    There is none until memory has run out. Every host must make one at the same point.
    """

    def __init__(
        self, activity: str, model: Trainable, backend: Backend, *settings: object
    ) -> None:
        """`activity` follows "while" in messages. `settings` are any that change what fits."""
        self._activity = activity
        self._backend = backend
        self._url = None
        stored = None
        if backend.limits_folder:
            device = backend.accelerator
            devices = device.name, device.memory_bytes, backend.mesh.shape, str(backend.dtype)
            sizes = count_parameters([model]), model.estimate().tokens
            key = digest([activity, devices, sizes, settings])
            self._url = storage.join(backend.limits_folder, key)
            stored = storage.read_if_there(self._url)
        # Another run may write the file while the hosts read it, so they agree on the least.
        (negated,) = backend.hosts.all_reduce_max([-float(stored or math.inf)])
        self._limit = -negated

    def within(self, wanted: int) -> int:
        """Return as many of `wanted` samples as are known to fit, or all if nothing is known."""
        return int(min(wanted, self._limit))

    def run(self, work: Callable[[int], Result], wanted: int) -> Result:
        """Call `work` with the number of samples to take at once, halving it until that fits.

        A call that runs out of memory must leave nothing behind that the next one would notice.
        """
        while True:
            size = self.within(wanted)
            try:
                result = work(size)
                break
            except RuntimeError as error:
                if not _is_out_of_memory(error):
                    raise
            # Only outside the handler are the failed call's tensors free of its traceback.
            gc.collect()
            self._halve(size)
        if size < wanted:
            _say_once(self._explanation(size))
        return result

    def map(self, function: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
        """Apply a function of rows to a batch, in as few pieces as fit."""

        def in_pieces(size: int) -> Tensor:
            if size == len(batch):  # A batch that lies on a mesh of XLA must stay whole.
                return function(batch)
            return torch.cat([function(piece) for piece in batch.split(size)])

        return self.run(in_pieces, len(batch))

    def _halve(self, size: int) -> None:
        if size == 1:
            if self._url:  # Smaller batches were no cure, so the next run starts afresh.
                storage.remove(self._url)
            raise UserError(
                f"Memory ran out while {self._activity} {self._backend.describe()}, even with one "
                f"sample at a time. {_REMEDIES}"
            )
        half = math.ceil(size / 2)
        self._limit = half
        if self._url:
            storage.write_bytes(self._url, str(half).encode())
        # The others wait for this host inside a collective, from which nothing can call them back.
        if self._backend.hosts.count > 1:
            raise SmallerBatchError(self._explanation(half))

    def _explanation(self, size: int) -> str:
        text = f"Memory ran out while {self._activity}, so a device takes {size} at a time."
        return f"{text} Later runs do too, until {self._url} is removed." if self._url else text


@contextlib.contextmanager
def beyond_halving(activity: str) -> Iterator[None]:
    """Refuse to go on if memory runs out here, where no smaller batch would help."""
    try:
        yield
    except RuntimeError as error:
        if _is_out_of_memory(error):
            raise UserError(
                f"Memory ran out while {activity}. Close other programs that use the device, set "
                "train.optimizer=adafactor, or share the model among more devices with "
                "compute.mesh.fsdp."
            ) from error
        raise


def _is_out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


@functools.cache
def _say_once(message: str) -> None:
    _log.warning(message)
