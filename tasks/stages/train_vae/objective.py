"""The VAE's objective: give the images back."""

import functools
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
from tasks.training.config import TrainConfig
from tasks.training.data.batch_order import BatchOrder
from tasks.training.data.datasets import ImageDataset
from tasks.training.objective import held_out_batches, means, sample_losses, within_memory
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
        self._seed = seed
        self._autoencoder = model.tokenizer if isinstance(model, PerceptualTokenizer) else model
        self._order = BatchOrder(self._train, self._config.batch_size, seed)
        self.num_samples = self._order.num_samples
        cost = model.estimate()
        self._num_codes = AutoencoderSpec(settings.model, shards.policy.as_json()).latents.num_codes
        self.tokens_per_sample = cost.tokens
        self.flops_per_sample = cost.flops

    def batch(self, step: int, rows: range, progress: float) -> Inputs:
        samples = self._order.samples(step, rows)
        temperature = self._model.temperature_at(step, progress)
        noise = self._autoencoder.noise_inputs([(self._seed, step, row) for row in rows])
        return *self._inputs(self._train[samples], temperature, progress), *noise

    def weight(self, step: int) -> float:
        return self._order.weight(step)

    def _inputs(self, pixels: np.ndarray, temperature: float, progress: float) -> Inputs:
        weights = [self._loss.adversarial_weight_at(progress)] if self._loss else []
        return torch.from_numpy(pixels), *map(torch.tensor, [temperature, *weights])

    def held_out(self, model: Tokenizer, count: int) -> dict[str, float]:
        samples = self._held_out.spread(count)

        def inputs(rows: np.ndarray) -> Inputs:
            return self._inputs(self._held_out[samples[rows]], self._model.temperature, 1.0)

        buckets = self._held_out.buckets_of(samples)
        return means(sample_losses(model, inputs, buckets, self._config, self._backend))

    def preview(self, model: Tokenizer) -> Image.Image:
        draw = functools.partial(self._sheet, model)
        return within_memory(draw, model, self._config, self._backend)

    def _sheet(self, model: Tokenizer, config: TrainConfig) -> Image.Image:
        images: list[np.ndarray] = []
        copies: list[np.ndarray] = []
        for originals, reconstructed, _ in self._round_trips(model, _PREVIEW_IMAGES, config):
            images.extend(originals.numpy())
            copies.extend(reconstructed.numpy())
        return contact_sheet([("Held-out images", images), ("Reconstructed", copies)])

    def assess(self, model: Tokenizer, count: int) -> dict[str, float]:
        measure = functools.partial(self._metrics, model, count)
        metrics = within_memory(measure, model, self._config, self._backend)
        if self._autoencoder.spec.base:  # A second pass through a published model is costly.
            return {"loss": metrics.loss()} | metrics.result()
        return self.held_out(model, count) | metrics.result()

    def _metrics(self, model: Tokenizer, count: int, config: TrainConfig) -> ReconstructionMetrics:
        metrics = ReconstructionMetrics(self._num_codes)
        for batch in self._round_trips(model, count, config):
            metrics.add(*batch)
        return metrics

    @torch.no_grad()
    def _round_trips(
        self, model: Tokenizer, count: int, config: TrainConfig
    ) -> Iterator[list[Tensor]]:
        """Yield batches of held-out images, reconstructions and latents, on the host."""
        backend = self._backend
        samples = self._held_out.spread(count)
        buckets = self._held_out.buckets_of(samples)
        for rows, places in held_out_batches(buckets, config, backend):
            images = backend.put(torch.from_numpy(self._held_out[samples[rows]]))
            latents = model.encode(images)
            copies = model.decode(latents)
            backend.end_step()
            yield [backend.collect(each)[: len(places)] for each in (images, copies, latents)]
