"""Measure a trained model on held-out data, and draw its sheets."""

from typing import Any

import numpy as np
from PIL import Image

from infra.images import encode_png
from infra.sheets import SheetRow, contact_sheet
from infra.storage.manifest import Manifest
from models.interfaces import Generator, ImageTokenizer
from models.io.loading import empty_transformer, load_vae, open_weights, untuned_weights
from models.io.weights import named_tensors
from models.sequences import Example
from models.tasks import TASKS
from tasks.artifacts.bundles import locator
from tasks.evaluation.config import EvaluationSpec
from tasks.evaluation.metrics.baselines import frequency_losses, linear_filter_losses, word_gains
from tasks.evaluation.metrics.paired import Losses, standard_error
from tasks.evaluation.metrics.task_metrics import MEASURES, Findings, HeldOut, pixels_of
from tasks.evaluation.neighbours import median_distance, nearest
from tasks.jobs.host.work import Work
from tasks.stages.train_dalle.config import DalleSpec
from tasks.stages.train_dalle.job import objective_for, tokens_for
from tasks.training.data.datasets import TokenDataset
from tasks.training.objective import means
from tasks.training.state import fill_from, load

Samples = list[tuple[str, list[Image.Image]]]

_SAMPLES_COUNTED = 8192
_SAMPLES_FILTERED = 256
_BASE_SAMPLES = 4
_OF_THE_VAE = ("psnr", "psnr_error", "ssim", "code_usage")


def make(work: Work, spec: EvaluationSpec) -> Manifest:
    job, config = work.job, spec.evaluate
    stored = Manifest.load(job.sources["dalle"])
    model = empty_transformer(locate := locator(stored.files))
    training = DalleSpec(spec.stage, config.preview, spec.sampling, {}, seed=spec.seed)
    objective = objective_for(work, model, stored, training, spec.longest_caption)
    load(model, open_weights("transformer", locate), work.backend)
    bundle = objective.bundle(model)
    work.journal.progress(0, len(bundle.tasks))
    own = objective.held_out_losses(model, config.max_samples)
    shuffled = objective.held_out_losses(model, config.max_samples, shuffled=True)
    metrics = means(own)
    metrics |= Losses(own["image_loss"], shuffled["image_loss"]).metrics()
    if stored.kind == "dalle" and "parent" not in stored.inputs:
        metrics["steps_from_nothing"] = stored.metrics["steps"]
    train, held_out = tokens_for(work, "train"), tokens_for(work, "eval")
    if model.LOSS_IN_NATS:
        metrics["caption_gain_per_image"] = metrics["caption_gain"] * model.vocabulary.grid**2
        metrics |= _counting(model, train, held_out, own["image_loss"])
    else:
        metrics |= _filtering(model, train, held_out, own["image_loss"])
    samples = objective.samples(model, config.samples_per_prompt)
    data = _held_out(held_out, config.task_samples, model.vocabulary.grid)
    measured, rows = _copying(samples, data, train, load_vae(locate, "cpu"))
    metrics |= measured
    sheets = {"samples": contact_sheet(samples), "nearest": contact_sheet(rows)}
    for done, task in enumerate((task for task in bundle.tasks if task in MEASURES), 1):
        work.journal.progress(done, len(bundle.tasks))
        losses = objective.held_out(model, config.max_samples, task)
        metrics[f"{task}_loss"] = losses[TASKS[task].loss]
        measured, rows = MEASURES[task](bundle, data)
        metrics |= measured
        sheets[task] = contact_sheet(rows, columns=3)
    if untuned := untuned_weights(locate):  # Last, since it takes the model's own memory.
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


def _counting(
    model: Generator, train: TokenDataset, held_out: TokenDataset, losses: np.ndarray
) -> dict[str, float]:
    """The baselines of a model that predicts codes. `losses` are its own, in `spread`'s order."""
    num_codes = model.vocabulary.image_size
    codes, captions = _read(train, _SAMPLES_COUNTED)
    baseline = frequency_losses(codes, _read(held_out, len(losses))[0], num_codes)
    gains = word_gains(codes, captions, num_codes)
    return {
        "frequency_loss": float(baseline.mean()),
        "over_baseline_error": standard_error(losses - baseline),
        "word_gain": float(gains.mean()),
        "word_gain_error": standard_error(gains),
    }


def _filtering(
    model: Generator, train: TokenDataset, held_out: TokenDataset, losses: np.ndarray
) -> dict[str, float]:
    """The baseline of a denoiser, on the same noise as the model had."""

    def batch(tokens: TokenDataset, count: int) -> Any:
        codes, _ = _read(tokens, count)
        return model.inputs([Example("text_to_image", [], each) for each in codes], None)[0]

    given = batch(held_out, min(len(losses), _SAMPLES_FILTERED))
    arrays = (batch(train, _SAMPLES_FILTERED).clean, given.clean, given.noise, given.sigma)
    differences = losses[: len(given.clean)] - linear_filter_losses(*map(np.asarray, arrays))
    return {
        "linear_filter_loss": float(losses.mean() - differences.mean()),
        "over_baseline_error": standard_error(differences),
    }


def _read(tokens: TokenDataset, count: int) -> tuple[np.ndarray, list[str]]:
    found = tokens[tokens.spread(count)]
    return np.stack([codes for codes, _ in found]), [captions[0] for _, captions in found]


def _copying(
    samples: Samples,
    data: HeldOut,
    train: TokenDataset,
    vae: ImageTokenizer,
) -> Findings:
    """Held-out images show how near to the training data an honest new image lies."""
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


def _held_out(tokens: TokenDataset, count: int, grid: int) -> HeldOut:
    samples = tokens.spread(count)
    images = np.stack([tokens.pixels(sample) for sample in samples])
    return HeldOut(images, [captions for _, captions in tokens[samples]], grid)
