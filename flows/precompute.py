"""The flows that precompute text latents and embeddings for other people's trainers."""

import dataclasses
from collections.abc import Callable
from typing import Any

from flows.execution.context import titled
from flows.execution.runs import flow, name_run_after
from infra import storage, tracking
from infra.storage.manifest import digest
from infra.tracking.outbox import Outbox
from tasks.jobs.stage_tasks import StageResult
from tasks.precompute import task
from tasks.precompute.config import EmbedConfig, LatentsConfig
from tasks.precompute.embeddings import EmbedPlan
from tasks.precompute.latents import LatentsPlan
from tasks.precompute.plan import Plan
from tasks.reporting import warn


@flow("latents", activity="latents")
def latents(source: str, dest: str, config: LatentsConfig | None = None) -> dict[str, Any]:
    """Add T5 and CLIP latents to a dataset, as MDS. Finished shards are not made again.

    Args:
        source: MDS, or captioned images in any other format.
        dest: A new folder or URL, or that of an earlier run.
        config: The encoders and the form of the output. By default, those of MosaicML's script.
    """
    name_run_after(dest)
    return _run(task.latents, source, dest, LatentsPlan.of(config or LatentsConfig()))


@flow("embed", activity="embed")
def embed(source: str, dest: str, config: EmbedConfig | None = None) -> dict[str, Any]:
    """Embed images and captions, in clip-retrieval's layout. Finished shards are kept.

    Args:
        source: The captioned images: a folder, file, glob or URL.
        dest: A new folder or URL, or that of an earlier run.
        config: The model, and how images are made square.
    """
    name_run_after(dest)
    return _run(task.embed, source, dest, EmbedPlan.of(config or EmbedConfig()))


def _run(stage: Callable[..., StageResult], source: str, dest: str, plan: Plan) -> dict[str, Any]:
    """Run a task, in one MLflow run for one request, however often that is repeated."""
    places = {"source": source, "dest": storage.absolute(dest)}
    parameters = places | {"config": dataclasses.asdict(plan.config), "output": plan.description}
    with (
        tracking.open_run(stage.__name__, digest([places, plan.recipe]), parameters) as run,
        titled(Outbox(lambda: run, warn)),
    ):
        return dataclasses.asdict(stage(source, dest, plan, run))
