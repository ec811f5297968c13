"""Measuring one model on chosen held-out images, so that it can be paired with another."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from infra.storage.manifest import Manifest
from models.config import SamplingConfig
from tasks.artifacts.arrays import load_array
from tasks.artifacts.bundles import content_digest, select
from tasks.artifacts.keys import keyed
from tasks.artifacts.kinds import root_of
from tasks.artifacts.lineage import training_of
from tasks.artifacts.stored_models import StoredModel
from tasks.evaluation.config import EvaluateConfig, MeasurementSpec
from tasks.evaluation.held_out.selection import ChosenImages
from tasks.evaluation.metrics.paired import Scores
from tasks.evaluation.scoring import score
from tasks.jobs.launch import Context, run_job
from tasks.jobs.stored_text import text_for_job
from tasks.training.config import TrainConfig


class Look(NamedTuple):
    """A denoiser's loss depends on its noise, so a close comparison is made again with more."""

    levels: int
    share_of_risk: float
    """The looks share the risk of a wrong answer, so the second does not add to it."""


FIRST_LOOK = Look(4, 0.2)
SECOND_LOOK = Look(16, 0.8)


@dataclass(frozen=True)
class Measurement:
    label: str
    model: StoredModel
    metrics: dict[str, float]
    losses: Scores
    """Its image loss on each image."""
    distances: Scores | None
    """The kernel distances of its samples, if `evaluate.features` names a model to look at them."""
    output: Manifest
    images: ChosenImages
    levels: int
    """At how many noise levels each loss was taken. A model that does not denoise has none."""


def measure(
    label: str,
    model: StoredModel,
    images: ChosenImages,
    train: TrainConfig,
    config: EvaluateConfig,
    context: Context,
    levels: int,
) -> Measurement:
    """Measure a model with its own sampling settings. `train` gives the precision and batch."""
    levels = levels if model.spec.family.denoises else 0
    num_scored = min(len(images), config.scored_samples) if config.is_scored else 0
    sampling = SamplingConfig(**model.sampling)
    stored = in_reach(model, context.root)
    text = text_for_job(model.spec, context.root, None, [*images.captions, *config.prompts])
    spec = MeasurementSpec(
        train, config, sampling, images.samples, images.captions, num_scored, levels, images.split
    )
    settings = {"evaluate": keyed(config), "sampling": keyed(sampling), "scored": num_scored}
    job = context.job(
        spec,
        inputs={"model": content_digest(select(model.files)), "images": images.digest},
        settings=settings | ({"levels": levels} if levels else {}),
        sources={"model": stored.uri, "shards": images.shards.manifest.uri} | text,
    )
    output, _ = run_job(job, f"Measuring {label}", context)
    metrics = dict(output.details["metrics"])
    losses = Scores(load_array(output, "losses"), load_array(output, "gains"))
    distances = None
    if num_scored:
        scores, _ = score(job, config, context)
        metrics |= scores.metrics
        if config.features:
            distances = Scores(load_array(scores, "distances"), load_array(scores, "gains"))
    return Measurement(label, model, metrics, losses, distances, output, images, levels)


def look_again(first: Measurement, train: TrainConfig, context: Context) -> Measurement:
    """Take a denoiser's losses again, at more noise levels. Its other figures stay."""
    config = EvaluateConfig(task_samples=0)
    label = f"{first.label} with more noise"
    again = measure(label, first.model, first.images, train, config, context, SECOND_LOOK.levels)
    return replace(first, losses=again.losses, levels=again.levels)


def in_reach(model: StoredModel, root: str) -> Manifest:
    """Return the model under `root`, where a job can read it. It is copied there if need be."""
    own = training_of(model.uri, root)
    is_here = own and root_of(own.uri) == root
    if own and is_here and content_digest(select(own.files)) == content_digest(select(model.files)):
        return own
    return model.copy_to(root)
