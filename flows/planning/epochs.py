"""A schedule in passes over the data, for `tessera plan` and for a run that has counted them."""

import math
from collections.abc import Mapping

from tasks.training.config import TrainConfig
from tasks.training.schedule import DEFAULT_STEPS

_MODELS = {"vae": "VAE", "dalle": "generator"}
_TOO_MANY = 1000


def num_steps(config: TrainConfig, num_images: int | None) -> int | None:
    """Return the shorter of its lengths in steps and in epochs, as far as they are known."""
    if not (config.steps or config.epochs or config.hours):
        return DEFAULT_STEPS
    in_epochs = config.epochs and num_images and config.epochs * num_images / config.batch_size
    return min((math.ceil(each) for each in (config.steps, in_epochs) if each), default=None)


def epochs_warnings(epochs: Mapping[str, float | None], num_images: int | None) -> list[str]:
    """Warn of schedules that would memorise the data. `epochs` is by "vae" and "dalle"."""
    return [
        f"The {_MODELS[name]}'s schedule is {count:,.0f} epochs of {num_images:,} images, so it "
        f"will mostly memorise them. Add data, or shorten it with --set {name}.train.epochs=100."
        for name, count in epochs.items()
        if count and count >= _TOO_MANY
    ]
