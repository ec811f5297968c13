"""Batches on the device, prepared ahead of the step that needs them."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

from infra.devices.backends import Backend
from tasks.training.config import TrainConfig
from tasks.training.objective import Objective
from tasks.training.schedule import Schedule
from tasks.training.state import Record
from tasks.training.step import Inputs, microbatches

_STEPS_AHEAD = 4


class Prefetcher:
    def __init__(
        self, objective: Objective, schedule: Schedule, config: TrainConfig, backend: Backend
    ) -> None:
        self._objective = objective
        self._schedule = schedule
        self._backend = backend
        self._rows = microbatches(config, backend)
        self._loaders = ThreadPoolExecutor(_STEPS_AHEAD, "feed")
        self._ahead: deque[Future[list[Inputs]]] = deque()

    def next(self, record: Record) -> list[Inputs]:
        """Return the microbatches of `record.step`. Steps must be asked for in order."""
        # Loading ahead would only take a CPU's cores, and Apple's GPU is not safe from two threads.
        if self._backend.device.type in ("cpu", "mps"):
            return self._load(record.step, record.seconds)
        for step in range(record.step + len(self._ahead), record.step + _STEPS_AHEAD + 1):
            self._ahead.append(self._loaders.submit(self._load, step, record.seconds))
        return self._ahead.popleft().result()

    def close(self) -> None:
        self._loaders.shutdown(cancel_futures=True)

    def _load(self, step: int, seconds: float) -> list[Inputs]:
        progress = self._schedule.progress(step, seconds)
        return [self._backend.put(self._objective.batch(step, r, progress)) for r in self._rows]
