"""Measure a trained model on held-out data, and draw its sheets."""

import statistics

import numpy as np
from PIL import Image

from infra.images import encode_png
from infra.sheets import SheetRow, contact_sheet
from infra.storage.manifest import Manifest
from models.bundle import Bundle, ImageReader
from models.family import NATS
from models.interfaces import Autoencoder, Generator
from models.io.loading import ModelFiles, create_generator
from models.tasks import TASKS
from tasks.artifacts.bundles import locator
from tasks.evaluation.metrics.paired import Losses, standard_error
from tasks.evaluation.metrics.task_metrics import MEASURES, HeldOut, Illustrated
from tasks.evaluation.metrics.word_gains import word_gains
from tasks.evaluation.neighbours import median_distance, nearest
from tasks.inference.on_mesh import undo_tuning
from tasks.inference.preprocessing import Reader
from tasks.jobs.host.work import Work
from tasks.stages.evaluate.config import EvaluationSpec
from tasks.stages.train_dalle.config import DalleSpec, PreviewConfig
from tasks.stages.train_dalle.job import objective_for
from tasks.stages.train_dalle.objective import DalleObjective
from tasks.training.data.datasets import TokenDataset
from tasks.training.objective import means
from tasks.training.state import load

Samples = list[tuple[str, list[Image.Image]]]

_SAMPLES_COUNTED = 8192
_CELLS_COUNTED = 2**23
_BASE_SAMPLES = 4
_PROMPTS_IN_EVERY_SHAPE = 2
_OF_THE_VAE = ("psnr", "psnr_error", "ssim", "code_usage")


def make(work: Work, spec: EvaluationSpec) -> Manifest:
    job = work.job
    config = spec.evaluate
    stored = Manifest.load(job.sources["dalle"])
    parts = ModelFiles(locator(stored.files))
    model = create_generator(parts.spec)
    training = DalleSpec(
        spec.stage,
        PreviewConfig.of(config),
        spec.sampling,
        {},
        seed=spec.seed,
    )
    objective = objective_for(work, model, stored, training, spec.longest_caption)
    load(model, parts.weights(), work.backend)
    bundle = objective.bundle(model)
    work.journal.progress(0, len(bundle.tasks))
    train = objective.train_set
    held_out = objective.held_out_set
    metrics = _losses(objective, model, config.max_samples) if len(held_out) else {}
    if stored.kind == "dalle" and "parent" not in stored.inputs:
        metrics["steps_from_nothing"] = stored.metrics["steps"]
    samples = objective.samples(model, config.samples_per_prompt)
    data = _held_out(held_out, config.task_samples, bundle.reader)
    # The search has many shapes, for each of which a tracing compiler would make a program.
    device = "cpu" if work.backend.fixed_shapes else work.backend.device
    measured, rows = _copying(samples, data, train, parts.load_autoencoder(device))
    metrics |= measured
    sheets = {"samples": contact_sheet(samples), "nearest": contact_sheet(rows)}
    if len(bundle.sizes) > 1 and not model.spec.family.size_multiple:
        sheets["shapes"] = contact_sheet(_in_every_shape(bundle, objective.prompts, spec.seed))
    further_tasks = [task for task in bundle.tasks if task in MEASURES and len(held_out)]
    for done, task in enumerate(further_tasks, 1):
        work.journal.progress(done, len(bundle.tasks))
        losses = objective.held_out(model, config.max_samples, task)
        metrics[f"{task}_loss"] = losses[f"{TASKS[task].predicts}_loss"]
        measured, rows = MEASURES[task](bundle, data)
        metrics |= measured
        sheets[task] = contact_sheet(rows, columns=3)
    if undo_tuning(model, parts, work.backend):  # Last, since it takes the model's own memory.
        if base := objective.held_out_losses(model, config.max_samples):
            metrics["base_image_loss"] = means(base)["image_loss"]
        before = objective.samples(model, min(_BASE_SAMPLES, config.samples_per_prompt))
        sheets["base"] = contact_sheet(_side_by_side(before, samples))
    vae = Manifest.load(job.sources["vae"])
    metrics |= {name: value for name, value in vae.metrics.items() if name in _OF_THE_VAE}
    if parts.autoencoder_spec.base:
        metrics["vae_is_published"] = 1
    files = work.store("reconstructions.png", vae.files["reconstructions.png"].read())
    for name, sheet in sheets.items():
        files |= work.store(f"{name}.png", encode_png(sheet))
    return job.manifest(files=files, metrics=metrics)


def _losses(objective: DalleObjective, model: Generator, count: int) -> dict[str, float]:
    """Measure the held-out losses, with the right captions and with others, beside baselines."""
    own = objective.held_out_losses(model, count)
    shuffled = objective.held_out_losses(model, count, shuffled=True)
    metrics = means(own) | Losses(own["image_loss"], shuffled["image_loss"]).metrics()
    metrics |= _baselines(model, objective.train_set, objective.held_out_set, own["image_loss"])
    if model.spec.family.loss_id == NATS:
        metrics["caption_gain_per_image"] = metrics["caption_gain"] * model.spec.num_cells
    return metrics


def _in_every_shape(bundle: Bundle, prompts: list[str], seed: int) -> list[SheetRow]:
    """Draw the first prompts at each size, since a rare bucket may be drawn far worse."""
    prompts = prompts[:_PROMPTS_IN_EVERY_SHAPE]
    sizes = sorted(bundle.sizes)
    columns = [bundle.generate(prompts, seed=seed, width=w, height=h) for w, h in sizes]
    return list(zip(prompts, zip(*columns, strict=True), strict=True))


def _side_by_side(before: Samples, after: Samples) -> list[SheetRow]:
    rows: list[SheetRow] = []
    for (prompt, theirs), (_, ours) in zip(before, after, strict=True):
        rows += [(prompt, [*ours[: len(theirs)]]), ("untuned", [*theirs])]
    return rows


def _baselines(
    model: Generator, train: TokenDataset, held_out: TokenDataset, losses: np.ndarray
) -> dict[str, float]:
    """Measure what needs no training. `losses` are the model's own, in the order of `spread`.

    A baseline is of one shape, so with buckets it is measured in the fullest held-out one.
    """
    count = max(1, min(_SAMPLES_COUNTED, _CELLS_COUNTED // model.spec.num_cells))
    trained_on = train.spread(count)
    measured = held_out.spread(min(count, len(losses)))
    in_training = train.buckets_of(trained_on)
    in_held_out = held_out.buckets_of(measured)
    shared = [bucket for bucket in in_held_out if bucket in in_training]
    if not shared:
        return {}
    bucket = statistics.mode(shared)
    places = [place for place, each in enumerate(in_held_out) if each == bucket]
    latents, captions = _read(train, trained_on[[each == bucket for each in in_training]])
    theirs, _ = _read(held_out, measured[places])
    metrics = {}
    for name, baseline in model.baseline_losses(latents, theirs).items():
        differences = losses[places[: len(baseline)]] - baseline
        metrics[name] = float(losses.mean() - differences.mean())
        metrics["over_baseline_error"] = standard_error(differences)
    if model.spec.family.loss_id == NATS:
        gains = word_gains(latents, captions)
        metrics |= {"word_gain": float(gains.mean()), "word_gain_error": standard_error(gains)}
    return metrics


def _read(tokens: TokenDataset, samples: np.ndarray) -> tuple[np.ndarray, list[str]]:
    found = tokens[samples]
    return np.stack([latents for latents, _ in found]), [captions[0] for _, captions in found]


def _copying(
    samples: Samples,
    data: HeldOut,
    train: TokenDataset,
    vae: Autoencoder,
) -> Illustrated:
    """Measure how near samples lie to training images, beside how near held-out images do.

    With buckets, all are brought to the fullest one. That is the shape in which samples are drawn,
    unless the model is evaluated on other data than it learned from.
    """
    reader = Reader.of(vae.spec).at(next(iter(train.buckets()), vae.spec.image_shape[:2]))
    drawn = np.array([[reader.pixels(image) for image in images] for _, images in samples])
    flat = np.concatenate(drawn)
    unseen = [reader.pixels(image) for image in data.images]
    found, are_copies, count = nearest(np.stack([*flat, *unseen]), train, vae)
    metrics = {
        "nearest_distance": median_distance(flat, found[: len(flat)]),
        "copied_share": float(are_copies[: len(flat)].mean()),
        "nearest_among": count,
    }
    if unseen:
        metrics["held_out_nearest_distance"] = median_distance(np.stack(unseen), found[len(flat) :])
        metrics["held_out_copied_share"] = float(are_copies[len(flat) :].mean())
    rows: list[SheetRow] = []
    for (prompt, _), own, theirs in zip(
        samples, drawn, found[: len(flat)].reshape(drawn.shape), strict=True
    ):
        rows += [(prompt, [*own]), ("nearest", [*theirs])]
    return metrics, rows


def _held_out(tokens: TokenDataset, count: int, reader: ImageReader) -> HeldOut:
    """Read some held-out images, each in the nearest shape that the model has learned."""
    samples = tokens.spread(count)
    images = [reader.pixels(tokens.pixels(sample)) for sample in samples]
    return HeldOut(images, [captions for _, captions in tokens[samples]])
