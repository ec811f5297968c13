"""The choose stage: the checkpoints that a training kept are measured, and the best goes on."""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from infra import storage
from infra.storage.manifest import Manifest, digest, store
from infra.tracking import Run
from models.config import SamplingConfig
from tasks.artifacts.arrays import load_array
from tasks.artifacts.kinds import root_of
from tasks.artifacts.outputs import find_intact
from tasks.artifacts.parts import OutputFolder
from tasks.data.shards import REPORT
from tasks.evaluation.subject.choice import Choice
from tasks.evaluation.subject.config import FEWEST_HELD_OUT
from tasks.evaluation.subject.probing import Contender, Probed, Probing
from tasks.evaluation.subject.report import html_report
from tasks.jobs.stage_tasks import StageResult, Stopwatch, stage_task
from tasks.reporting import publish_link, publish_markdown, say, warn
from tasks.reporting.markdown import join, text
from tasks.stages.train_dalle.candidates import candidates_of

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
    held_out = rehearse() if rehearse else probing
    kept = candidates_of(held_out.trained) if rehearse else candidates
    loss_probes, loss_note = _losses(held_out, _contenders(kept, sampling), bool(rehearse))
    losses = None
    if len(loss_probes) == 1 + len(candidates):
        losses = np.array([load_array(each, "losses").mean() for each in loss_probes])
    elif loss_probes:
        loss_note = "There is no held-out loss, since the rehearsal kept other steps."
    choice = Choice([*candidates], probed.scale, probed.readings, losses, probing.has_tuned_parent)
    account, ran = _account(probing, probed, loss_probes, choice, loss_note)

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
    probing: Probing, contenders: list[Contender], is_rehearsal: bool
) -> tuple[list[Manifest], str]:
    """Return the held-out losses if there are any, and a sentence that says where from."""
    count = probing.num_held_out
    if count < FEWEST_HELD_OUT:
        return [], "There is no held-out loss, since too few images could be spared."
    losses = probing.losses(contenders)
    source = "that a rehearsal of this run left out" if is_rehearsal else "that are held out"
    return losses, f"On {count} images {source}, with the same noise for every checkpoint."


def _account(
    probing: Probing, probed: Probed, loss_probes: list[Manifest], choice: Choice, loss_note: str
) -> tuple[Manifest, bool]:
    """Store the report and every checkpoint's measures, and say whether that had to be done.

    It names all that it was made from, so `gc` keeps that for as long as it keeps the training.
    """
    context = probing.context
    sources = {"dalle": probing.trained, "readings": probed.output}
    sources |= {f"losses-{number}": each for number, each in enumerate(loss_probes)}
    inputs = {name: each.key for name, each in sources.items()}
    key = digest([_VERSION, inputs, context.name])
    wanted = OutputFolder(context.root, "choice").describe(key, inputs)
    found, ran = find_intact(wanted.uri, warn)
    if found:
        return found, ran
    page = html_report(context.name, choice, probing.prompts, probed.probes, loss_note)
    measures = {
        str(step): {"chosen_step": step, "merit": each.merit} | each._asdict()
        for step, each in zip(choice.steps, choice.measures, strict=True)
    }
    if not choice.scale.can_judge_scenes:
        for each in measures.values():
            del each["prompt_following"]
    details = {
        "choice": {"reason": choice.reason, "length": choice.length, "measures": measures},
        "sources": {n: storage.relative(each.uri, context.root) for n, each in sources.items()},
    }
    files = {REPORT: store(wanted.uri, REPORT, page.encode())}
    return replace(wanted, files=files, details=details).commit(), True
