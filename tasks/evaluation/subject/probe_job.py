"""Draw fixed prompts with one checkpoint, look for copies, and take its held-out losses."""

import numpy as np
import torch
from PIL import Image

from infra.storage.manifest import File, Manifest
from models.bundle import Bundle
from models.conditions import resize
from models.examples import Example, Level
from models.interfaces import Generator, TextEncoder
from models.io.loading import ModelFiles
from tasks.artifacts.arrays import to_npy
from tasks.artifacts.bundles import locator
from tasks.evaluation.neighbours import nearest
from tasks.evaluation.subject.config import ProbeSpec
from tasks.inference.on_mesh import bundle_on, placed_generator, undo_tuning
from tasks.inference.preprocessing import Reader
from tasks.jobs.host.work import Work
from tasks.training.config import TrainConfig
from tasks.training.data.datasets import TokenDataset
from tasks.training.data.text_states import tokenizer_of
from tasks.training.objective import sample_losses
from tasks.training.step import Inputs

_LONGEST_SIDE = 320
"""Samples are stored no larger, which is enough for the judges and for the report."""
_LOSSES_WANTED = 256
_FEWEST_LEVELS = 4
_MOST_LEVELS = 16


@torch.no_grad()
def make(work: Work, spec: ProbeSpec) -> Manifest:
    sources = work.job.sources
    stored = Manifest.load(sources["model"])
    parts = ModelFiles(locator(stored.files))
    model, train = placed_generator(work, parts, spec.train)
    if spec.is_untuned:
        undo_tuning(model, parts, work.backend)
    tokenizer = tokenizer_of(stored, sources)
    tokens = Manifest.load(sources["tokens"])
    arrays = {}
    if spec.num_held_out:
        held_out = TokenDataset(tokens, "eval", parts.spec.latents)
        arrays["losses"] = _losses(work, model, tokenizer, held_out, spec.num_held_out, train)
    if spec.prompts:
        drawn = _draw(work, bundle_on(work.backend, model, parts, spec.sampling, tokenizer), spec)
        # A champion may have another autoencoder than the one that made these tokens.
        own = ModelFiles(locator(Manifest.load(sources["vae"]).files))
        reader = Reader.of(own.autoencoder_spec).at((spec.height, spec.width))
        samples = np.stack([reader.pixels(each) for each in drawn])
        trained_on = TokenDataset(tokens, "train", own.autoencoder_spec.latents)
        device = "cpu" if work.backend.fixed_shapes else work.backend.device
        found = nearest(samples, trained_on, own.load_autoencoder(device))
        arrays |= {"samples": _reduced(samples), "nearest": _reduced(found.images)}
        arrays["copies"] = found.are_copies
    files: dict[str, File] = {}
    for name, array in arrays.items():
        files |= work.store(f"{name}.npy", to_npy(array))
    return work.job.manifest(files=files)


def _draw(work: Work, bundle: Bundle, spec: ProbeSpec) -> list[Image.Image]:
    """Give each prompt seeds of its own, so that no one noise decides for all."""
    drawn = []
    for number, prompt in enumerate(spec.prompts):
        work.journal.progress(number, len(spec.prompts))
        drawn += bundle.generate(
            prompt,
            spec.num_seeds,
            seed=spec.first_seed + number * spec.num_seeds,
            width=spec.width,
            height=spec.height,
            batch_size=spec.batch_size,
        )
    return drawn


def _losses(
    work: Work,
    model: Generator,
    tokenizer: TextEncoder,
    held_out: TokenDataset,
    count: int,
    train: TrainConfig,
) -> np.ndarray:
    """Return each image's mean loss over fixed noise levels. Fewer images get more levels."""
    samples = held_out.spread(count)
    length = model.spec.longest_caption if work.backend.fixed_shapes else None

    def at(level: Level | None) -> np.ndarray:
        def inputs(rows: np.ndarray) -> Inputs:
            examples = [
                Example("text_to_image", tokenizer.encode(captions[:1])[0], latents, level=level)
                for latents, captions in held_out[samples[rows]]
            ]
            return model.inputs(examples, length)

        shapes = held_out.buckets_of(samples)
        return sample_losses(model, inputs, shapes, train, work.backend)["image_loss"]

    if not model.spec.family.denoises:
        return at(None)
    num_levels = min(_MOST_LEVELS, max(_FEWEST_LEVELS, _LOSSES_WANTED // len(samples)))
    return np.mean([at(Level(number, num_levels)) for number in range(num_levels)], 0)


def _reduced(images: np.ndarray) -> np.ndarray:
    height, width = images.shape[1:3]
    scale = min(1, _LONGEST_SIDE / max(height, width))
    return np.stack([resize(each, round(scale * height), round(scale * width)) for each in images])
