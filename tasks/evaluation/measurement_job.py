"""Measure one model on some held-out images, and draw some prompts.

It reads pixels and not tokens, so the model may have any VAE, and no other image is encoded.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from infra import storage
from infra.storage.manifest import Manifest
from models.batching import map_by_shape
from models.examples import Example, Level
from models.family import NATS
from models.interfaces import Autoencoder
from models.io.loading import ModelFiles, create_generator
from tasks.artifacts.arrays import images_to_npy, to_npy
from tasks.artifacts.bundles import locator
from tasks.data.shards import ShardSet
from tasks.evaluation.config import MeasurementSpec
from tasks.evaluation.drawing import draw_one_for_each
from tasks.evaluation.metrics.paired import Losses
from tasks.evaluation.metrics.reconstruction import ReconstructionMetrics
from tasks.evaluation.metrics.task_metrics import MEASURES, HeldOut, pixels_of
from tasks.inference.on_mesh import bundle_on
from tasks.inference.preprocessing import Reader
from tasks.jobs.host.work import Work
from tasks.training.data.datasets import ImageDataset
from tasks.training.data.text_states import tokenizer_of
from tasks.training.objective import sample_losses
from tasks.training.sizing.cost import Cost
from tasks.training.state import load
from tasks.training.step import Inputs

_NO_PIXELS = np.empty(0, np.uint8)


@torch.no_grad()
def make(work: Work, spec: MeasurementSpec) -> Manifest:
    backend = work.backend
    config = spec.evaluate
    stored = Manifest.load(work.job.sources["model"])
    parts = ModelFiles(locator(stored.files))
    tokenizer = tokenizer_of(stored, work.job.sources)
    texts = tokenizer.encode(spec.captions)
    longest = max(map(len, texts))
    model = create_generator(parts.spec)
    train = work.fit(spec.train, Cost(model, longest))
    load(model, parts.weights(), backend)
    vae = parts.load_autoencoder(backend.device)
    encoded, metrics = _encode(work, spec, vae)
    grids = [(each.latents.shape[0], each.latents.shape[1]) for each in encoded]

    def image_losses(shift: int = 0, level: Level | None = None) -> np.ndarray:
        def inputs(rows: np.ndarray) -> Inputs:
            examples = [
                Example("text_to_image", texts[row - shift], encoded[row].latents, level=level)
                for row in rows
            ]
            return model.inputs(examples, longest if backend.fixed_shapes else None)

        return sample_losses(model, inputs, grids, train, backend)["image_loss"]

    losses = Losses(image_losses(), image_losses(shift=1))
    at_levels = [image_losses(level=Level(number, spec.levels)) for number in range(spec.levels)]
    metrics |= losses.metrics()
    if model.spec.family.loss_id == NATS:
        metrics["caption_gain_per_image"] = metrics["caption_gain"] * model.spec.num_cells
    files = work.store("losses.npy", to_npy(np.mean(at_levels, 0) if at_levels else losses.own))
    files |= work.store("gains.npy", to_npy(losses.gains))
    bundle = bundle_on(backend, model, parts, spec.sampling, tokenizer)
    if count := config.task_samples:
        pixels = [bundle.reader.pixels(each.original) for each in encoded[:count]]
        held_out = HeldOut(pixels, [[each] for each in spec.captions[:count]])
        for task in MEASURES.keys() & set(bundle.tasks):
            metrics |= MEASURES[task](bundle, held_out)[0]
    images = {}
    if config.prompts:
        drawn = bundle.generate(
            config.prompts, config.samples_per_prompt, seed=spec.seed, batch_size=config.batch_size
        )
        images["drawn"] = pixels_of(drawn)
    if count := spec.num_scored:  # These have the form that the job of scores reads.
        images["samples"] = draw_one_for_each(
            work, model, vae, texts[:count], grids[:count], spec.sampling, config.batch_size
        )
        images["originals"] = [each.original for each in encoded[:count]]
        images["reconstructions"] = [each.reconstruction for each in encoded[:count]]
        files |= work.store("captions.json", storage.to_json(spec.captions[:count]))
    for name, each in images.items():
        files |= work.store(f"{name}.npy", images_to_npy(each))
    return work.job.manifest(files=files, details={"metrics": metrics})


class _Encoded(NamedTuple):
    """A held-out image. Pixels are kept only for the first ones, which further measures need."""

    latents: np.ndarray
    original: np.ndarray = _NO_PIXELS
    reconstruction: np.ndarray = _NO_PIXELS


def _encode(
    work: Work, spec: MeasurementSpec, vae: Autoencoder
) -> tuple[list[_Encoded], dict[str, float]]:
    """Encode the images at the model's size, and measure how well they come back."""
    backend = work.backend
    dataset = ImageDataset(ShardSet.open(work.job.sources["shards"]), spec.split)
    reader = Reader.of(vae.spec)
    samples = np.array(spec.samples)
    num_kept = max(spec.num_scored, spec.evaluate.task_samples)
    metrics = ReconstructionMetrics(vae.spec.latents.num_codes)

    def encode(rows: list[int]) -> Iterator[_Encoded]:
        work.journal.progress(rows[0], len(samples))
        originals = dataset[samples[rows]]
        inputs = torch.from_numpy(np.stack([reader.pixels(each) for each in originals]))
        on_device = vae.encode(inputs.to(backend.device))
        copies = backend.fetch(vae.decode(on_device))
        latents = backend.fetch(on_device)
        metrics.add(inputs, copies, latents)
        for row, own, *pixels in zip(rows, latents.numpy(), originals, copies.numpy(), strict=True):
            yield _Encoded(own, *pixels) if row < num_kept else _Encoded(own)

    encoded = map_by_shape(encode, dataset.buckets_of(samples), spec.evaluate.batch_size)
    return encoded, metrics.result()
