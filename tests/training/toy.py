"""The real loop and the real models on made-up samples, with no dataset behind them."""

import functools
from dataclasses import replace

import torch
from PIL import Image

from infra.devices.backends import Backend
from infra.storage.manifest import Manifest
from models.io.loading import create_autoencoder, create_generator
from tasks.training.checkpoints import Checkpoints
from tasks.training.config import TrainConfig
from tasks.training.journal import Journal
from tasks.training.loop import Trainer
from tasks.training.objective import means, sample_losses
from tests.models.tiny import autoencoder, examples, spec


def dropout_rates(rate):
    """Set every kind of dropout that a transformer has."""
    return dict.fromkeys(["embed_dropout", "attention_dropout", "residual_dropout"], rate)


class ToyObjective:
    num_samples = 40
    tokens_per_sample = 12
    flops_per_sample = 1e6

    def __init__(self, config, backend, poisoned=(), described=None):
        """The steps in `poisoned` get a loss that is not finite."""
        self._config = config
        self._backend = backend
        self._poisoned = poisoned
        self._model = create_generator(described or spec())

    def batch(self, step, rows, progress):
        (batch,) = self._inputs(step % 5, rows, step)
        if step in self._poisoned:
            batch.text_weight[0] = torch.nan
        return (batch,)

    def weight(self, step):
        return 1.0

    def held_out(self, model, count):
        inputs = functools.partial(self._inputs, 99)
        return means(sample_losses(model, inputs, [None] * 11, self._config, self._backend))

    def preview(self, model):
        torch.rand(1)  # Training must not notice.
        return Image.new("RGB", (1, 1))

    def _inputs(self, seed, rows, step=None):
        lengths = [(seed + 3 * row) % 7 for row in range(16)]
        batch = examples(lengths, seed=seed, grid=self._model.spec.grid)
        if step is not None:
            batch = [replace(each, noise_key=(0, step, row)) for row, each in enumerate(batch)]
        length = 6 if self._backend.fixed_shapes else None
        return self._model.inputs([batch[row] for row in rows], length)


class ToyImages(ToyObjective):
    def batch(self, step, rows, progress):
        generator = torch.Generator().manual_seed(step % 5)
        pixels = torch.randint(256, (8, 8, 8, 3), generator=generator, dtype=torch.uint8)
        return pixels[list(rows)], torch.tensor(1.0)

    def held_out(self, model, count):
        inputs = functools.partial(self.batch, 0, progress=0)
        return means(sample_losses(model, inputs, [None] * 5, self._config, self._backend))


def train(
    folder,
    *,
    backend=None,
    dropout=0.0,
    poisoned=(),
    should_stop=lambda: False,
    vae=False,
    described=None,
    **changes,
):
    """Train a VAE, the generator that the spec `described` gives, or else a transformer."""
    options = {"steps": 10, "batch_size": 8, "lr": 1e-2, "log_every": 1} | changes
    config = TrainConfig(**options)
    backend = backend or Backend.on("cpu", config.precision)
    described = described or spec(**dropout_rates(dropout))
    model = create_generator(described)
    if vae:
        model = create_autoencoder(autoencoder((4, 4), stages=((2, 6),), levels=(5, 4, 3)))
    template = Manifest(str(folder), "dalle", "key")
    checkpoints = Checkpoints(
        str(folder), "transformer", template, config.keep_checkpoints, backend
    )
    objective = (ToyImages if vae else ToyObjective)(config, backend, poisoned, described)
    return Trainer(objective, config, 0, backend, checkpoints, Journal()).train(model, should_stop)


def losses(state):
    return [point.get("loss") for point in state.record.curves]


def after(count):
    """Ask to stop once that many steps are done."""
    answers = iter([False] * (count - 1))
    return lambda: next(answers, True)
