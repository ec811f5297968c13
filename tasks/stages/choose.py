"""The choose stage: the checkpoints that a training kept are measured, and the best goes on."""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from infra import storage
from infra.storage.manifest import Manifest, digest, store
from infra.tracking import Run
from models.config import SamplingConfig
from tasks.artifacts.kinds import root_of
from tasks.artifacts.outputs import find_intact
from tasks.artifacts.parts import OutputFolder
from tasks.data.shards import REPORT
from tasks.evaluation.subject.choice import Choice
from tasks.evaluation.subject.probing import Contender, Probed, Probing
from tasks.evaluation.subject.report import html_report
from tasks.jobs.stage_tasks import StageResult, Stopwatch, stage_task
from tasks.reporting import publish_link, publish_markdown, say, warn
from tasks.reporting.markdown import join, text
from tasks.stages.train_dalle.candidates import candidates_of

FEWEST_HELD_OUT = 3
"""Fewer images would say nothing of a loss."""
_VERSION = 1


@stage_task
def choose(
    probing: Probing, sampling: SamplingConfig, rehearse: Callable[[], Probing] | None
) -> tuple[StageResult, Manifest]:
    """Return the chosen checkpoint as the stage's output, and the stored account of the choice.

    A model that learned from every image has no held-out loss. `rehearse` then trains one that
    lacks some, whose losses at the same points of its run stand in.
    """
    stopwatch = Stopwatch("choose")
    context = probing.context
    candidates = candidates_of(probing.trained)
    probed = probing.samples(_contenders(candidates, sampling), range(probing.config.seeds))
    losses, loss_note = _losses(rehearse() if rehearse else probing, sampling, bool(rehearse))
    if losses is not None and len(losses) != 1 + len(candidates):
        losses, loss_note = None, "There is no held-out loss, since the rehearsal kept other steps."
    choice = Choice(list(candidates), probed.scale, probed.readings, losses)
    account, ran = _account(probing, probed, choice, loss_note)

    measures = account.details["choice"]["measures"][str(choice.step)]
    chosen = replace(candidates[choice.step], metrics=measures)
    result = stopwatch.result(chosen, ran, "chosen_step", "likeness", "prompt_following", "drift")
    say(choice.reason)
    say(choice.advice, logging.INFO if choice.length == "about right" else logging.WARNING)
    publish_markdown("choice", join("## The checkpoint", text(choice.reason), text(choice.advice)))

    def share(run: Run) -> None:
        if REPORT not in run.file_names("choose") or ran:
            run.file("choose", REPORT, account.files[REPORT].read())
        publish_link("checkpoints", run.page(f"choose/{REPORT}"), "The checkpoints, side by side")

    context.tracking.send("choice", share)
    return result, account


def measures_of(candidate: Manifest) -> dict[str, float]:
    """Look up how a checkpoint was measured, if the account of the choice is still there."""
    root = str(root_of(candidate.uri))
    training = candidate.details["sources"].get("training", storage.relative(candidate.uri, root))
    for account in OutputFolder(root, "choice").finished():
        if account.details["sources"]["dalle"] == training:
            return account.details["choice"]["measures"][f"{candidate.metrics['steps']:.0f}"]
    return {}


def _contenders(candidates: dict[int, Manifest], sampling: SamplingConfig) -> list[Contender]:
    return [Contender(f"step {step:,}", model, sampling) for step, model in candidates.items()]


def _losses(
    probing: Probing, sampling: SamplingConfig, is_rehearsal: bool
) -> tuple[np.ndarray | None, str]:
    """Return the held-out losses if there are any, and a sentence that says where from."""
    count = probing.num_held_out
    if count < FEWEST_HELD_OUT:
        return None, "There is no held-out loss, since too few images could be spared."
    losses = probing.losses(_contenders(candidates_of(probing.trained), sampling))
    source = "that a rehearsal of this run left out" if is_rehearsal else "that are held out"
    return losses, f"On {count} images {source}, with the same noise for every checkpoint."


def _account(
    probing: Probing, probed: Probed, choice: Choice, loss_note: str
) -> tuple[Manifest, bool]:
    """Store the report and every checkpoint's measures, and say whether that had to be done."""
    context = probing.context
    losses = None if choice.losses is None else choice.losses.tolist()
    key = digest([_VERSION, probed.key, losses, context.name])
    wanted = OutputFolder(context.root, "choice").describe(key, {"readings": probed.key})
    found, ran = find_intact(wanted.uri, warn)
    if found:
        return found, ran
    page = html_report(context.name, choice, probing.prompts, probed.probes, loss_note)
    measures = {
        str(step): {"chosen_step": step, "merit": each.merit} | each._asdict()
        for step, each in zip(choice.steps, choice.measures, strict=True)
    }
    details = {
        "choice": {"reason": choice.reason, "length": choice.length, "measures": measures},
        "sources": {"dalle": storage.relative(probing.trained.uri, context.root)},
    }
    files = {REPORT: store(wanted.uri, REPORT, page.encode())}
    return replace(wanted, files=files, details=details).commit(), True
