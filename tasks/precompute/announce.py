"""Telling the terminal, Prefect and MLflow how a precomputing job ended."""

import dataclasses
import logging

from infra.tracking import Run
from tasks.precompute.output import REJECTS, Outcome
from tasks.reporting import say
from tasks.stage import StageResult, Stopwatch


def announce(outcome: Outcome, stopwatch: Stopwatch, run: Run) -> StageResult:
    manifest = outcome.manifest
    for note in outcome.notes:
        say(note)
    for name, count in manifest.metrics.items():
        if name.startswith("cut_") and count:
            say(f"Captions cut to fit {name.removeprefix('cut_for_').upper()}: {count:,}")
    if rejected := manifest.metrics["rejected"]:
        say(f"{rejected:,} rejected: see {manifest.files[REJECTS].url}", logging.WARNING)
    metrics = manifest.metrics | {"computed_shards": outcome.num_computed}
    run.metrics(manifest.kind, metrics)
    headline = "read", "kept", "rejected", "shards", "computed_shards"
    shown = dataclasses.replace(manifest, metrics=metrics)
    return stopwatch.result(shown, outcome.num_computed > 0, *headline)
