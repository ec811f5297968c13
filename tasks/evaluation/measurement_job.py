"""Measure one model on some held-out images, and draw some prompts.

It reads pixels and not tokens, so the model may have any VAE, and no other image is encoded.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch

from infra import storage
from infra.storage.manifest import Manifest
from models.examples import Example
from models.family import NATS
from models.interfaces import Autoencoder
from models.io.loading import ModelFiles, create_generator
from tasks.artifacts.arrays import to_npy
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


@torch.no_grad()
def make(work: Work, spec: MeasurementSpec) -> Manifest:
    backend = work.backend
    config = spec.evaluate
    stored = Manifest.load(work.job.sources["model"])
    parts = ModelFiles(locator(stored.files))
    tokenizer = tokenizer_of(stored)
    texts = tokenizer.encode(spec.captions)
    longest = max(map(len, texts))
    model = create_generator(parts.spec)
    train = work.fit(spec.train, Cost(model, longest))
    load(model, parts.weights(), backend)
    vae = parts.load_autoencoder(backend.device)
    encoded = _encode(work, spec, vae, Reader.of(parts.autoencoder_spec))

    def inputs(shift: int, rows: np.ndarray) -> Inputs:
        examples = [
            Example("text_to_image", texts[row - shift], encoded.latents[row]) for row in rows
        ]
        return model.inputs(examples, longest if backend.fixed_shapes else None)

    own, shuffled = (
        sample_losses(model, functools.partial(inputs, shift), len(texts), train, backend)
        for shift in (0, 1)
    )
    losses = Losses(own["image_loss"], shuffled["image_loss"])
    metrics = encoded.metrics | losses.metrics()
    if model.spec.family.loss_id == NATS:
        metrics["caption_gain_per_image"] = metrics["caption_gain"] * model.spec.num_cells
    arrays = {"losses": losses.own, "gains": losses.gains}
    bundle = bundle_on(backend, model, parts, spec.sampling, tokenizer)
    if count := config.task_samples:
        captions = [[each] for each in spec.captions[:count]]
        held_out = HeldOut(encoded.inputs[:count], captions)
        for task in MEASURES.keys() & set(bundle.tasks):
            metrics |= MEASURES[task](bundle, held_out)[0]
    if config.prompts:
        drawn = bundle.generate(
            config.prompts, config.samples_per_prompt, seed=spec.seed, batch_size=config.batch_size
        )
        arrays["drawn"] = pixels_of(drawn)
    files = {}
    if count := spec.num_scored:  # These have the form that the job of scores reads.
        arrays["samples"] = draw_one_for_each(
            work, model, vae, texts[:count], spec.sampling, config.batch_size
        )
        arrays["originals"] = encoded.originals[:count]
        arrays["reconstructions"] = encoded.reconstructions[:count]
        files = work.store("captions.json", storage.to_json(spec.captions[:count]))
    for name, array in arrays.items():
        files |= work.store(f"{name}.npy", to_npy(array))
    return work.job.manifest(files=files, details={"metrics": metrics})


class _Encoded(NamedTuple):
    """The held-out images. Pixels are kept only for the first, which further measures need."""

    latents: np.ndarray
    originals: np.ndarray  # As they are stored
    inputs: np.ndarray  # At the model's size
    reconstructions: np.ndarray
    metrics: dict[str, float]


def _encode(work: Work, spec: MeasurementSpec, vae: Autoencoder, reader: Reader) -> _Encoded:
    backend = work.backend
    dataset = ImageDataset(ShardSet.open(work.job.sources["shards"]), "eval")
    num_kept = max(1, spec.num_scored, spec.evaluate.task_samples)
    metrics = ReconstructionMetrics(vae.spec.latents.num_codes)
    latents = []
    kept = []
    for start in range(0, len(spec.samples), spec.evaluate.batch_size):
        work.journal.progress(start, len(spec.samples))
        originals = dataset[np.array(spec.samples[start : start + spec.evaluate.batch_size])]
        resized = [reader.pixels(each) for each in originals]
        inputs = torch.from_numpy(np.stack(resized))
        encoded = vae.encode(inputs.to(backend.device))
        copies = backend.fetch(vae.decode(encoded))
        latents.append(backend.fetch(encoded))
        metrics.add(inputs, copies, latents[-1])
        if start < num_kept:
            kept.append((originals, inputs.numpy(), copies.numpy()))
    originals, at_size, reconstructions = map(np.concatenate, zip(*kept, strict=True))
    return _Encoded(
        torch.cat(latents).numpy(), originals, at_size, reconstructions, metrics.result()
    )
