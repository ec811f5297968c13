"""The VAE's objective: give the images back."""

from collections.abc import Iterator

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from infra.devices.backends import Backend
from infra.sheets import contact_sheet
from models.autoencoders.perceptual import PerceptualTokenizer
from models.interfaces import Autoencoder
from models.spec import AutoencoderSpec
from tasks.data.shards import ShardSet
from tasks.evaluation.metrics.reconstruction import ReconstructionMetrics
from tasks.stages.train_vae.config import VaeSettings
from tasks.training.data.datasets import ImageDataset
from tasks.training.data.shuffle import Shuffle
from tasks.training.objective import held_out_batches, means, sample_losses
from tasks.training.step import Inputs

Tokenizer = Autoencoder | PerceptualTokenizer

_PREVIEW_IMAGES = 10


class VaeObjective:
    def __init__(
        self,
        shards: ShardSet,
        model: Tokenizer,
        settings: VaeSettings,
        seed: int,
        backend: Backend,
    ) -> None:
        self._train = ImageDataset(shards, "train")
        self._held_out = ImageDataset(shards, "eval")
        self._model = settings.model
        self._config = settings.train
        self._backend = backend
        self._loss = settings.loss if isinstance(model, PerceptualTokenizer) else None
        self._order = Shuffle(self._train.shard_sizes, seed)
        self.num_samples = len(self._train)
        cost = model.estimate()
        self._num_codes = AutoencoderSpec(settings.model, shards.policy.as_json()).latents.num_codes
        self.tokens_per_sample = cost.tokens
        self.flops_per_sample = cost.flops

    def batch(self, step: int, rows: range, progress: float) -> Inputs:
        self._train.prefetch(self._order.upcoming_shards(step * self._config.batch_size))
        samples = self._order[[step * self._config.batch_size + row for row in rows]]
        temperature = self._model.temperature_at(step, progress)
        return self._inputs(self._train[samples], temperature, progress)

    def _inputs(self, pixels: np.ndarray, temperature: float, progress: float) -> Inputs:
        weights = [self._loss.adversarial_weight_at(progress)] if self._loss else []
        return torch.from_numpy(pixels), *map(torch.tensor, [temperature, *weights])

    def held_out(self, model: Tokenizer, count: int) -> dict[str, float]:
        samples = self._held_out.spread(count)

        def inputs(rows: np.ndarray) -> Inputs:
            return self._inputs(self._held_out[samples[rows]], self._model.temperature, 1.0)

        return means(sample_losses(model, inputs, len(samples), self._config, self._backend))

    def preview(self, model: Tokenizer) -> Image.Image:
        batches = self._round_trips(model, _PREVIEW_IMAGES)
        images, copies, _ = (torch.cat(each).numpy() for each in zip(*batches, strict=True))
        return contact_sheet([("Held-out images", [*images]), ("Reconstructed", [*copies])])

    def assess(self, model: Tokenizer, count: int) -> dict[str, float]:
        metrics = ReconstructionMetrics(self._num_codes)
        for batch in self._round_trips(model, count):
            metrics.add(*batch)
        return self.held_out(model, count) | metrics.result()

    @torch.no_grad()
    def _round_trips(self, model: Tokenizer, count: int) -> Iterator[list[Tensor]]:
        """Yield batches of held-out images, reconstructions and latents, on the host."""
        backend = self._backend
        samples = self._held_out.spread(count)
        for rows, num_new in held_out_batches(len(samples), self._config, backend):
            images = backend.put(torch.from_numpy(self._held_out[samples[rows]]))
            latents = model.encode(images)
            copies = model.decode(latents)
            backend.end_step()
            yield [backend.collect(each)[:num_new] for each in (images, copies, latents)]
