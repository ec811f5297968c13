"""The most memory that tensors take at once, whether they are real or fake."""

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class PeakMemory(TorchDispatchMode):
    """Counts the bytes of the tensors that are made, for as long as each is alive."""

    def __init__(self) -> None:
        super().__init__()
        self._sizes: dict[int, int] = {}
        self._now = 0
        self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.count(result)
        return result

    def count(self, result: Any) -> None:
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor) and each.device.type != "meta":
                storage = each.untyped_storage()
                if id(storage) not in self._sizes:
                    self._sizes[id(storage)] = storage.nbytes()
                    self._now += storage.nbytes()
                    weakref.finalize(storage, self._free, id(storage))
        self.peak = max(self.peak, self._now)

    def take_peak(self) -> int:
        """Return the peak, and start another from what is alive now."""
        peak = self.peak
        self.peak = self._now
        return peak

    def _free(self, key: int) -> None:
        self._now -= self._sizes.pop(key)
