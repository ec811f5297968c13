"""The shard stage: a source becomes WebDataset tars of images at the model's size."""

import dataclasses

from infra import storage
from infra.storage import integrity
from tasks.data.check.report import data_report
from tasks.data.config import DataConfig
from tasks.data.ingest.sharding import shard_dataset
from tasks.demo import shapes
from tasks.jobs.stage_tasks import StageResult, Stopwatch, stage_task
from tasks.maintenance.repair import healing
from tasks.reporting import publish_markdown, stage_progress


@stage_task
def shard(config: DataConfig, root: str, allow_pipe: bool) -> StageResult:
    """Shard the data under a storage root, and publish the report on them."""
    stopwatch = Stopwatch("shard")
    if config.source in shapes.SOURCES:
        folder = shapes.write_dataset(storage.join(root, "datasets"), str(config.source))
        config = dataclasses.replace(config, source=folder)
    with stage_progress("Sharding") as progress:
        output, ran = healing(shard_dataset)(config, root, allow_pipe=allow_pipe, progress=progress)
    if ran:
        integrity.trust(output.files.values())
    publish_markdown("data-report", data_report(output))
    return stopwatch.result(output, ran, "read", "kept", "rejected")
