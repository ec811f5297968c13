"""The embed stage: pictures and captions become CLIP or SigLIP embeddings."""

from infra.tracking import Run
from tasks.precompute.announce import announce
from tasks.precompute.embeddings import EmbedPlan, write_embeddings
from tasks.reporting import stage_progress
from tasks.stage import StageResult, Stopwatch, stage_task


@stage_task
def embed(source: str, dest: str, plan: EmbedPlan, run: Run) -> StageResult:
    stopwatch = Stopwatch("embed")
    with stage_progress("Embedding") as progress:
        outcome = write_embeddings(source, dest, plan, progress=progress)
    return announce(outcome, stopwatch, run)
