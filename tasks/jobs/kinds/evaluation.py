"""Measure a trained model on held-out data, and draw its sample sheet."""

from infra.images import encode_png
from infra.manifest import Manifest
from models.bundle import empty_transformer
from tasks.bundles import locator
from tasks.config import EvaluateConfig
from tasks.jobs.kinds.dalle import objective_for
from tasks.jobs.work import Work
from tasks.keys import from_json


def make(work: Work) -> Manifest:
    job, config = work.job, from_json(EvaluateConfig, work.job.config["evaluate"])
    locate = locator(Manifest.load(job.sources["dalle"]).files)
    model, objective = empty_transformer(locate), objective_for(work, locate)
    work.load(model, "transformer", locate)
    work.journal.progress(0, 3)
    metrics = objective.held_out(model, config.max_samples)
    work.journal.progress(1, 3)
    shuffled = objective.held_out(model, config.max_samples, shuffled=True)["image_loss"]
    metrics |= {"shuffled_loss": shuffled, "caption_gain": shuffled - metrics["image_loss"]}
    work.journal.progress(2, 3)
    sheet = objective.sample_sheet(model, config.samples_per_prompt)
    vae = Manifest.load(job.sources["vae"])
    metrics |= {name: vae.metrics[name] for name in ("psnr", "ssim", "code_usage")}
    files = work.store("samples.png", encode_png(sheet))
    files |= work.store("reconstructions.png", vae.files["reconstructions.png"].read())
    return job.manifest(files=files, metrics=metrics)
