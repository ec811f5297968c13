"""The flow that registers another of the checkpoints that a run kept."""

from dataclasses import replace
from typing import Any

import yaml

from flows.config import RunConfig
from flows.execution.context import open_context
from flows.execution.runs import flow, name_run_after
from infra.errors import UserError
from infra.storage import leases
from infra.storage.manifest import Manifest
from infra.tracking import registry
from models.config import SamplingConfig
from tasks.artifacts.kinds import root_of, source
from tasks.artifacts.lineage import shards_of, training_of
from tasks.artifacts.stored_models import find_model
from tasks.data.shards import ShardSet
from tasks.evaluation.promotion import decisions
from tasks.evaluation.promotion.rule import Verdict
from tasks.maintenance.repair import healing
from tasks.reporting import say
from tasks.stages.choose import measures_of
from tasks.stages.evaluate.task import evaluate
from tasks.stages.register.task import register
from tasks.stages.train_dalle.candidates import candidates_of


@flow("checkpoint", activity="checkpoint")
@healing
def checkpoint(model: str, step: int, promote: bool = False) -> dict[str, Any]:
    """Register another checkpoint of the run that made a version. Nothing is trained.

    Args:
        model: models:/NAME@champion or models:/NAME/3.
        step: One of the steps in that run's report.
        promote: Make it the champion, whatever its measures.
    """
    version = registry.resolve(model)
    name_run_after(version.uri)
    own = training_of(version.uri)
    shards = shards_of(version.uri)
    config = registry.run_file(version, "", "config.yaml")
    if not (own and shards and config):
        raise UserError(f"The run that made {version.uri} can no longer be found.")
    values = yaml.safe_load(config) | {"storage": root_of(own.uri)}
    values["dalle"]["text"]["tokenizer"] = own.files["tokenizer.json"].url  # It may have moved.
    sampling = SamplingConfig(**find_model(version.uri).sampling)
    run = RunConfig.of(values).model_copy(update={"sampling": sampling})
    with leases.running(run.root, run.name, say):
        chosen = _at_step(own, step, version.uri)
        inputs = {name: source(chosen, name) for name in ("vae", "tokens")}
        sources = {"dalle": chosen.uri} | {name: each.uri for name, each in inputs.items() if each}
        with open_context(run, ShardSet(shards), run.name, {"step": step}) as context:
            evaluation = evaluate(context, sources, run.dalle, run.evaluate, sampling)
            metrics = evaluation.metrics | measures_of(chosen)
            reason = f"A person chose step {step:,} of the run that made {version.uri}."
            registration = None
            while registration is None:  # Until the champion has not changed in between.
                champion = registry.holder(run.name, registry.CHAMPION)
                verdict = Verdict(promote, reason, champion, rules="")
                registration = register(context, chosen.uri, sampling, verdict, metrics)
    if promote and not registration.promoted:  # It had been registered before.
        decisions.promote(registry.resolve(registration.model))
        registration = replace(registration, champion=registration.model)
    name_run_after(registration.model, outcome=registration.outcome)
    return {"model": registration.model, "champion": registration.champion}


def _at_step(model: Manifest, step: int, name: str) -> Manifest:
    candidates = candidates_of(model)
    if step not in candidates:
        steps = ", ".join(map(str, candidates))
        raise UserError(f"The run that made {name} has no step {step}. It kept {steps}.")
    return candidates[step]
