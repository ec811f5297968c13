"""The real loop and transformer on made-up tokens, with no dataset behind them."""

import functools

import torch
from models.sequences import build_sequences
from PIL import Image

from infra.devices.backends import Backend
from infra.storage.manifest import Manifest
from models.autoencoders.vae.model import Vae
from models.config import TransformerConfig, VaeConfig
from models.generators.transformer.model import Transformer
from tasks.training.checkpoints import Checkpoints
from tasks.training.config import TrainConfig
from tasks.training.journal import Journal
from tasks.training.loop import Trainer
from tasks.training.objective import means, sample_losses
from tests.models.tiny import VOCABULARY, examples


class ToyObjective:
    num_samples, tokens_per_sample, flops_per_sample = 40, 12, 1e6

    def __init__(self, config, backend, poisoned=()):
        self._config, self._backend, self._poisoned = config, backend, poisoned

    def batch(self, step, rows, progress):
        batch = self._sequences(step % 5, rows)
        if step in self._poisoned:
            batch.text_weight[0] = torch.nan
        return (batch,)

    def held_out(self, model, count):
        return means(
            sample_losses(
                model, lambda rows: (self._sequences(99, rows),), 11, self._config, self._backend
            )
        )

    def preview(self, model):
        torch.rand(1)  # Training must not notice.
        return Image.new("RGB", (1, 1))

    def _sequences(self, seed, rows):
        batch = examples([(seed + 3 * row) % 7 for row in range(16)], seed=seed)
        length = 6 if self._backend.fixed_shapes else None
        return build_sequences([batch[row] for row in rows], VOCABULARY, length)


class ToyImages(ToyObjective):
    def batch(self, step, rows, progress):
        generator = torch.Generator().manual_seed(step % 5)
        pixels = torch.randint(256, (8, 8, 8, 3), generator=generator, dtype=torch.uint8)
        return pixels[list(rows)], torch.tensor(1.0)

    def held_out(self, model, count):
        inputs = functools.partial(self.batch, 0, progress=0)
        return means(sample_losses(model, inputs, 5, self._config, self._backend))


def train(
    folder,
    *,
    backend=None,
    dropout=0.0,
    poisoned=(),
    should_stop=lambda: False,
    vae=False,
    **changes,
):
    options = {"steps": 10, "batch_size": 8, "lr": 1e-2, "log_every": 1} | changes
    config = TrainConfig(**options)
    backend = backend or Backend.on("cpu", config.precision)
    rates = dict.fromkeys(["embed_dropout", "attention_dropout", "residual_dropout"], dropout)
    with torch.device("meta"):
        model = Transformer(TransformerConfig(32, 2, 2, **rates), VOCABULARY)
        if vae:
            model = Vae(VaeConfig(((2, 6),), levels=(5, 4, 3)), channels=3)
    template = Manifest(str(folder), "dalle", "key")
    checkpoints = Checkpoints(
        str(folder), "transformer", template, config.keep_checkpoints, backend
    )
    objective = (ToyImages if vae else ToyObjective)(config, backend, poisoned)
    return Trainer(objective, config, 0, backend, checkpoints, Journal()).train(model, should_stop)


def losses(state):
    return [point.get("loss") for point in state.record.curves]


def after(count):
    """Asks to stop once that many steps are done."""
    answers = iter([False] * (count - 1))
    return lambda: next(answers, True)
