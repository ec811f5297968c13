"""How long a run is, how far along it is, and its learning rate there."""

import math

from tasks.training.config import TrainConfig

DEFAULT_STEPS = 10_000
_MAX_WARMUP_SHARE = 0.2
_LATE_SHARE = 0.4


class Schedule:
    def __init__(self, config: TrainConfig, num_samples: int) -> None:
        self._config = config
        limits = [config.steps] if config.steps else []
        if config.epochs:
            limits.append(math.ceil(config.epochs * num_samples / config.batch_size))
        self._steps = min(limits, default=math.inf if config.hours else DEFAULT_STEPS)
        self._seconds = 3600 * config.hours if config.hours else math.inf

    def progress(self, step: int, seconds: float) -> float:
        """Return the share of the run that is done, from 0 to 1."""
        return min(1.0, max(step / self._steps, seconds / self._seconds))

    def total_steps(self, step: int, seconds: float) -> int | None:
        """Return the run's number of steps, which is an estimate if its length is in hours."""
        in_time = step * max(1.0, self._seconds / seconds) if step and seconds else math.inf
        total = min(self._steps, in_time)
        return None if total == math.inf else round(total)

    def lr(self, step: int, seconds: float) -> float:
        config = self._config
        progress = self.progress(step, seconds)
        warmup = max(
            (step + 1) / max(1, config.warmup_steps),
            self.progress(step + 1, seconds) / _MAX_WARMUP_SHARE,
        )
        height = {
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "linear": 1 - progress,
            "late": min(1.0, (1 - progress) / _LATE_SHARE),
            "constant": 1.0,
        }[config.decay]
        floor = config.final_lr_fraction
        return config.lr * min(1.0, warmup) * (floor + (1 - floor) * height)
