"""The Prefect tasks that precompute latents and embeddings, and report how that ended."""

import dataclasses

from infra.tracking import Run
from tasks.jobs.stage_tasks import StageResult, Stopwatch, stage_task
from tasks.precompute.embeddings import EmbedPlan, write_embeddings
from tasks.precompute.latents import LatentsPlan, write_latents
from tasks.precompute.output import REJECTS, Outcome
from tasks.reporting import say, stage_progress, warn


@stage_task
def latents(source: str, dest: str, plan: LatentsPlan, run: Run) -> StageResult:
    stopwatch = Stopwatch("latents")
    with stage_progress("Encoding captions") as progress:
        outcome = write_latents(source, dest, plan, progress=progress)
    return _announce(outcome, stopwatch, run)


@stage_task
def embed(source: str, dest: str, plan: EmbedPlan, run: Run) -> StageResult:
    stopwatch = Stopwatch("embed")
    with stage_progress("Embedding") as progress:
        outcome = write_embeddings(source, dest, plan, progress=progress)
    return _announce(outcome, stopwatch, run)


def _announce(outcome: Outcome, stopwatch: Stopwatch, run: Run) -> StageResult:
    manifest = outcome.manifest
    for note in outcome.notes:
        say(note)
    for name, count in manifest.metrics.items():
        if name.startswith("cut_") and count:
            say(f"Captions cut to fit {name.removeprefix('cut_for_').upper()}: {count:,}")
    if rejected := manifest.metrics["rejected"]:
        warn(f"{rejected:,} rejected: see {manifest.files[REJECTS].url}")
    metrics = manifest.metrics | {"computed_shards": outcome.num_computed}
    run.metrics(manifest.kind, metrics)
    headline = "read", "kept", "rejected", "shards", "computed_shards"
    shown = dataclasses.replace(manifest, metrics=metrics)
    return stopwatch.result(shown, outcome.num_computed > 0, *headline)
