"""Judging drawn pictures with pretrained models.

They are drawn where the model trains, and judged on the flow's machine: a TPU VM has neither
`transformers` nor the folder or the login that a judge may need.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from infra.compute import ComputeConfig
from infra.manifest import Manifest, digest
from infra.mesh import MeshConfig
from tasks.bundles import content_digest, select
from tasks.config import DalleSettings, EvaluateConfig
from tasks.jobs.job import Job
from tasks.jobs.launch import run_job
from tasks.jobs.targets import create_target
from tasks.metrics.judges import pin_judges
from tasks.stage import Context

_VERSION = 1
_ONE_DEVICE_HERE = ComputeConfig(mesh=MeshConfig(1, 1, 1))


@dataclasses.dataclass(frozen=True)
class Scoring:
    context: Context
    settings: DalleSettings
    config: EvaluateConfig
    tokens: Manifest
    samples: list[list[int]]
    """The (shard, row) of held-out samples."""

    def drawing(self, model: Manifest, sampling: Mapping[str, Any]) -> Job:
        inputs = {"model": content_digest(select(model.files)), "samples": digest(self.samples)}
        config = {"stage": dataclasses.asdict(self.settings), "samples": self.samples}
        return self.context.job(
            "samples",
            _VERSION,
            inputs | {"tokens": self.tokens.key},
            settings={"sampling": dict(sampling)},
            sources={"model": model.uri, "tokens": self.tokens.uri},
            config=config | {"sampling": dict(sampling), "batch_size": self.config.batch_size},
        )

    def score(self, drawn: Job, rival: Job | None = None) -> tuple[Manifest, bool]:
        """With a `rival`, the figures are those of a comparison by kernel distance."""
        drawings = {"drawn": drawn} | ({"rival": rival} if rival else {})
        judges = pin_judges(self.config)
        settings: dict[str, Any] = {name: each.identity for name, each in judges.items()}
        target = create_target(_ONE_DEVICE_HERE, self.context.target.client)
        here = dataclasses.replace(self.context, target=target)
        job = here.job(
            "scores",
            _VERSION,
            {name: each.key for name, each in drawings.items()},
            settings | {"feature_size": self.config.feature_size},
            sources={name: each.output for name, each in drawings.items()},
            config={"evaluate": dataclasses.asdict(self.config)},
        )
        for each in drawings.values():
            run_job(each, "Drawing pictures to score", self.context)
        return run_job(job, "Scoring", here)
