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
        """From 0 at the start to 1 at the end."""
        return min(1.0, max(step / self._steps, seconds / self._seconds))

    def total_steps(self, step: int, seconds: float) -> int | None:
        """Exact for a length in steps or epochs, and an estimate for one in hours."""
        in_time = step * max(1.0, self._seconds / seconds) if step and seconds else math.inf
        total = min(self._steps, in_time)
        return None if total == math.inf else round(total)

    def lr(self, step: int, seconds: float) -> float:
        config = self._config
        progress = self.progress(step, seconds)
        warmth = max(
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
        return config.lr * min(1.0, warmth) * (floor + (1 - floor) * height)
