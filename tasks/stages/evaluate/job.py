"""Measure a trained model on held-out data, and draw its sheets."""

import numpy as np
from PIL import Image

from infra.images import encode_png
from infra.sheets import SheetRow, contact_sheet
from infra.storage.manifest import Manifest
from models.family import NATS
from models.interfaces import Autoencoder, Generator
from models.io.loading import ModelFiles, create_generator
from models.io.weights import named_tensors
from models.tasks import TASKS
from tasks.artifacts.bundles import locator
from tasks.evaluation.metrics.paired import Losses, standard_error
from tasks.evaluation.metrics.task_metrics import MEASURES, HeldOut, Illustrated, pixels_of
from tasks.evaluation.metrics.word_gains import word_gains
from tasks.evaluation.neighbours import median_distance, nearest
from tasks.jobs.host.work import Work
from tasks.stages.evaluate.config import EvaluationSpec
from tasks.stages.train_dalle.config import DalleSpec, PreviewConfig
from tasks.stages.train_dalle.job import objective_for
from tasks.training.data.datasets import TokenDataset
from tasks.training.objective import means
from tasks.training.state import fill_from, load

Samples = list[tuple[str, list[Image.Image]]]

_SAMPLES_COUNTED = 8192
_CELLS_COUNTED = 2**23
_BASE_SAMPLES = 4
_OF_THE_VAE = ("psnr", "psnr_error", "ssim", "code_usage")


def make(work: Work, spec: EvaluationSpec) -> Manifest:
    job = work.job
    config = spec.evaluate
    stored = Manifest.load(job.sources["dalle"])
    parts = ModelFiles(locator(stored.files))
    model = create_generator(parts.spec)
    training = DalleSpec(
        spec.stage,
        PreviewConfig(config.prompts, config.batch_size),
        spec.sampling,
        {},
        seed=spec.seed,
    )
    objective = objective_for(work, model, stored, training, spec.longest_caption)
    load(model, parts.weights(), work.backend)
    bundle = objective.bundle(model)
    work.journal.progress(0, len(bundle.tasks))
    own = objective.held_out_losses(model, config.max_samples)
    shuffled = objective.held_out_losses(model, config.max_samples, shuffled=True)
    metrics = means(own)
    metrics |= Losses(own["image_loss"], shuffled["image_loss"]).metrics()
    if stored.kind == "dalle" and "parent" not in stored.inputs:
        metrics["steps_from_nothing"] = stored.metrics["steps"]
    train = objective.train_set
    held_out = objective.held_out_set
    metrics |= _baselines(model, train, held_out, own["image_loss"])
    if model.spec.family.loss_id == NATS:
        metrics["caption_gain_per_image"] = metrics["caption_gain"] * model.spec.num_cells
    samples = objective.samples(model, config.samples_per_prompt)
    data = _held_out(held_out, config.task_samples)
    measured, rows = _copying(samples, data, train, parts.load_autoencoder("cpu"))
    metrics |= measured
    sheets = {"samples": contact_sheet(samples), "nearest": contact_sheet(rows)}
    for done, task in enumerate((task for task in bundle.tasks if task in MEASURES), 1):
        work.journal.progress(done, len(bundle.tasks))
        losses = objective.held_out(model, config.max_samples, task)
        metrics[f"{task}_loss"] = losses[f"{TASKS[task].predicts}_loss"]
        measured, rows = MEASURES[task](bundle, data)
        metrics |= measured
        sheets[task] = contact_sheet(rows, columns=3)
    if untuned := parts.untuned_weights():  # Last, since it takes the model's own memory.
        fill_from(untuned, named_tensors(model), work.backend)
        work.backend.end_step()
        base = objective.held_out_losses(model, config.max_samples)
        metrics["base_image_loss"] = means(base)["image_loss"]
        before = objective.samples(model, min(_BASE_SAMPLES, config.samples_per_prompt))
        sheets["base"] = contact_sheet(_side_by_side(before, samples))
    vae = Manifest.load(job.sources["vae"])
    metrics |= {name: value for name, value in vae.metrics.items() if name in _OF_THE_VAE}
    files = work.store("reconstructions.png", vae.files["reconstructions.png"].read())
    for name, sheet in sheets.items():
        files |= work.store(f"{name}.png", encode_png(sheet))
    return job.manifest(files=files, metrics=metrics)


def _side_by_side(before: Samples, after: Samples) -> list[SheetRow]:
    rows: list[SheetRow] = []
    for (prompt, theirs), (_, ours) in zip(before, after, strict=True):
        rows += [(prompt, [*ours[: len(theirs)]]), ("untuned", [*theirs])]
    return rows


def _baselines(
    model: Generator, train: TokenDataset, held_out: TokenDataset, losses: np.ndarray
) -> dict[str, float]:
    """Measure what needs no training. `losses` are the model's own, in the order of `spread`."""
    count = max(1, min(_SAMPLES_COUNTED, _CELLS_COUNTED // model.spec.num_cells))
    latents, captions = _read(train, count)
    theirs, _ = _read(held_out, min(count, len(losses)))
    metrics = {}
    for name, baseline in model.baseline_losses(latents, theirs).items():
        differences = losses[: len(baseline)] - baseline
        metrics[name] = float(losses.mean() - differences.mean())
        metrics["over_baseline_error"] = standard_error(differences)
    if model.spec.family.loss_id == NATS:
        gains = word_gains(latents, captions)
        metrics |= {"word_gain": float(gains.mean()), "word_gain_error": standard_error(gains)}
    return metrics


def _read(tokens: TokenDataset, count: int) -> tuple[np.ndarray, list[str]]:
    found = tokens[tokens.spread(count)]
    return np.stack([latents for latents, _ in found]), [captions[0] for _, captions in found]


def _copying(
    samples: Samples,
    data: HeldOut,
    train: TokenDataset,
    vae: Autoencoder,
) -> Illustrated:
    """Measure how near samples lie to training images, beside how near held-out images do."""
    drawn = np.stack([pixels_of(images) for _, images in samples])
    flat = np.concatenate(drawn)
    found, count = nearest(np.concatenate([flat, data.images]), train, vae)
    metrics = {
        "nearest_distance": median_distance(flat, found[: len(flat)]),
        "held_out_nearest_distance": median_distance(data.images, found[len(flat) :]),
        "nearest_among": count,
    }
    rows: list[SheetRow] = []
    for (prompt, _), own, theirs in zip(
        samples, drawn, found[: len(flat)].reshape(drawn.shape), strict=True
    ):
        rows += [(prompt, [*own]), ("nearest", [*theirs])]
    return metrics, rows


def _held_out(tokens: TokenDataset, count: int) -> HeldOut:
    samples = tokens.spread(count)
    images = np.stack([tokens.pixels(sample) for sample in samples])
    return HeldOut(images, [captions for _, captions in tokens[samples]])
