"""Judging drawn images with pretrained models.

They are drawn where the model trains, and judged on the flow's machine: a TPU VM has neither
the folder nor the login that a judge may need.
"""

import dataclasses
from typing import Any

from infra.storage.manifest import Manifest, digest
from models.config import SamplingConfig
from tasks.artifacts.bundles import content_digest, select, spec_of
from tasks.evaluation.config import EvaluateConfig, SamplesSpec, ScoresSpec
from tasks.evaluation.metrics.feature_extractors import pin_extractors
from tasks.jobs.job import Job
from tasks.jobs.launch import Context, run_job
from tasks.jobs.stored_text import text_for_job
from tasks.training.config import TrainConfig


@dataclasses.dataclass(frozen=True)
class Scoring:
    context: Context
    train: TrainConfig
    config: EvaluateConfig
    tokens: Manifest
    samples: list[list[int]]
    """The (shard, row) of held-out samples."""

    def drawing(self, model: Manifest, sampling: SamplingConfig) -> Job:
        inputs = {"model": content_digest(select(model.files)), "samples": digest(self.samples)}
        text = text_for_job(
            spec_of(model.files), self.context.root, self.tokens, self.config.prompts
        )
        return self.context.job(
            SamplesSpec(self.train, self.samples, sampling, self.config.batch_size),
            inputs | {"tokens": self.tokens.key},
            settings={"sampling": sampling.as_json()},
            sources={"model": model.uri, "tokens": self.tokens.uri} | text,
        )


def score(drawing: Job, config: EvaluateConfig, context: Context) -> tuple[Manifest, bool]:
    """Have the judges score what a job draws, and say whether that had to be done."""
    extractors = pin_extractors(config.features, config.clip)
    settings: dict[str, Any] = {name: each.identity for name, each in extractors.items()}
    settings |= {"inception": True} if config.inception else {}
    run_job(drawing, "Drawing images to score", context)
    with context.on_one_device_here() as here:
        job = here.job(
            ScoresSpec(config),
            {"drawn": drawing.key},
            settings | {"feature_size": config.feature_size},
            sources={"drawn": drawing.output},
        )
        return run_job(job, "Scoring", here)
