"""The latents stage: captions become T5 and CLIP latents, stored beside their images in MDS."""

from infra.tracking import Run
from tasks.precompute.announce import announce
from tasks.precompute.latents import LatentsPlan, write_latents
from tasks.reporting import stage_progress
from tasks.stage import StageResult, Stopwatch, stage_task


@stage_task
def latents(source: str, dest: str, plan: LatentsPlan, run: Run) -> StageResult:
    stopwatch = Stopwatch("latents")
    with stage_progress("Encoding captions") as progress:
        outcome = write_latents(source, dest, plan, progress=progress)
    return announce(outcome, stopwatch, run)
