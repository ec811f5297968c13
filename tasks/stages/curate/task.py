"""The Prefect task of the curate stage, and the publishing of its report."""

import dataclasses
import functools

from infra import tracking
from infra.storage.manifest import Manifest
from infra.tracking.outbox import open_outbox
from tasks.artifacts.migrations.commit_keys import keying_for
from tasks.data.check.report import escape
from tasks.data.config import DataConfig
from tasks.data.shards import REPORT, ShardSet
from tasks.demo import shapes
from tasks.jobs.stage_tasks import StageResult, Stopwatch, stage_task
from tasks.reporting import publish_link, publish_markdown, say, stage_progress, warn
from tasks.reporting.markdown import code, join, table
from tasks.stages.curate.config import CurateConfig
from tasks.stages.curate.curation import Curation
from tasks.stages.curate.report import facts


@stage_task
def curate(
    shards_uri: str, data: DataConfig, config: CurateConfig, root: str, allow_pipe: bool
) -> StageResult:
    stopwatch = Stopwatch("curate")
    shards = ShardSet.open(shards_uri)
    if data.source in shapes.SOURCES:
        data = dataclasses.replace(data, source=shards.manifest.details["config"]["source"])
    with keying_for(root), stage_progress("Curating") as progress:
        output, ran = Curation.of(data, config).run(
            root, shards, allow_pipe=allow_pipe, progress=progress, warn=warn
        )
    result = stopwatch.result(output, ran, "read", "kept", "rejected", "dropped")
    for note in output.details["notes"]:
        warn(note)
    say(f"Curation report: {output.files[REPORT].url}")
    summary = table(["", ""], [(name, escape(value)) for name, value in facts(output)])
    where = f"The report with images is {code(output.files[REPORT].url)}"
    publish_markdown("curation", join("## Curation", summary, where))
    return result


def share_report(curated: Manifest, name: str, artifacts: str | None) -> None:
    """Link the report from the run's page. MLflow serves it, as a browser may not reach storage."""

    def send(run: tracking.Run) -> None:
        if REPORT not in run.file_names(""):
            run.entitle(f"{name} curation", {"model": name}, is_final=True)
            run.metrics("curate", curated.metrics)
            run.file("", REPORT, curated.files[REPORT].read())
        publish_link("curation-report", run.page(REPORT), "The curation report")

    settings = {"curate": curated.settings}
    opener = functools.partial(
        tracking.open_run, f"{name}-curation", curated.key, settings, artifacts
    )
    with open_outbox(opener, warn) as outbox:
        outbox.send("report", send)
